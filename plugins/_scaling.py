"""What the 16-bit precisions share: the choice of type, and loss scaling for fp16."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch

from perfadvisor import Training

_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_scalers: WeakKeyDictionary[Training, torch.amp.GradScaler] = WeakKeyDictionary()


def half_type(training: Training, choice: str | None) -> torch.dtype:
    if choice not in (None, *_TYPES):
        raise ValueError(f"{choice} is no 16-bit type; choose fp16 or bf16")
    # fp16 needs loss scaling, and a script's own gradient clipping would see scaled gradients.
    if training.host == "script":
        return torch.bfloat16
    return _TYPES[choice or ("fp16" if training.device.type == "cuda" else "bf16")]


def why_no_bf16(training: Training) -> str | None:
    if training.device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
        return "this GPU has no bf16, and in a script fp16 needs a GradScaler written into it"
    return None


def scaler(training: Training, choice: str | None) -> torch.amp.GradScaler | None:
    if half_type(training, choice) != torch.float16:
        return None
    if training not in _scalers:
        _scalers[training] = torch.amp.GradScaler(training.device.type)
    return _scalers[training]


def backward(loss: torch.Tensor, training: Training, choice: str | None) -> bool | None:
    if scaling := scaler(training, choice):
        scaling.scale(loss).backward()
        return True
    return None


def step(optimizer: torch.optim.Optimizer, training: Training, choice: str | None) -> bool | None:
    if scaling := scaler(training, choice):
        scaling.step(optimizer)
        scaling.update()
        return True
    return None


def save(training: Training, choice: str | None) -> dict[str, Any] | None:
    scaling = scaler(training, choice)
    return scaling.state_dict() if scaling else None


def load(state: dict[str, Any], training: Training, choice: str | None) -> None:
    if scaling := scaler(training, choice):
        scaling.load_state_dict(state)


def describe(training: Training, choice: str | None) -> str:
    return "fp16 with loss scaling" if scaler(training, choice) else "bf16"
