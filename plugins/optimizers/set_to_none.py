"""Set gradients to None instead of filling them with zeros.

That saves the memsets, and the backward pass then assigns each gradient instead of adding to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl

#: In a real run: the ids of the weights whose gradients the script would have filled with zeros.
_dropped: WeakKeyDictionary[Training, set[int]] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="set_to_none",
        summary="set gradients to None instead of filling them with zeros",
        aliases=("zero_grad_set_to_none",),
        changes="nothing",
        hurts="In an edited script, results change if a parameter gets no gradient in some steps, "
        "because the optimizer then skips it.",
        patch=(Edit("zero_grad", "set_to_none=True"),),
        saves={"zero_grad": 0.9, "backward": 0.02},
        order=40,
        unless_named="no_edit",
    )


@hookimpl
def perfadvisor_zero_grad(
    parameters: Iterable[torch.Tensor], fills: bool, training: Training
) -> bool | None:
    if "set_to_none" in training.stepped_aside:
        return None
    if training.is_real_run and fills:
        parameters = [weight for weight in parameters if weight.grad is not None]
        _dropped.setdefault(training, set()).update(map(id, parameters))
    for parameter in parameters:
        parameter.grad = None
    return True


@hookimpl(tryfirst=True)
def perfadvisor_optimizer_step(optimizer: torch.optim.Optimizer, training: Training) -> None:
    """Give a weight that got no gradient its zeros back, and fall back.

    Otherwise the optimizer would skip the weight, although momentum and decay should still move it.
    """
    if training not in _dropped:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            is_missing = parameter.requires_grad and parameter.grad is None
            if is_missing and id(parameter) in _dropped[training]:
                _dropped[training].remove(id(parameter))
                parameter.grad = torch.zeros_like(parameter)
                training.step_aside("set_to_none", "a parameter got no gradient in this step")


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool | None:
    return training.grads_set_to_none


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return lambda: None
