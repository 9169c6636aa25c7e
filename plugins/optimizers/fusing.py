"""What the fused and batched optimizers share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch

from perfadvisor import Training
from perfadvisor.toolkit import let_unscale, unscales

_UNFUSED = {"fused": None, "foreach": None}
_followed: WeakSet[torch.optim.Optimizer] = WeakSet()


def why_not_fusable(optimizers: Iterable[torch.optim.Optimizer]) -> str | None:
    groups = (group for each in optimizers for group in each.param_groups if not group.get("fused"))
    for parameter in (parameter for group in groups for parameter in group["params"]):
        if parameter.dtype not in (torch.float32, torch.float64):
            return "a fused optimizer can silently skip parameters that are not fp32"
        if parameter.grad is not None and parameter.grad.is_sparse:
            return "a fused optimizer cannot take sparse gradients"
    return None


def _unscale(optimizer: Any, trained: list[torch.Tensor]) -> None:
    """What a GradScaler has left to the fused kernel in this step."""
    scale, found = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
    for weight in trained if found is not None else ():
        if weight.grad is not None:
            weight.grad = None if found else weight.grad / (1.0 if scale is None else float(scale))
    if found is not None:
        optimizer.grad_scale = optimizer.found_inf = None


def follow(
    name: str, optimizer: torch.optim.Optimizer, training: Training, fuse: Callable[[Any], object]
) -> None:
    """In a real run: `fuse` again when more is trained, and give up on what cannot be fused."""
    own = [
        {flag: group.get(flag) for flag in ("fused", "foreach")} for group in optimizer.param_groups
    ]
    known: list[int] = []

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if name in training.stepped_aside:
            return
        groups = optimizer.param_groups
        trained = [each for group in groups for each in group["params"] if each.requires_grad]
        is_sparse = any(each.grad is not None and each.grad.is_sparse for each in trained)
        if known == list(map(id, trained)) and not is_sparse:
            return
        known[:] = map(id, trained)
        for group, flags in zip(groups, itertools.chain(own, itertools.repeat(_UNFUSED))):
            group.update(flags)
        if why := why_not_fusable([optimizer]):
            training.step_aside(name, why)
            let_unscale(optimizer, False)
            _unscale(optimizer, trained)
        else:
            fuse(optimizer)

    if training.is_real_run and optimizer not in _followed:
        _followed.add(optimizer)
        optimizer.register_step_pre_hook(before_step)


def undo(training: Training) -> Callable[[], None]:
    optimizers = {each: unscales(each) for each in training.optimizers}
    groups = [group for each in optimizers for group in each.param_groups]
    flags: list[dict[str, object]] = [
        {name: group[name] for name in ("fused", "foreach") if name in group} for group in groups
    ]
    states = (state for each in optimizers for state in each.state.values())
    # An unfused Adam that counted its steps on the GPU would wait for each count.
    counts = [
        (s, s["step"].device)
        for s in states
        if isinstance(s, dict) and torch.is_tensor(s.get("step"))
    ]

    def put_back() -> None:
        for optimizer, did_unscale in optimizers.items():
            let_unscale(optimizer, did_unscale)
        for group, own in zip(groups, flags):
            group.update(own)
        for state, device in counts:
            state["step"] = state["step"].to(device)

    return put_back
