"""Compile the model with torch.compile, which fuses its operators into generated kernels.

The first steps pay for the compilation. Later steps run less Python and move less memory.
"""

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
        hurts="Compiling can take longer than a short run saves. Input shapes that keep changing "
        "cause recompiles.",
        patch=(Edit("model", "{model}.compile()"),),
        saves={"forward": 0.25, "backward": 0.25},
        own_options=("compile=true", "torch_compile=true", "torchcompile=inductor"),
        order=60,
        default_for=("script",),
        slow_start=True,
    )


def describe_mode(mode: str, **overrides: Any) -> Optimization:
    """Return the metadata of an optimization that is `compile` in another compilation mode."""
    edit = Edit("model", f'{{model}}.compile(mode="{mode}")')
    return replace(
        perfadvisor_describe(), patch=(edit,), own_options=(), default_for=(), **overrides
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
