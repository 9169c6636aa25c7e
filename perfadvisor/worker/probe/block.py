"""The probe of `with perfadvisor.profile()`, which leaves no patch behind."""

from __future__ import annotations

import gc
from collections.abc import Generator
from pathlib import Path

import torch

from perfadvisor.protocol import Instructions, Mode, Status
from perfadvisor.worker.probe import patches
from perfadvisor.worker.probe.probe import Probe
from perfadvisor.worker.status import status
from perfadvisor.worker.study import answers
from perfadvisor.worker.study.loading import follow_loaders
from perfadvisor.worker.study.messages import Facts, Lines, Watched
from perfadvisor.worker.study.watching import Watcher
from perfadvisor.worker.tracing import Tracer

#: The block's length is not known, so what matters most comes first.
_PLAIN_STEPS, _TRACED_STEPS, _FOLLOWED_STEPS = 2, 3, 3
FEWEST_STEPS = 1 + _PLAIN_STEPS + _TRACED_STEPS + _FOLLOWED_STEPS
#: The steps after these run unwatched, so that a whole training can be inside the block.
_MOST_WATCHED = 5000


class Block:
    def __init__(self, folder: Path) -> None:
        self.samples = self.steps = 0
        self.traces, self._folder = folder / "traces", folder
        self.watched: list[tuple[int, Watched]] = []
        #: Once the followed steps are over.
        self.found: tuple[Status, Facts, Lines] | None = None
        self._probe = Probe(Instructions("profiled", mode=Mode(studying=True)), None)
        self._probe.make_follower = lambda: self
        self._following = self._follow()

    def __enter__(self) -> Block:
        known = [e for e in gc.get_objects() if issubclass(type(e), torch.optim.Optimizer)]
        self._probe.optimizers.were_made_earlier = bool(known)
        self._patches = patches.install(self._probe, known)
        self._fetchers = follow_loaders(self._folder)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._probe.leave()
            self._following.close()
        finally:
            for patch in [*self._patches[::-1], *self._fetchers]:
                setattr(*patch[:3])

    def between_steps(self) -> None:
        self.steps += 1
        next(self._following, None)

    def _watch(self, steps: int) -> Generator[None, None, None]:
        before, watcher = self.steps, Watcher(self._probe.phases, None)
        try:
            for _ in range(steps):
                yield
                watcher.lap()
        finally:
            self.watched.append((before, watcher.stop()))

    def _follow(self) -> Generator[None, None, None]:
        phases = self._probe.phases
        yield from self._watch(_PLAIN_STEPS)
        for folder in (self.traces, lines_folder := self._folder / "lines"):
            folder.mkdir()
        with Tracer(phases, str(self.traces)).record(), phases.ranges.around_steps("PROFILE"):
            yield from [None] * _TRACED_STEPS
        mine, facts = self._probe.complete(status(phases.stack)), answers.facts(phases)
        with answers.following_lines(phases, str(lines_folder), self._folder) as lines:
            yield from [None] * _FOLLOWED_STEPS
        self.found = mine, facts, lines
        yield from self._watch(_MOST_WATCHED)
