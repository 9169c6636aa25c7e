"""The phases of a step. Entering a phase notifies NVTX, the clock and the plugins."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from perfadvisor.worker.clock import Clock
from perfadvisor.worker.plugin import Stack
from perfadvisor.worker.profiling.messages import Frame
from perfadvisor.worker.ranges import Ranges

Entered = list[AbstractContextManager[Any]]


# This avoids ExitStack, since only the candidate in a benchmark would pay for its overhead.
def _enter_plugins(stack: Stack, name: str) -> Entered:
    entered = []
    for hook in stack.phase_hooks:
        context = hook(name)
        if context is not None:
            context.__enter__()
            entered.append(context)
    return entered


def _exit_plugins(entered: Entered, error: tuple[Any, Any, Any] = (None, None, None)) -> None:
    while entered:
        entered.pop().__exit__(*error)


class Phase:
    """A reusable context manager for one phase. A generator would cost several times as much."""

    def __init__(self, name: str, range_name: str, phases: Phases) -> None:
        self._name, self._range_name = name, range_name
        self._stack, self._clock, self._ranges = phases.stack, phases.clock, phases.ranges
        self._open: list[tuple[str, Entered]] = []

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def __enter__(self) -> None:
        self._ranges.push(self._range_name)
        self._open.append((self._clock.switch(self._name), _enter_plugins(self._stack, self._name)))

    def __exit__(self, *error: Any) -> None:
        outer, plugins = self._open.pop()
        _exit_plugins(plugins, error)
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
        self._step_plugins: Entered = []
        #: These three connect `advise` to a script's probe. The probe calls this one with each
        #: model call and its arguments.
        self.on_forward: Callable[[Any, Any, Any], None] | None = None
        #: Asks the probe to end the loader's epoch early.
        self.ends_epoch = False
        #: The number of devices of an `nn.DataParallel`, if the probe has seen one.
        self.data_parallel: int | None = None
        #: The line at which the probe has seen validation call a model with gradients on.
        self.validates_with_gradients: Frame | None = None

    @contextmanager
    def as_one(self) -> Iterator[None]:
        """Time a single "compute" phase, for a plugin that replaces the individual phases."""
        self.ranges.push("compute")
        outer = self.clock.switch("compute")
        yield
        self.clock.switch(outer)
        self.ranges.pop()

    def begin_step(self, epoch: int, iteration: int) -> None:
        self.ranges.push_iteration(epoch, iteration)
        self._step_plugins = _enter_plugins(self.stack, "step")

    def end_step(self) -> None:
        _exit_plugins(self._step_plugins)
        self.ranges.pop()
