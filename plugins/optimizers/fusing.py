"""Helpers shared by the fused and foreach optimizers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch

from perfadvisor import Training
from perfadvisor.toolkit import set_unscales, unscales

_UNFUSED = {"fused": None, "foreach": None}
_hooked: WeakSet[torch.optim.Optimizer] = WeakSet()


def why_not_fusable(optimizers: Iterable[torch.optim.Optimizer]) -> str | None:
    groups = (
        group
        for optimizer in optimizers
        for group in optimizer.param_groups
        if not group.get("fused")
    )
    for parameter in (parameter for group in groups for parameter in group["params"]):
        if parameter.dtype not in (torch.float32, torch.float64):
            return "a fused optimizer can silently skip parameters that are not fp32"
        if parameter.grad is not None and parameter.grad.is_sparse:
            return "a fused optimizer cannot take sparse gradients"
    return None


def let_it_unscale(optimizer: torch.optim.Optimizer, training: Training) -> None:
    """Let the fused kernel unscale the gradients, which spares a GradScaler its wait for the GPU.

    A script's trainer may refuse to clip the gradients of an optimizer that says it does that.
    """
    if training.host == "workload":
        set_unscales(optimizer)


def keep_fused(
    name: str, optimizer: torch.optim.Optimizer, training: Training, fuse: Callable[[Any], object]
) -> None:
    """In a real run, `fuse` again when the trained weights change, or fall back if need be."""
    original_flags = [
        {flag: group.get(flag) for flag in ("fused", "foreach")} for group in optimizer.param_groups
    ]
    trained_ids: list[int] = []

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if name in training.stepped_aside:
            return
        groups = optimizer.param_groups
        trained = [weight for group in groups for weight in group["params"] if weight.requires_grad]
        is_sparse = any(weight.grad is not None and weight.grad.is_sparse for weight in trained)
        if trained_ids == list(map(id, trained)) and not is_sparse:
            return
        trained_ids[:] = map(id, trained)
        for group, flags in zip(
            groups, itertools.chain(original_flags, itertools.repeat(_UNFUSED))
        ):
            group.update(flags)
        if why := why_not_fusable([optimizer]):
            training.step_aside(name, why)
        else:
            fuse(optimizer)

    if training.is_real_run and optimizer not in _hooked:
        _hooked.add(optimizer)
        optimizer.register_step_pre_hook(before_step)


def undo(training: Training) -> Callable[[], None]:
    """Return a function that restores the optimizers' current flags and step counters."""
    optimizers = {optimizer: unscales(optimizer) for optimizer in training.optimizers}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    flags: list[dict[str, object]] = [
        {name: group[name] for name in ("fused", "foreach") if name in group} for group in groups
    ]
    states = (state for optimizer in optimizers for state in optimizer.state.values())
    # An unfused Adam that counted its steps on the GPU would wait for each count.
    step_devices = [
        (state, state["step"].device)
        for state in states
        if isinstance(state, dict) and torch.is_tensor(state.get("step"))
    ]

    def restore() -> None:
        for optimizer, did_unscale in optimizers.items():
            set_unscales(optimizer, did_unscale)
        for group, original in zip(groups, flags):
            group.update(original)
        for state, device in step_devices:
            state["step"] = state["step"].to(device)

    return restore
