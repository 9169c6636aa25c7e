"""Use `amp` with bfloat16, which has fp32's range and so needs no loss scaling."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from perfadvisor import Optimization, Training, hookimpl

from . import amp


@hookimpl
def perfadvisor_describe() -> Optimization:
    return replace(
        amp.perfadvisor_describe(),
        name="bf16",
        summary="autocast to bfloat16, without loss scaling",
        aliases=("bfloat16", "amp_bf16"),
        conflicts=("amp", "amp_o2"),
        order=11,
        default_for=(),
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    return amp.perfadvisor_unavailable(training, "bf16")


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> AbstractContextManager[Any] | None:
    return amp.perfadvisor_phase(name, training, "bf16")


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return training.autocast_dtype == torch.bfloat16


perfadvisor_edits = amp.perfadvisor_edits
perfadvisor_switch = amp.perfadvisor_switch
