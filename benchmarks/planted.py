"""A plugin with a known effect: `--opt planted=0.1` lengthens each step by 10% of its own time."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from perfadvisor import Optimization, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(name="planted", summary="a known slowdown", changes="nothing")


@contextlib.contextmanager
def _lengthened(share: float) -> Iterator[None]:
    began = time.perf_counter()
    yield
    until = began + (time.perf_counter() - began) * (1 + share)
    while time.perf_counter() < until:  # a sleep would overshoot
        pass


@hookimpl
def perfadvisor_phase(name: str, choice: str) -> contextlib.AbstractContextManager[Any] | None:
    return _lengthened(float(choice)) if name == "step" else None


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return lambda: None
