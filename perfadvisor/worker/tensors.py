"""The tensors that make up the state of a training, and of a batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from perfadvisor.hooks import Training
from perfadvisor.worker.torch_compat import local, tree_leaves

Named = list[tuple[str, torch.Tensor]]


def _across_models(training: Training, method: str) -> Iterator[tuple[str, torch.Tensor]]:
    for model in training.models:
        prefix = type(model).__name__ if len(training.models) > 1 else ""
        yield from getattr(model, method)(prefix=prefix)


def _once_each(named: Named) -> Named:
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named:
        first.setdefault(id(tensor), (name, tensor))
    return list(first.values())


def optimized(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def align_state(optimizer: torch.optim.Optimizer) -> None:
    """A fused optimizer silently mixes up values if its state has another layout than a weight."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if isinstance(state, dict) else ():
            alike = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if (
                alike
                and local(value) is value
                and not value.is_sparse
                and value.stride() != parameter.stride()
            ):
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def weights(training: Training) -> Named:
    """What the optimizers update: where a weight has a master, that stands for it."""
    loose = (p for optimizer in training.optimizers for p in optimized(optimizer))
    own = _across_models(training, "named_parameters")
    named = [(name, training.masters.get(weight, weight)) for name, weight in own]
    return _once_each(named + [(f"parameter {index}", p) for index, p in enumerate(loose)])


@torch.no_grad()
def copy_from_masters(training: Training) -> None:
    for weight, master in training.masters.items():
        weight.copy_(master)


def buffers(training: Training) -> Named:
    return _once_each(list(_across_models(training, "named_buffers")))


def weights_are_finite(training: Training) -> bool:
    return all(bool(local(weight).detach().sum().isfinite()) for _, weight in weights(training))


def batch_tensors(batch: Any) -> list[torch.Tensor]:
    # Tokenizers give a mapping that torch's tree functions do not know.
    leaves = tree_leaves(
        dict(batch) if hasattr(batch, "keys") and hasattr(batch, "items") else batch
    )
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim() > 0]
