"""torch.compile: fuses operators into generated kernels, after a one-off compilation."""

from __future__ import annotations

from collections.abc import Callable

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl

from . import _compiling


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="compile",
        summary="torch.compile on the model",
        aliases=("torch_compile",),
        after=("nhwc", "sdpa", "checkpointing_off"),
        hurts="in short runs, and when shapes keep changing, since each change compiles again",
        edit="model.compile()",
        patch=(Edit("model", "{model}.compile()"),),
        saves={"forward": 0.25, "backward": 0.25},
        own_options=("compile=true", "torch_compile=true", "torchcompile=inductor"),
        order=60,
        default_for=("script",),
        slow_start=True,
    )


@hookimpl
def perfadvisor_model(model: torch.nn.Module, training: Training) -> None:
    _compiling.compile_model("compile", model, training)


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None] | None:
    return _compiling.undo(training.models)


perfadvisor_unavailable = hookimpl(_compiling.why_no_compiler)
perfadvisor_in_effect = hookimpl(_compiling.is_compiled)
perfadvisor_detail = hookimpl(_compiling.describe)
