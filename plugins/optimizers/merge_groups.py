"""Update parameter groups that have equal settings as one group.

They are merged only during the update, so schedulers, hooks and checkpoints see the script's own.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from perfadvisor import Optimization, Training, hookimpl, toolkit

#: With fewer groups to spare, their overhead is too small to matter.
MIN_SAVED_GROUPS = 8
_merged: WeakSet[Optimizer] = WeakSet()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="merge_groups",
        summary="update optimizer groups that have equal settings as one",
        changes="nothing",
        conflicts=("cuda_graphs",),
        hurts="A foreach update of one large group needs memory for a copy of its weights.",
        edit="give the optimizer one group for each distinct set of settings",
        saves={"optimizer": 0.6},
        order=37,
        default_for=("script",),
    )


def _is_per_parameter(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's own optimizers, whose update of a weight ignores its group."""
    module = inspect.unwrap(type(optimizer).step).__module__
    return module.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)


def _merged_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    # A script's own keys, such as a group's name, do not affect the update.
    names = [name for name in optimizer.defaults if name != "initial_lr"]
    merged: dict[Any, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        values = map(group.get, names)
        key = tuple(tuple(value) if type(value) is list else value for value in values)
        if key not in merged:
            merged[key] = {**group, "params": []}
        merged[key]["params"] += group["params"]
    return list(merged.values())


def _saved_groups(optimizer: Optimizer) -> int:
    if not _is_per_parameter(optimizer):
        return 0
    return len(optimizer.param_groups) - len(_merged_groups(optimizer))


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in workload has one parameter group"
    if training.backward_passes and not training.optimizers:
        return "the script updates its weights by hand"
    if training.optimizers and max(map(_saved_groups, training.optimizers)) < MIN_SAVED_GROUPS:
        return "no optimizer of torch's own has many groups with equal settings"
    return None


@hookimpl(trylast=True)
def perfadvisor_optimizer_step(optimizer: Optimizer) -> bool | None:
    groups = optimizer.param_groups
    if len(groups) <= MIN_SAVED_GROUPS or not _is_per_parameter(optimizer):
        return None
    with toolkit.run_step_hooks(optimizer), torch.no_grad():
        optimizer.param_groups = _merged_groups(optimizer)
        try:
            inspect.unwrap(type(optimizer).step)(optimizer)  # without its hooks
        finally:
            optimizer.param_groups = groups
    _merged.add(optimizer)
    return True


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return _merged.clear


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return any(optimizer in _merged for optimizer in training.optimizers)
