"""Update all parameters with a few batched operations, instead of several for each one."""

from __future__ import annotations

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl

from .fusing import undo


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="foreach",
        summary="the optimizer's batched (foreach) update",
        aliases=("foreach_sgd", "multi_tensor"),
        conflicts=("fused_sgd", "fused_adam"),
        hurts="It needs memory for one more copy of the weights. On a CPU it still loops over the "
        "parameters, and gains little.",
        patch=(Edit("optimizer", "foreach=True"),),
        saves={"optimizer": 0.4},
        order=36,
        default_for=(),
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if any("foreach" not in optimizer.defaults for optimizer in training.optimizers):
        return "the optimizer has no batched update"
    if any(
        group.get("fused") for optimizer in training.optimizers for group in optimizer.param_groups
    ):
        return "the optimizer is fused, which does the same in fewer kernels"
    return None


@hookimpl
def perfadvisor_optimizer(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        if "foreach" in group and not group.get("fused"):
            group["foreach"] = True


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    by_default = training.device.type == "cuda"
    flags = [
        group.get("foreach")
        for optimizer in training.optimizers
        for group in optimizer.param_groups
    ]
    return bool(flags) and all(by_default if flag is None else flag for flag in flags)


perfadvisor_switch = hookimpl(undo)
