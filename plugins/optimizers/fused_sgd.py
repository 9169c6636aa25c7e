"""Run the whole SGD update in one fused kernel, instead of several per parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl

from .fusing import keep_fused, let_it_unscale, undo, why_not_fusable


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="fused_sgd",
        summary="fused SGD update: NVIDIA Apex's where installed, else torch's",
        after=("amp_o2",),  # amp_o2 gives the optimizer its fp32 weights
        hurts="Sparse gradients make it crash. The optimizer's state must have the same memory "
        "layout as its parameters.",
        patch=(Edit("optimizer", "fused=True", "SGD"),),
        saves={"optimizer": 0.7},
        own_options=("fused=true",),
        order=30,
    )


def _apex_class() -> Any:
    """Return Apex's FusedSGD if NVIDIA's Apex is installed with its CUDA extensions."""
    try:
        from apex.multi_tensor_apply import multi_tensor_applier
        from apex.optimizers import FusedSGD
    except Exception:  # PyPI's unrelated `apex` fails to import in several ways
        return None
    return FusedSGD if multi_tensor_applier.available else None


def _apex_for(training: Training) -> Any:
    # A script keeps its own optimizer object, which its scheduler and checkpoints refer to.
    # Apex's optimizer cannot unscale, so a GradScaler would wait for the GPU in every step.
    is_suited = training.host == "workload" and not training.scales_its_loss
    return _apex_class() if training.device.type == "cuda" and is_suited else None


def _is_apex(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__name__ == "FusedSGD"


def _sgds(training: Training) -> list[torch.optim.Optimizer]:
    return [o for o in training.optimizers if isinstance(o, torch.optim.SGD) or _is_apex(o)]


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host == "script" and training.models and not _sgds(training):
        return "the script does not use SGD"
    return why_not_fusable(_sgds(training))


@hookimpl
def perfadvisor_optimizer(
    optimizer: torch.optim.Optimizer, training: Training
) -> torch.optim.Optimizer | None:
    if not isinstance(optimizer, torch.optim.SGD) or why_not_fusable([optimizer]):
        return None
    if apex := _apex_for(training):
        settings = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
        replacement: torch.optim.Optimizer = apex(
            [dict(group) for group in optimizer.param_groups],
            **{name: optimizer.defaults[name] for name in settings},
        )
        return replacement
    keep_fused("fused_sgd", optimizer, training, _fuse)
    _fuse(optimizer)
    let_it_unscale(optimizer, training)
    return None


def _fuse(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        group.update(fused=True, foreach=False)
        if group["momentum"] and not group["dampening"]:
            # If the first step overflows under loss scaling, torch leaves new momentum buffers
            # uninitialised. Starting from zeros is the same update when there is no dampening.
            for parameter in group["params"]:
                state = optimizer.state[parameter]
                if parameter.requires_grad and state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = torch.zeros_like(parameter)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    sgds = _sgds(training)
    return bool(sgds) and all(
        _is_apex(sgd) or all(group["fused"] for group in sgd.param_groups) for sgd in sgds
    )


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    return "Apex FusedSGD" if any(map(_is_apex, training.optimizers)) else "torch's fused SGD"


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None] | None:
    return None if _apex_for(training) else undo(training)
