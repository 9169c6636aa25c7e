"""The probe behind `with perfadvisor.profile()`. A failure here must never stop the training."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import torch

from perfadvisor.protocol import Instructions, Mode, Status
from perfadvisor.worker.faults import describe_error
from perfadvisor.worker.probe import patches
from perfadvisor.worker.probe.probe import Probe
from perfadvisor.worker.probe.state import Running
from perfadvisor.worker.profiling import answers
from perfadvisor.worker.profiling.loading import follow_loaders
from perfadvisor.worker.profiling.messages import Facts, Lines, Watched
from perfadvisor.worker.profiling.watching import Watcher
from perfadvisor.worker.recognition.loaders import Pass
from perfadvisor.worker.status import status
from perfadvisor.worker.torch_compat import PROFILER_STARTS, LoaderIterator, is_profiled
from perfadvisor.worker.tracing import Tracer

#: The length of the `with` block is unknown, so the most useful data is collected first. After a
#: warm-up step and an unprofiled one, this many steps are profiled by line, and then traced.
_LINE_PROFILED_STEPS, _TRACED_STEPS = 3, 3
FEWEST_STEPS = 3
#: Steps beyond this many are not observed, so that a whole training can run inside the block.
_MAX_OBSERVED_STEPS = 5000
_OTHER_PROFILER = "another profiler is running, and torch can have only one. Remove one of them"


class _Ended(Exception):
    """Thrown into the recording generator when the `with` block ends."""


class Block:
    """Profiles the training steps that run inside one `with` block."""

    def __init__(self, folder: Path) -> None:
        self.samples = self.steps = 0
        #: The folder that holds the best trace so far.
        self.traces = folder / "lines"
        self.watched: list[tuple[int, Watched]] = []
        self.found: tuple[Status, Facts, Lines] | None = None
        #: Why profiling was abandoned, if it was.
        self.fault: str | None = None
        self._folder, self._patches = folder, list[patches.Patch]()
        self._probe = Probe(Instructions("profiled", mode=Mode(live_profile=True)), None)
        self._probe.make_follower = lambda: self
        self._recorder = self._record()

    def __enter__(self) -> Block:
        for existing in gc.get_objects():
            if issubclass(type(existing), torch.optim.Optimizer):
                self._probe.optimizers.earlier.add(existing)
            elif issubclass(type(existing), LoaderIterator):
                vars(existing).setdefault("perfadvisor_pass", Pass(lambda: None, sys.maxsize))
        self._patches = patches.install(self._probe)
        self._patches += follow_loaders(self._folder)
        for owner, name in PROFILER_STARTS:
            original = getattr(owner, name)
            self._patches.append(
                (owner, name, original, replacement := self._yielding_to_profiler(original))
            )
            setattr(owner, name, replacement)
        if is_profiled():
            self._end(_OTHER_PROFILER)
        return self

    def _yielding_to_profiler(self, start: Any) -> Any:
        """Wrap a profiler's start method, to end our profiling if the script starts its own."""

        def stop_ours_and_start(profiler: Any) -> Any:
            if self._probe.running is Running.SCRIPT:  # the script is starting it, not the probe
                self._end(_OTHER_PROFILER)
            return start(profiler)

        return stop_ours_and_start

    def __exit__(self, *_: object) -> None:
        try:
            self._end()
        finally:
            for owner, name, original, replacement in self._patches[::-1]:
                if vars(owner).get(name) is replacement:  # `apply` may have patched over it
                    setattr(owner, name, original)
            # A scheduler created inside the block keeps a patch alive, and with it the probe. So
            # the probe must let go of the user's objects.
            probe, training = self._probe, self._probe.training
            for held in (training.models, training.optimizers, training.loaders, training.replicas):
                held.clear()
            probe.optimizers.stepped.clear()

    def _end(self, fault: str | None = None) -> None:
        self.fault = self.fault or fault
        self._probe.leave()
        try:
            self._recorder.throw(_Ended)
        except (_Ended, StopIteration):
            pass
        except Exception as error:
            self.fault = self.fault or describe_error(error)

    def between_steps(self) -> None:
        self.steps += 1
        try:
            next(self._recorder, None)
        except Exception as error:
            self.fault = describe_error(error)

    def _steps(self, count: int, after_each: Any = lambda: None) -> Generator[None, None, bool]:
        """Wait for `count` steps. Return False if the block ends first."""
        with contextlib.suppress(_Ended):
            for _ in range(count):
                yield
                after_each()
            return True
        return False

    def _observe(self, steps: int) -> Generator[None, None, bool]:
        before, watcher = self.steps, Watcher(self._probe.phases, None)
        is_open = yield from self._steps(steps, watcher.lap)
        self.watched.append((before, watcher.stop()))
        return is_open

    def _record(self) -> Generator[None, None, None]:
        """Record the profile. This generator is resumed after each step."""
        phases, traces = self._probe.phases, self._folder / "traces"
        for folder in (traces, self.traces):
            folder.mkdir()
        if not (yield from self._observe(1)):
            return
        with answers.following_lines(phases, str(self.traces), self._folder) as lines:
            is_open = yield from self._steps(_LINE_PROFILED_STEPS)
        self.found = self._probe.complete(status(phases.stack)), answers.facts(phases), lines
        if is_open:
            with Tracer(phases, str(traces)).record(), phases.ranges.around_steps("PROFILE"):
                is_open = yield from self._steps(_TRACED_STEPS)
        if is_open:
            self.traces = traces
            yield from self._observe(_MAX_OBSERVED_STEPS)
