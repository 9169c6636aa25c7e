"""Helpers shared by the FSDP2 optimizations."""

from __future__ import annotations

from typing import Any

from perfadvisor import Training, toolkit


def sharded(training: Training) -> list[Any]:
    """Return the modules that `fully_shard` was called on, outermost first."""
    layers = (layer for model in training.models for layer in model.modules())
    return list(filter(toolkit.is_sharded, layers))


def why_no_fsdp(training: Training) -> str | None:
    is_known = training.models or training.host != "script"
    return "needs FSDP2 (fully_shard)" if is_known and not sharded(training) else None


def why_no_blocks(training: Training) -> str | None:
    if len(sharded(training)) == 1:
        return "the model is sharded as a single unit, so it is already gathered only once"
    return why_no_fsdp(training)
