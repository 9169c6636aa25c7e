"""The phases of a step. Entering one tells NVTX, the clock and the plugins."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from perfadvisor.worker.clock import Clock
from perfadvisor.worker.plugin import Stack
from perfadvisor.worker.ranges import Ranges


def _enter_plugins(stack: Stack, name: str) -> ExitStack | None:
    contexts = stack.each("phase", name=name)
    if not contexts:
        return None
    entered = ExitStack()
    for context in contexts:
        entered.enter_context(context)
    return entered


class Phase:
    """A reusable context manager; a class, because a generator costs several times as much."""

    def __init__(self, name: str, range_name: str, phases: Phases) -> None:
        self._name, self._range_name = name, range_name
        self._stack, self._clock, self._ranges = phases.stack, phases.clock, phases.ranges
        self._open: list[tuple[str, ExitStack | None]] = []

    def __enter__(self) -> None:
        self._ranges.push(self._range_name)
        self._open.append((self._clock.switch(self._name), _enter_plugins(self._stack, self._name)))

    def __exit__(self, *error: Any) -> None:
        outer, plugins = self._open.pop()
        if plugins is not None:
            plugins.__exit__(*error)
        self._clock.switch(outer)
        self._ranges.pop()


class Phases:
    def __init__(self, stack: Stack, sync_ranges: bool = False) -> None:
        self.stack = stack
        self.clock = Clock(stack.training)
        self.ranges = Ranges(self.clock.synchronize if sync_ranges else None)
        self.data = Phase("data", "data", self)
        self.zero_grad = Phase("zero_grad", "zero_grad", self)
        self.forward = Phase("forward", "forward", self)
        self.backward = Phase("backward", "backward", self)
        self.optimizer = Phase("optimizer", "optimizer.step", self)
        self._step_plugins: ExitStack | None = None

    def begin_step(self, epoch: int, iteration: int) -> None:
        self.ranges.push_iteration(epoch, iteration)
        self._step_plugins = _enter_plugins(self.stack, "step")

    def end_step(self) -> None:
        if self._step_plugins is not None:
            self._step_plugins.close()
        self.ranges.pop()
