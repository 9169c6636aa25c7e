"""Pin batches in host memory and copy them without blocking, so copies overlap the GPU's work."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader

from perfadvisor import Edit, Optimization, Training, hookimpl
from perfadvisor.toolkit import on_copy, tree_leaves


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="pin_memory",
        summary="pinned batches with non-blocking copies to the GPU",
        aliases=("pinned_memory", "non_blocking"),
        changes="nothing",
        hurts="Pinned pages cannot be swapped out, which hurts on a host that is short of memory.",
        patch=(Edit("loader", "pin_memory=True"), Edit("copy", "non_blocking=True")),
        saves={"data": 0.3, "other": 0.3},
        own_options=("pin_memory=true", "pin_mem=true"),
        order=8,
        default_for=("script",),
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.device.type != "cuda":
        return "needs CUDA: on a CPU nothing is copied"
    return "the script uses no DataLoader" if training.models and not training.loaders else None


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any], training: Training) -> None:
    if training.device.type == "cuda":
        loader.pin_memory = True


# The model may have moved to the GPU since the loader was first used.
perfadvisor_epoch = perfadvisor_loader


def _without_blocking(tensor: torch.Tensor, copy: Any, *args: Any, **kwargs: Any) -> Any:
    # A positional bool means that the caller has chosen `non_blocking` itself.
    if any(isinstance(argument, bool) for argument in args):
        return copy(tensor, *args, **kwargs)
    return copy(tensor, *args, **kwargs | {"non_blocking": True})


@hookimpl
def perfadvisor_batch(batch: Any, training: Training) -> None:
    """Make `.to` and `.cuda` non-blocking for this batch's tensors."""
    if training.device.type != "cuda":
        return
    for tensor in tree_leaves(dict(batch) if hasattr(batch, "keys") else batch):
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
            on_copy(tensor, _without_blocking)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return all(loader.pin_memory for loader in training.loaders) and not training.copies_block
