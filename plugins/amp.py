"""Automatic mixed precision: convolutions and matrix products in 16 bits, over fp32 weights."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="amp",
        summary="mixed precision: autocast, with loss scaling for fp16",
        aliases=("autocast", "mixed_precision"),
        hurts="on a CPU without bf16 instructions, where it is many times slower",
        edit="with torch.autocast(device.type, dtype=torch.bfloat16): output = model(inputs)",
        patch=(Edit("forward", 'torch.autocast("{device}", dtype=torch.bfloat16)'),),
        framework_options={
            "lightning": 'Trainer(precision="bf16-mixed")',
            "transformers": "TrainingArguments(bf16=True)",
        },
        order=10,
    )


def _dtype(training: Training) -> torch.dtype:
    # fp16 needs loss scaling, and a script's own gradient clipping would see scaled gradients.
    scalable = training.device.type == "cuda" and training.host == "workload"
    return torch.float16 if scalable else torch.bfloat16


@cache
def _scaler(device_type: str) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(device_type)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if (
        training.device.type == "cuda"
        and _dtype(training) == torch.bfloat16
        and not torch.cuda.is_bf16_supported(including_emulation=False)
    ):
        return "this GPU has no bf16, and fp16 needs a GradScaler written into the script"
    return None


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> AbstractContextManager[Any] | None:
    # One context for each forward pass: a longer one would reuse stale casts of the weights.
    return torch.autocast(training.device.type, _dtype(training)) if name == "forward" else None


@hookimpl
def perfadvisor_backward(loss: torch.Tensor, training: Training) -> bool | None:
    if _dtype(training) != torch.float16:
        return None
    _scaler(training.device.type).scale(loss).backward()
    return True


@hookimpl
def perfadvisor_optimizer_step(optimizer: torch.optim.Optimizer, training: Training) -> bool | None:
    if _dtype(training) != torch.float16:
        return None
    scaler = _scaler(training.device.type)
    scaler.step(optimizer)
    scaler.update()
    return True


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return training.autocast_dtype is not None


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    return "fp16 with loss scaling" if _dtype(training) == torch.float16 else "bf16"
