"""Finds the tensors that make up a training's state or a batch."""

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


def _deduplicated(named: Named) -> Named:
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named:
        first.setdefault(id(tensor), (name, tensor))
    return list(first.values())


def optimized(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def align_state(optimizer: torch.optim.Optimizer) -> None:
    """Give the optimizer's state the same memory layout as its weights.

    A fused optimizer silently mixes up values if the two layouts differ.
    """
    for parameter, state in optimizer.state.items():
        if not isinstance(state, dict):
            continue
        for name, value in state.items():
            has_same_shape = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if (
                has_same_shape
                and local(value) is value
                and not value.is_sparse
                and value.stride() != parameter.stride()
            ):
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def weights(training: Training) -> Named:
    """Return the named weights. A weight that has a master copy is represented by that copy."""
    in_optimizers = (p for optimizer in training.optimizers for p in optimized(optimizer))
    in_models = _across_models(training, "named_parameters")
    named = [(name, training.masters.get(weight, weight)) for name, weight in in_models]
    return _deduplicated(
        named + [(f"parameter {index}", p) for index, p in enumerate(in_optimizers)]
    )


@torch.no_grad()
def copy_from_masters(training: Training) -> None:
    for weight, master in training.masters.items():
        weight.copy_(master)


def buffers(training: Training) -> Named:
    return _deduplicated(list(_across_models(training, "named_buffers")))


def weights_are_finite(training: Training) -> bool:
    return all(bool(local(weight).detach().sum().isfinite()) for _, weight in weights(training))


def batch_tensors(batch: Any) -> list[torch.Tensor]:
    # Tokenizers return a mapping type that torch's tree functions do not know.
    leaves = tree_leaves(
        dict(batch) if hasattr(batch, "keys") and hasattr(batch, "items") else batch
    )
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim() > 0]
