"""Questions that several optimizations ask about a training."""

from __future__ import annotations

import torch

from perfadvisor.hooks import Training
from perfadvisor.worker import torch_compat
from perfadvisor.worker.devices import device_of
from perfadvisor.worker.process import local_ranks


def free_bytes(device: torch.device, ranks: int) -> int:
    """Return the memory that one of this many ranks can still use on `device`, in bytes.

    On a GPU, this includes what torch's allocator has reserved but does not use.
    """
    return device_of(device).free_bytes(local_ranks(ranks))


def why_no_bf16(training: Training) -> str | None:
    """Return why the training's device cannot use bf16, or None if it can."""
    has_bf16 = device_of(training.device).has_bf16()
    return None if has_bf16 else "this GPU has no bf16; use amp=fp16"


def has_shards(training: Training) -> bool:
    """Return whether any of the training's models is sharded, with FSDP or DTensor."""
    return torch_compat.sharding_of(training.models) is not None


def is_compiled(training: Training) -> bool:
    """Return whether any part of the training's models has been compiled with `torch.compile`."""
    if not torch_compat.has_compiled():
        return False
    # The count of graphs alone is not enough, since a compiled loss or optimizer also raises it.
    layers = [layer for model in training.models for layer in model.modules()]
    wrapped = set(map(id, torch_compat.wrapped_by_compile()))
    return any(torch_compat.compiled_call(layer) or id(layer) in wrapped for layer in layers)
