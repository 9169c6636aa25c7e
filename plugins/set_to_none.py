"""Drop the gradients instead of filling them with zeros: no memsets, and no adding to zero."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl


@dataclass
class _RealRun:
    """What the script would have zeros in, where it now has no gradient."""

    #: Some that the script has cleared by itself, which shows whether it fills them.
    left_to_it: list[torch.Tensor] = field(default_factory=list)
    fills: bool | None = None
    dropped: set[int] = field(default_factory=set)


_real_runs: WeakKeyDictionary[Training, _RealRun] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="set_to_none",
        summary="set gradients to None instead of filling them with zeros",
        aliases=("zero_grad_set_to_none",),
        changes="nothing",
        hurts="changes results when a parameter gets no gradient in some steps",
        edit="optimizer.zero_grad(set_to_none=True)",
        patch=(Edit("zero_grad", "set_to_none=True"),),
        saves={"zero_grad": 0.9, "backward": 0.02},
        order=40,
    )


@hookimpl
def perfadvisor_zero_grad(parameters: Iterable[torch.Tensor], training: Training) -> bool | None:
    if training.is_real_run:
        run = _real_runs.setdefault(training, _RealRun())
        parameters = [each for each in parameters if each.grad is not None]
        if run.fills is None:
            run.left_to_it = parameters
        if not run.fills:
            return None
        run.dropped.update(map(id, parameters))
    for parameter in parameters:
        parameter.grad = None
    return True


@hookimpl(tryfirst=True)
def perfadvisor_backward(training: Training) -> None:
    if (run := _real_runs.get(training)) and run.left_to_it:
        run.fills, run.left_to_it = any(each.grad is not None for each in run.left_to_it), []


@hookimpl(tryfirst=True)
def perfadvisor_optimizer_step(optimizer: torch.optim.Optimizer, training: Training) -> None:
    """An optimizer skips a weight with no gradient, where momentum and decay would move it."""
    if not (run := _real_runs.get(training)) or not run.dropped:
        return
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if parameter.grad is None and id(parameter) in run.dropped:
            parameter.grad, run.fills = torch.zeros_like(parameter), False
            training.step_aside("set_to_none", "a parameter got no gradient in this step")


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool | None:
    return training.grads_set_to_none


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return lambda: None
