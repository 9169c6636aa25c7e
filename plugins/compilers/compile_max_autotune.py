"""Compile the model in torch.compile's max-autotune mode.

The compiler times many kernels for each matrix product and convolution, and keeps the fastest.
"""

from __future__ import annotations

import torch

from perfadvisor import Optimization, Training, hookimpl, toolkit

from . import compiling
from .compile import describe_mode

# This mode makes no CUDA graphs of its own, so that `cuda_graphs` can capture the whole step.
_MODE = "max-autotune-no-cudagraphs"


@hookimpl
def perfadvisor_describe() -> Optimization:
    return describe_mode(
        _MODE,
        name="compile_max_autotune",
        summary="torch.compile that times many kernels and keeps the fastest",
        aliases=("max_autotune", "max_autotune_no_cudagraphs"),
        conflicts=("compile", "compile_reduce_overhead"),
        hurts="Compiling takes several times as long as in torch.compile's default mode.",
        saves={"forward": 0.05, "backward": 0.05},
        order=62,
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.device.type != "cuda":
        return "needs CUDA: on a CPU it tunes only inference kernels"
    return compiling.why_no_compiler(training)


@hookimpl
def perfadvisor_model(model: torch.nn.Module, training: Training) -> None:
    compiling.compile_model("compile_max_autotune", model, training, mode=_MODE)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    calls = [toolkit.compiled_call(model) for model in training.models]
    configs: list[dict[str, object]] = [
        getattr(call, "get_compiler_config", dict)() or {} for call in calls
    ]
    return toolkit.is_compiled(training) and any(config.get("max_autotune") for config in configs)


perfadvisor_detail = hookimpl(compiling.describe)
