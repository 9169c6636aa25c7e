"""A trainer's weights and optimizer state, in a form that no optimization leaves a mark on.

Loading copies into the trainer's own tensors. `load_state_dict` would bring back the saved layout
and the saved `fused` flag, and a fused optimizer then computes wrong weights without a word.
"""

import hashlib
from typing import Any

import torch

from perfadvisor.errors import BadInput
from perfadvisor.worker.tensors import copy_from_masters
from perfadvisor.workload.trainer import Trainer


def _live(trainer: Trainer) -> dict[str, torch.Tensor]:
    own = trainer.model.state_dict(keep_vars=True)
    names = trainer.plain_names if len(own) == len(trainer.plain_names) else own
    masters = trainer.stack.training.masters
    return {name: masters.get(t, t) for name, t in zip(names, own.values(), strict=True)}


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return value


def capture(trainer: Trainer) -> dict[str, Any]:
    live, state = _live(trainer), trainer.optimizer.state
    return {
        "model": {name: _plain(tensor) for name, tensor in live.items()},
        "optimizer": {
            name: {key: _plain(value) for key, value in state[tensor].items()}
            for name, tensor in live.items()
            if tensor in state
        },
    }


@torch.no_grad()
def restore(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    live, saved = _live(trainer), checkpoint["model"]
    for name in {**live, **saved}:
        if name not in live or name not in saved or live[name].shape != saved[name].shape:
            settings = checkpoint["settings"]
            raise BadInput(
                f"the checkpoint is of {settings['model']} with {settings['num_classes']} classes, "
                f"and its {name} does not fit this model. Give the same --model and --data."
            )
        live[name].copy_(saved[name])
    copy_from_masters(trainer.stack.training)
    for name, tensor in live.items():
        for key, value in checkpoint["optimizer"].get(name, {}).items():
            state = trainer.optimizer.state[tensor]
            if not isinstance(value, torch.Tensor):
                state[key] = value
            elif isinstance(state.get(key), torch.Tensor):
                state[key].copy_(value)
            elif value.shape == tensor.shape:
                state[key] = torch.empty_like(tensor).copy_(value)
            else:
                state[key] = value.to(tensor.device)


def weights_sha256(trainer: Trainer) -> str:
    digest = hashlib.sha256()
    for name, tensor in _live(trainer).items():
        digest.update(name.encode())
        digest.update(_plain(tensor).reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
