"""Helpers shared by the torch.compile optimizations."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from perfadvisor import Training, toolkit

from .compile_fallback import Guard

#: For each optimization, the compiler's figures from before it first compiled. A conflicting
#: optimization may have compiled in this process too.
_figures_before: dict[str, tuple[float, int, int]] = {}


def compile_model(name: str, model: torch.nn.Module, training: Training, **options: Any) -> None:
    if name not in _figures_before:
        _figures_before[name] = toolkit.compile_stats() if _figures_before else (0.0, 0, 0)
    toolkit.compile_in_place(model, **options)
    if training.is_real_run:
        toolkit.set_compiled_call(model, Guard(name, model, training))


def undo(modules: list[torch.nn.Module]) -> Callable[[], None]:
    """Return a function that restores each module's current call, compiled or not."""
    calls = [(module, toolkit.compiled_call(module)) for module in modules]

    def restore() -> None:
        for module, call in calls:
            toolkit.set_compiled_call(module, call)

    return restore


def why_no_compiler(training: Training) -> str | None:
    if training.is_data_parallel:
        return "nn.DataParallel copies the model in every step; use DistributedDataParallel"
    if training.device.type == "cuda":
        return (
            None if importlib.util.find_spec("triton") else "needs Triton, which is not installed"
        )
    return None if shutil.which(os.environ.get("CXX", "g++")) else "needs a C++ compiler (g++)"


def describe() -> str:
    """Return the compile time, recompiles and graph breaks of the latest optimization."""
    before = [(0.0, 0, 0), *_figures_before.values()][-1]
    seconds, recompiles, breaks = (now - then for now, then in zip(toolkit.compile_stats(), before))
    return f"compiled in {seconds:.0f} s, {recompiles} recompiles, {breaks} graph breaks"
