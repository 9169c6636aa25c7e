"""The probe of `with perfadvisor.profile()`, which must never cost the user's training."""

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

#: The block's length is not known, so what matters most comes first: after a step to warm up and
#: a plain one, these.
_FOLLOWED_STEPS, _TRACED_STEPS = 3, 3
FEWEST_STEPS = 3
#: The steps after these run unwatched, so that a whole training can be inside the block.
_MOST_WATCHED = 5000
_OTHER_PROFILER = "another profiler is running, and torch can have only one. Take one of them out"


class _Ended(Exception):
    """The block has."""


class Block:
    def __init__(self, folder: Path) -> None:
        self.samples = self.steps = 0
        #: The best trace so far is in it.
        self.traces = folder / "lines"
        self.watched: list[tuple[int, Watched]] = []
        self.found: tuple[Status, Facts, Lines] | None = None
        #: Why it gave up, if it did.
        self.fault: str | None = None
        self._folder, self._patches = folder, list[patches.Patch]()
        self._probe = Probe(Instructions("profiled", mode=Mode(live_profile=True)), None)
        self._probe.make_follower = lambda: self
        self._following = self._follow()

    def __enter__(self) -> Block:
        for each in gc.get_objects():
            if issubclass(type(each), torch.optim.Optimizer):
                self._probe.optimizers.earlier.add(each)
            elif issubclass(type(each), LoaderIterator):
                vars(each).setdefault("perfadvisor_pass", Pass(lambda: None, sys.maxsize))
        self._patches = patches.install(self._probe)
        self._patches += follow_loaders(self._folder)
        for owner, name in PROFILER_STARTS:
            original = getattr(owner, name)
            self._patches.append((owner, name, original, ours := self._giving_way(original)))
            setattr(owner, name, ours)
        if is_profiled():
            self._end(_OTHER_PROFILER)
        return self

    def _giving_way(self, start: Any) -> Any:
        def give_way_and_start(profiler: Any) -> Any:
            if self._probe.running is Running.SCRIPT:  # and not our own profiler
                self._end(_OTHER_PROFILER)
            return start(profiler)

        return give_way_and_start

    def __exit__(self, *_: object) -> None:
        try:
            self._end()
        finally:
            for owner, name, original, ours in self._patches[::-1]:
                if vars(owner).get(name) is ours:  # `apply` may have put its own on top
                    setattr(owner, name, original)
            # A scheduler that was made meanwhile keeps a patch, and with it the probe.
            probe, training = self._probe, self._probe.training
            for held in (training.models, training.optimizers, training.loaders, training.replicas):
                held.clear()
            probe.optimizers.stepped.clear()

    def _end(self, fault: str | None = None) -> None:
        self.fault = self.fault or fault
        self._probe.leave()
        try:
            self._following.throw(_Ended)
        except (_Ended, StopIteration):
            pass
        except Exception as error:
            self.fault = self.fault or describe_error(error)

    def between_steps(self) -> None:
        self.steps += 1
        try:
            next(self._following, None)
        except Exception as error:
            self.fault = describe_error(error)

    def _steps(self, count: int, after_each: Any = lambda: None) -> Generator[None, None, bool]:
        """Returns whether the block goes on."""
        with contextlib.suppress(_Ended):
            for _ in range(count):
                yield
                after_each()
            return True
        return False

    def _watch(self, steps: int) -> Generator[None, None, bool]:
        before, watcher = self.steps, Watcher(self._probe.phases, None)
        goes_on = yield from self._steps(steps, watcher.lap)
        self.watched.append((before, watcher.stop()))
        return goes_on

    def _follow(self) -> Generator[None, None, None]:
        phases, traces = self._probe.phases, self._folder / "traces"
        for folder in (traces, self.traces):
            folder.mkdir()
        if not (yield from self._watch(1)):
            return
        with answers.following_lines(phases, str(self.traces), self._folder) as lines:
            goes_on = yield from self._steps(_FOLLOWED_STEPS)
        self.found = self._probe.complete(status(phases.stack)), answers.facts(phases), lines
        if goes_on:
            with Tracer(phases, str(traces)).record(), phases.ranges.around_steps("PROFILE"):
                goes_on = yield from self._steps(_TRACED_STEPS)
        if goes_on:
            self.traces = traces
            yield from self._watch(_MOST_WATCHED)
