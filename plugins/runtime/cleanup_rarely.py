"""Skip most calls of `gc.collect()` and `torch.cuda.empty_cache()` in a script that makes many.

A full collection walks every Python object, and an emptied cache makes the next step ask the driver
for all its memory again. Python still collects by itself, and the allocator empties its cache
before it reports that memory has run out.
"""

from __future__ import annotations

import collections
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch

from perfadvisor import Optimization, Training, hookimpl, toolkit

#: One call in this many is still made.
PERIOD = 100
#: So is any call after memory has grown by this share, since the script may depend on it.
MAX_GROWTH = 0.1
_FUNCTIONS: tuple[tuple[Any, str], ...] = ((gc, "collect"), (torch.cuda, "empty_cache"))
_counts: collections.Counter[str] = collections.Counter()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="cleanup_rarely",
        summary="skip most calls of gc.collect() and empty_cache() in the step",
        changes="nothing",
        hurts="Tensors in reference cycles are freed later, so the peak memory may be higher.",
        edit=f"if step % {PERIOD} == 0: gc.collect(); torch.cuda.empty_cache()",
        saves={"other": 0.9},
        order=3,
        default_for=(),
    )


def _memory_in_use(training: Training) -> tuple[int, int]:
    """Return the bytes in use on the host, and on the training's device."""
    host, device = map(toolkit.device_of, (torch.device("cpu"), training.device))
    return host.used_bytes(), device.used_bytes()


def _rarely(function: Callable[..., Any], name: str, training: Training) -> Callable[..., Any]:
    after_last_call = 0, 0
    latest_steps: dict[object, int] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal after_last_call
        # A line that runs only now and then, as between two trainings, is never skipped.
        line = sys._getframe(1).f_code, sys._getframe(1).f_lineno
        runs_every_step = latest_steps.get(line, -2) >= _counts["steps"] - 1
        latest_steps[line] = _counts["steps"]
        _counts[name] += 1
        memory = zip(_memory_in_use(training), after_last_call)
        has_grown = any(now > (1 + MAX_GROWTH) * before for now, before in memory)
        if runs_every_step and _counts[name] % PERIOD and not has_grown:
            _counts["skipped"] += 1
            return 0 if name == "collect" else None
        result = function(*args, **kwargs)
        after_last_call = _memory_in_use(training)
        return result

    return call


@hookimpl
def perfadvisor_phase(name: str) -> None:
    _counts["steps"] += name == "step"


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    return None if training.host == "script" else "the built-in workload makes no such calls"


@hookimpl
def perfadvisor_setup(training: Training) -> None:
    for owner, name in _FUNCTIONS:
        setattr(owner, name, _rarely(getattr(owner, name), name, training))


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    originals = [(owner, name, getattr(owner, name)) for owner, name in _FUNCTIONS]

    def restore() -> None:
        for owner, name, function in originals:
            setattr(owner, name, function)

    return restore


@hookimpl
def perfadvisor_in_effect() -> bool:
    return _counts["skipped"] > 0
