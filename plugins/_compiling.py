"""What the modes of torch.compile share."""

import gc
import importlib.util
import os
import shutil

import torch

from perfadvisor import Training


def why_no_compiler(training: Training) -> str | None:
    if training.device.type == "cuda":
        return (
            None if importlib.util.find_spec("triton") else "needs Triton, which is not installed"
        )
    return None if shutil.which(os.environ.get("CXX", "g++")) else "needs a C++ compiler (g++)"


def compile_in_place(model: torch.nn.Module, mode: str | None = None) -> None:
    """In place, so that the keys of a checkpoint stay as they are."""
    from torch._dynamo import config

    # Without this, torch 2.11 compiles nothing of a model that is a plain Sequential.
    with config.patch(wrap_top_frame=type(model).forward.__module__.startswith("torch.nn")):
        model.compile(mode=mode)


def is_compiled(training: Training) -> bool:
    from torch._dynamo import OptimizedModule, utils

    # The count of graphs alone would also be raised by a compiled loss or optimizer.
    layers = [layer for model in training.models for layer in model.modules()]
    wrapped = {id(each._orig_mod) for each in gc.get_objects() if type(each) is OptimizedModule}
    asked = any(layer._compiled_call_impl or id(layer) in wrapped for layer in layers)
    return asked and bool(utils.counters["stats"]["unique_graphs"])


def describe() -> str:
    from torch._dynamo import utils

    seconds = utils.calculate_time_spent().get("total_wall_time", 0.0)
    # A frame's compilations are numbered FRAME/0, FRAME/1 and so on.
    compilations = {str(m.compile_id) for m in utils.get_compilation_metrics() if m.compile_id}
    recompiles = sum(not name.endswith("/0") for name in compilations)
    breaks = sum(utils.counters["graph_break"].values())
    return f"compiled in {seconds:.0f} s, {recompiles} recompiles, {breaks} graph breaks"
