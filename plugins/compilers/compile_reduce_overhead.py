"""Compile the model in torch.compile's reduce-overhead mode.

The compiled passes are replayed as CUDA graphs, which saves launching each kernel from the host.
"""

from __future__ import annotations

import torch

from perfadvisor import Optimization, Training, hookimpl, toolkit

from . import compiling
from .compile import describe_mode


@hookimpl
def perfadvisor_describe() -> Optimization:
    return describe_mode(
        "reduce-overhead",
        name="compile_reduce_overhead",
        summary="torch.compile with CUDA graphs of the forward and backward passes",
        aliases=("reduce_overhead",),
        # A gradient that is kept between steps would be a graph's output, which the next replay
        # overwrites.
        requires=("set_to_none",),
        conflicts=("compile", "compile_max_autotune", "cuda_graphs"),
        hurts="Each new input shape records another CUDA graph. An output that is kept past its "
        "step must be cloned, because the next replay overwrites it.",
        saves={"forward": 0.4, "backward": 0.4},
        order=64,
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.device.type != "cuda":
        return "needs CUDA: on a CPU it is the same as compile"
    return compiling.why_no_compiler(training)


@hookimpl
def perfadvisor_model(model: torch.nn.Module, training: Training) -> None:
    compiling.compile_model("compile_reduce_overhead", model, training, mode="reduce-overhead")


@hookimpl
def perfadvisor_phase(name: str) -> None:
    if name == "step":
        torch.compiler.cudagraph_mark_step_begin()


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    is_compiled = training.device.type == "cuda" and toolkit.is_compiled(training)
    return is_compiled and toolkit.replays_cuda_graphs(training.device)


perfadvisor_detail = hookimpl(compiling.describe)
