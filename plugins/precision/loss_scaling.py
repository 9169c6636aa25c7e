"""Helpers shared by the 16-bit optimizations: the choice of type, and loss scaling for fp16.

The built-in workload uses torch's GradScaler, and a script gets a `HiddenScaler`.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from perfadvisor import Training, toolkit
from perfadvisor.toolkit import why_no_bf16

from .hidden_scaler import HiddenScaler, leaves_of

OWN_OPTIONS = (
    "mixed_precision=bf16",
    "bf16=true",
    "precision=bf16-mixed|bf16",
    "amp=true amp_dtype=bfloat16|bf16",
    "autocast=true",
)
_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_scalers: WeakKeyDictionary[Training, torch.amp.GradScaler] = WeakKeyDictionary()
_hidden_scalers: WeakKeyDictionary[Training, HiddenScaler] = WeakKeyDictionary()
#: If the scale falls below this, it is the forward pass that overflows, and no scale can help.
_MIN_SCALE = 2.0**-4


def half_type(training: Training, choice: str | None) -> torch.dtype:
    if choice not in (None, *_TYPES):
        raise ValueError(f"{choice} is not a 16-bit type; choose fp16 or bf16")
    prefers_fp16 = training.device.type == "cuda" and training.host == "workload"
    return _TYPES[choice or ("fp16" if prefers_fp16 or why_no_bf16(training) else "bf16")]


def scaler(training: Training, choice: str | None) -> torch.amp.GradScaler | None:
    """Return the built-in workload's GradScaler, or None for bf16 or a script."""
    if training.host == "script" or half_type(training, choice) != torch.float16:
        return None
    if training not in _scalers:
        _scalers[training] = torch.amp.GradScaler(training.device.type)
        training.scales_its_loss = True
    return _scalers[training]


def _hidden_scaler(training: Training, choice: str | None) -> HiddenScaler | None:
    if training.host != "script" or half_type(training, choice) != torch.float16:
        return None
    if training not in _hidden_scalers:
        _hidden_scalers[training] = HiddenScaler()
    is_needed = not (training.scales_its_loss or "amp" in training.stepped_aside)
    return _hidden_scalers[training] if is_needed else None


def keep_statistics(training: Training, choice: str | None) -> None:
    if hidden := _hidden_scaler(training, choice):
        hidden.keep_statistics(training)


def around_an_update(training: Training, choice: str | None) -> AbstractContextManager[None] | None:
    hidden = _hidden_scaler(training, choice)
    return hidden.hiding_lost_gradients(training) if hidden else None


def backward_anywhere(
    loss: torch.Tensor, retain_graph: bool, training: Training, choice: str | None
) -> bool | None:
    """Run a scaled backward pass in a script or the built-in workload, if one is needed."""
    if (hidden := _hidden_scaler(training, choice)) is None:
        return backward(loss, training, choice)
    leaves = leaves_of(loss, training)
    if training.is_real_run and any(map(toolkit.has_gradient_hooks, leaves)):
        training.step_aside("amp", "the script's gradient hooks would see fp16's loss scale")
        return None
    hidden.backward(loss, leaves, retain_graph, training)
    if training.is_real_run and hidden.scale < _MIN_SCALE:
        training.step_aside("amp", "values overflow fp16 whatever the loss scale")
    return True


def backward(loss: torch.Tensor, training: Training, choice: str | None) -> bool | None:
    """Run the built-in workload's backward pass through its GradScaler, if it has one."""
    if grad_scaler := scaler(training, choice):
        grad_scaler.scale(loss).backward()
        return True
    return None


def step(optimizer: torch.optim.Optimizer, training: Training, choice: str | None) -> bool | None:
    if hidden := _hidden_scaler(training, choice):
        return hidden.skips(optimizer, training) or None
    if grad_scaler := scaler(training, choice):
        grad_scaler.step(optimizer)
        grad_scaler.update()
        return True
    return None


def save(training: Training, choice: str | None) -> dict[str, Any] | None:
    grad_scaler = scaler(training, choice)
    return grad_scaler.state_dict() if grad_scaler else None


def load(state: dict[str, Any], training: Training, choice: str | None) -> None:
    if grad_scaler := scaler(training, choice):
        grad_scaler.load_state_dict(state)


def describe(training: Training, choice: str | None) -> str:
    return "fp16 with loss scaling" if half_type(training, choice) == torch.float16 else "bf16"
