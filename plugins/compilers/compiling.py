"""What the modes of torch.compile share."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from perfadvisor import Training, toolkit

from .compile_fallback import Guard

#: By optimization, the figures from before it first compiled. A rival may have run here too.
_before: dict[str, tuple[float, int, int]] = {}


def compile_model(name: str, model: torch.nn.Module, training: Training, **how: Any) -> None:
    if name not in _before:
        _before[name] = toolkit.compile_figures() if _before else (0.0, 0, 0)
    toolkit.compile_in_place(model, **how)
    if training.is_real_run:
        toolkit.set_compiled_call(model, Guard(name, model, training))


def undo(modules: list[torch.nn.Module]) -> Callable[[], None]:
    calls = [(module, toolkit.compiled_call(module)) for module in modules]

    def put_back() -> None:
        for module, call in calls:
            toolkit.set_compiled_call(module, call)

    return put_back


def why_no_compiler(training: Training) -> str | None:
    if training.device.type == "cuda":
        return (
            None if importlib.util.find_spec("triton") else "needs Triton, which is not installed"
        )
    return None if shutil.which(os.environ.get("CXX", "g++")) else "needs a C++ compiler (g++)"


def describe() -> str:
    before = [(0.0, 0, 0), *_before.values()][-1]
    seconds, recompiles, breaks = (a - b for a, b in zip(toolkit.compile_figures(), before))
    return f"compiled in {seconds:.0f} s, {recompiles} recompiles, {breaks} graph breaks"
