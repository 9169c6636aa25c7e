"""What the modes of torch.compile share."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from perfadvisor import Training
from perfadvisor.worker import torch_compat

from ._guarding import Guard

#: By optimization, the figures from before it first compiled. A rival may have run here too.
_before: dict[str, tuple[float, int, int]] = {}


def compile_model(name: str, model: torch.nn.Module, training: Training, **how: Any) -> None:
    if name not in _before:
        _before[name] = torch_compat.compile_figures() if _before else (0.0, 0, 0)
    torch_compat.compile_in_place(model, **how)
    if training.is_real_run:
        torch_compat.set_compiled_call(model, Guard(name, model, training))


def undo(modules: list[torch.nn.Module]) -> Callable[[], None]:
    calls = [(module, torch_compat.compiled_call(module)) for module in modules]

    def put_back() -> None:
        for module, call in calls:
            torch_compat.set_compiled_call(module, call)

    return put_back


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
    before = [(0.0, 0, 0), *_before.values()][-1]
    seconds, recompiles, breaks = (a - b for a, b in zip(torch_compat.compile_figures(), before))
    return f"compiled in {seconds:.0f} s, {recompiles} recompiles, {breaks} graph breaks"
