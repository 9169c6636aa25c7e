"""What the modes of torch.compile share."""

from __future__ import annotations

import importlib.util
import os
import shutil

import torch

from perfadvisor import Training
from perfadvisor.worker import torch_compat

from ._guarding import Guard


def compile_model(
    name: str, model: torch.nn.Module, training: Training, mode: str | None = None
) -> None:
    torch_compat.compile_in_place(model, mode)
    if training.is_real_run:
        torch_compat.set_compiled_call(model, Guard(name, model, training))


def why_no_compiler(training: Training) -> str | None:
    if training.device.type == "cuda":
        return (
            None if importlib.util.find_spec("triton") else "needs Triton, which is not installed"
        )
    return None if shutil.which(os.environ.get("CXX", "g++")) else "needs a C++ compiler (g++)"


def is_compiled(training: Training) -> bool:
    if not torch_compat.has_compiled():
        return False
    # The count of graphs alone would also be raised by a compiled loss or optimizer.
    layers = [layer for model in training.models for layer in model.modules()]
    wrapped = set(map(id, torch_compat.wrapped_by_compile()))
    return any(torch_compat.compiled_call(layer) or id(layer) in wrapped for layer in layers)


def describe() -> str:
    seconds, recompiles, breaks = torch_compat.compile_figures()
    return f"compiled in {seconds:.0f} s, {recompiles} recompiles, {breaks} graph breaks"
