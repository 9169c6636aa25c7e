"""torch.compile's reduce-overhead mode: the compiled passes are replayed as CUDA graphs."""

from __future__ import annotations

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl
from perfadvisor.worker import torch_compat

from . import _compiling


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="compile_reduce_overhead",
        summary="torch.compile with CUDA graphs of the forward and backward passes",
        aliases=("reduce_overhead",),
        after=("nhwc",),
        # A kept gradient would be a graph's output, which the next replay overwrites.
        requires=("set_to_none",),
        conflicts=("compile", "compile_max_autotune", "cuda_graphs"),
        hurts="when shapes change; and an output that is kept past its step must be cloned",
        edit='model.compile(mode="reduce-overhead")',
        patch=(Edit("model", '{model}.compile(mode="reduce-overhead")'),),
        saves={"forward": 0.4, "backward": 0.4},
        order=64,
        default_for=(),
        slow_start=True,
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.device.type != "cuda":
        return "needs CUDA: on a CPU it is the same as compile"
    return _compiling.why_no_compiler(training)


@hookimpl
def perfadvisor_model(model: torch.nn.Module, training: Training) -> None:
    _compiling.compile_model("compile_reduce_overhead", model, training, mode="reduce-overhead")


@hookimpl
def perfadvisor_phase(name: str) -> None:
    if name == "step":
        torch.compiler.cudagraph_mark_step_begin()


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    is_compiled = training.device.type == "cuda" and _compiling.is_compiled(training)
    return is_compiled and torch_compat.replays_cuda_graphs(training.device)


perfadvisor_detail = hookimpl(_compiling.describe)
