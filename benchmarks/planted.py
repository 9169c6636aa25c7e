"""A plugin with a known effect: `--opt planted=0.1` lengthens each step by 10% of its own time."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from perfadvisor import Optimization, Training, hookimpl

_CYCLES = 10**7
#: The events around the steps that the GPU has not been seen to finish, and its latest step's time.
_queued: collections.deque[tuple[Any, Any]] = collections.deque()
_gpu_ms = [0.0]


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


def _event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@functools.cache
def _cycles_per_ms() -> float:
    for _ in range(2):  # the first launch loads the kernel
        first = _event()
        torch.cuda._sleep(_CYCLES)
        (second := _event()).synchronize()
    return _CYCLES / first.elapsed_time(second)


@contextlib.contextmanager
def _lengthened_on_a_gpu(share: float) -> Iterator[None]:
    """Lengthen the host's work and the GPU's alike, since either may set the pace."""
    rate, first = _cycles_per_ms(), _event()
    with _lengthened(share):
        yield
        _queued.append((first, _event()))
    while _queued and _queued[0][1].query():
        begin, end = _queued.popleft()
        _gpu_ms[0] = begin.elapsed_time(end)
    torch.cuda._sleep(round(share * _gpu_ms[0] * rate))


@hookimpl
def perfadvisor_phase(
    name: str, choice: str, training: Training
) -> contextlib.AbstractContextManager[Any] | None:
    lengthened = _lengthened_on_a_gpu if training.device.type == "cuda" else _lengthened
    return lengthened(float(choice)) if name == "step" else None


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return lambda: None
