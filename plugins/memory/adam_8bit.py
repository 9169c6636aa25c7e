"""Save memory: keep Adam's two moving averages in 8 bits each, with bitsandbytes."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer

from perfadvisor import Optimization, Training, hookimpl, toolkit

NAME = "adam_8bit"
_SETTINGS = ("lr", "betas", "eps", "weight_decay")


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name=NAME,
        summary="less memory: Adam's state in 8 bits, by bitsandbytes",
        aliases=("adamw_8bit", "8bit_adam"),
        changes="mathematics",
        goal="memory",
        conflicts=("fused_adam", "foreach", "merge_groups", "cuda_graphs"),
        hurts="The updates are computed from rounded averages, so the model learns differently. "
        "Its optimizer checkpoints load only with adam_8bit on.",
        edit="bitsandbytes.optim.AdamW8bit(...), in place of torch.optim.AdamW(...)",
        order=95,
        default_for=(),
    )


def _why_not(optimizer: Optimizer, training: Training) -> str | None:
    if type(optimizer) not in (Adam, AdamW):
        return "the optimizer is not Adam or AdamW"
    if toolkit.unscales(optimizer) and training.scales_its_loss:
        return "GradScaler leaves the overflow check to the script's fused optimizer"
    groups = optimizer.param_groups
    if any(group["amsgrad"] or group["maximize"] for group in groups):
        return "bitsandbytes has neither amsgrad nor maximize"
    if type(optimizer) is Adam and any(group["weight_decay"] for group in groups):
        return "bitsandbytes would decouple Adam's weight decay"
    return None


def _is_8bit(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("bitsandbytes")


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if importlib.util.find_spec("bitsandbytes") is None:
        return "needs bitsandbytes, which is not installed"
    if training.host != "script":
        return "the built-in workload uses SGD"
    optimizers = training.optimizers
    reasons = [None if _is_8bit(each) else _why_not(each, training) for each in optimizers]
    return reasons[0] if reasons and all(reasons) else None


@hookimpl
def perfadvisor_optimizer(optimizer: Optimizer, training: Training) -> Any:
    if importlib.util.find_spec("bitsandbytes") is None or _why_not(optimizer, training):
        return None
    if any("exp_avg" in state for state in optimizer.state.values()):
        training.step_aside(NAME, "the optimizer resumes from a checkpoint with 32-bit state")
        return None
    kind = importlib.import_module("bitsandbytes.optim").AdamW8bit
    defaults = {name: optimizer.defaults[name] for name in _SETTINGS}
    replacement = kind([dict(group) for group in optimizer.param_groups], **defaults)
    for weight, state in optimizer.state.items():
        # torch has loaded these as floats.
        names = ("state1", "state2") if "absmax1" in state else ()
        replacement.state[weight] = state | {name: state[name].to(torch.uint8) for name in names}
    return replacement


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return any(map(_is_8bit, training.optimizers))
