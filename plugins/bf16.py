"""Mixed precision in bfloat16, which has fp32's range and so needs no loss scaling."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl

from ._escaping import autocast, has_other_exits
from ._scaling import OWN_OPTIONS, why_no_bf16


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="bf16",
        summary="autocast to bfloat16, without loss scaling",
        aliases=("bfloat16", "amp_bf16"),
        conflicts=("amp", "amp_o2"),
        hurts="without bf16 instructions it is many times slower; it keeps 3 bits fewer than fp16",
        edit="with torch.autocast(device.type, dtype=torch.bfloat16): output = model(inputs)",
        patch=(Edit("forward", 'torch.autocast("{device}", dtype=torch.bfloat16)'),),
        saves={"forward": 0.5, "backward": 0.5},
        computes_in="bf16",
        own_options=OWN_OPTIONS,
        order=11,
        default_for=(),
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    return why_no_bf16(training)


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> AbstractContextManager[Any] | None:
    return autocast(training, torch.bfloat16) if name == "forward" else None


@hookimpl
def perfadvisor_edits(training: Training) -> list[Edit] | None:
    return [] if has_other_exits(training) else None


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return training.autocast_dtype == torch.bfloat16


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return lambda: None
