"""Saves and restores weights and optimizer state, in a form that is the same for every stack.

Loading copies into the trainer's own tensors. `load_state_dict` would bring back the saved layout
and the saved `fused` flag, and a fused optimizer then silently computes wrong weights.
"""

import hashlib
from typing import Any

import torch

from perfadvisor.errors import BadInput
from perfadvisor.worker.tensors import copy_from_masters
from perfadvisor.workload.trainer import Trainer


def _named_tensors(trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return the model's tensors by their original names, preferring master weights."""
    state = trainer.model.state_dict(keep_vars=True)
    names = trainer.plain_names if len(state) == len(trainer.plain_names) else state
    masters = trainer.stack.training.masters
    return {name: masters.get(t, t) for name, t in zip(names, state.values(), strict=True)}


def _cpu_copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return value


def capture(trainer: Trainer) -> dict[str, Any]:
    tensors, state = _named_tensors(trainer), trainer.optimizer.state
    return {
        "model": {name: _cpu_copy(tensor) for name, tensor in tensors.items()},
        "optimizer": {
            name: {key: _cpu_copy(value) for key, value in state[tensor].items()}
            for name, tensor in tensors.items()
            if tensor in state
        },
    }


@torch.no_grad()
def restore(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    tensors, saved = _named_tensors(trainer), checkpoint["model"]
    for name in {**tensors, **saved}:
        if name not in tensors or name not in saved or tensors[name].shape != saved[name].shape:
            settings = checkpoint["settings"]
            raise BadInput(
                f"the checkpoint is for {settings['model']} with {settings['num_classes']} "
                f"classes, and its {name} does not fit this model. "
                "Give the same --model and --data."
            )
        tensors[name].copy_(saved[name])
    copy_from_masters(trainer.stack.training)
    for name, tensor in tensors.items():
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
    for name, tensor in _named_tensors(trainer).items():
        digest.update(name.encode())
        digest.update(_cpu_copy(tensor).reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
