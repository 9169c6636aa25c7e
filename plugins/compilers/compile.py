"""torch.compile: fuses operators into generated kernels, after a one-off compilation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit

from . import compiling


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="compile",
        summary="torch.compile on the model",
        aliases=("torch_compile",),
        after=("nhwc", "sdpa", "checkpointing_off"),
        hurts="in short runs, and when shapes keep changing, since each change compiles again",
        patch=(Edit("model", "{model}.compile()"),),
        saves={"forward": 0.25, "backward": 0.25},
        own_options=("compile=true", "torch_compile=true", "torchcompile=inductor"),
        order=60,
        default_for=("script",),
        slow_start=True,
    )


def describe_mode(mode: str, **differences: Any) -> Optimization:
    """The metadata of an optimization that is `compile` in another of torch.compile's modes."""
    edit = Edit("model", f'{{model}}.compile(mode="{mode}")')
    return replace(
        perfadvisor_describe(), patch=(edit,), own_options=(), default_for=(), **differences
    )


@hookimpl
def perfadvisor_model(model: torch.nn.Module, training: Training) -> None:
    compiling.compile_model("compile", model, training)


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None] | None:
    return compiling.undo(training.models)


perfadvisor_unavailable = hookimpl(compiling.why_no_compiler)
perfadvisor_in_effect = hookimpl(toolkit.is_compiled)
perfadvisor_detail = hookimpl(compiling.describe)
