"""Run the whole Adam or AdamW update in one fused kernel, instead of several per parameter."""

from __future__ import annotations

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl

from .fusing import keep_fused, undo, why_not_fusable


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="fused_adam",
        summary="torch's fused Adam and AdamW update",
        aliases=("fused_adamw",),
        hurts="The optimizer's state must have the same memory layout as its parameters.",
        patch=(Edit("optimizer", "fused=True", "Adam"), Edit("optimizer", "fused=True", "AdamW")),
        saves={"optimizer": 0.7},
        own_options=("fused=true", "opt_kwargs=fused=True"),
        order=35,
        default_for=("script",),
    )


def _is_adam(optimizer: torch.optim.Optimizer) -> bool:
    return isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW))


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    adams = list(filter(_is_adam, training.optimizers))
    if training.models and not adams:
        return "the optimizer is not Adam or AdamW"
    return why_not_fusable(adams)


@hookimpl
def perfadvisor_optimizer(optimizer: torch.optim.Optimizer, training: Training) -> None:
    if _is_adam(optimizer) and not why_not_fusable([optimizer]):
        keep_fused("fused_adam", optimizer, training, _fuse)
        _fuse(optimizer)


def _fuse(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        group.update(fused=True, foreach=False)
    for parameter, state in optimizer.state.items():
        # State from a checkpoint counts its steps on the CPU, but the fused kernel does so on the
        # device.
        if "step" in state:
            state["step"] = torch.as_tensor(state["step"]).to(parameter.device, torch.float32)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    groups = [
        group for adam in filter(_is_adam, training.optimizers) for group in adam.param_groups
    ]
    return bool(groups) and all(group.get("fused") for group in groups)


perfadvisor_switch = hookimpl(undo)
