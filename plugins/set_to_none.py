"""Drop the gradients instead of filling them with zeros: no memsets, and no adding to zero."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl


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
def perfadvisor_zero_grad(parameters: Iterable[torch.Tensor]) -> bool:
    for parameter in parameters:
        parameter.grad = None
    return True


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool | None:
    return training.grads_set_to_none


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return lambda: None
