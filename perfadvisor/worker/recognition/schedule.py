"""Works out how long the training is: from its framework, its loops or its scheduler."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from perfadvisor.protocol import Schedule, Site
from perfadvisor.worker.loops.feeds import Feed, find_feed
from perfadvisor.worker.loops.later import later_trainings
from perfadvisor.worker.loops.length import LoopLength
from perfadvisor.worker.loops.source import (
    Position,
    enclosing_loops,
    own_loop,
    positions_of,
    stack_frames,
    training_frames,
)
from perfadvisor.worker.recognition.frameworks import Frameworks
from perfadvisor.worker.settings import loader_length

#: The steps of a training in which the loops are read.
FIRST_LOOK, SECOND_LOOK = 1, 3


def _planned_by(scheduler: Any) -> Any:
    schedules = [getattr(each, "keywords", {}) for each in getattr(scheduler, "lr_lambdas", ())]
    return vars(scheduler).get("total_steps") or next(
        (each.get("num_training_steps") for each in schedules), None
    )


def _from_scheduler(optimizer: Optimizer | None, steps_taken: int) -> Schedule:
    """Only from one that states the run's length, and that has stepped with the optimizer."""
    for each in gc.get_objects() if optimizer else ():
        if issubclass(type(each), LRScheduler) and vars(each).get("optimizer") is optimizer:
            steps = _planned_by(each)
            if type(steps) is int and steps_taken - 1 <= each.last_epoch <= steps_taken:
                return Schedule(steps, True, f"its {type(each).__name__}")
    return Schedule()


class ScheduleFinder:
    """For one training."""

    def __init__(self, frameworks: Frameworks, site: Callable[[str, int], Site]) -> None:
        self._frameworks, self._site = frameworks, site
        self._length, self._later = LoopLength(), list[Site]()
        self._uncounted = self._looks = 0
        self._found: Schedule | None = None
        self.feed: Feed | None = None

    def look(
        self, steps: int, updates: int, model_made_at: Sequence[Position], loaders: list[Any]
    ) -> None:
        """Inside step number `steps`. By then the optimizer has taken `updates` steps."""
        frames, self._looks = training_frames(), self._looks + 1
        loop = own_loop(positions := positions_of(frames), model_made_at)
        if steps == FIRST_LOOK:
            self._uncounted = updates - steps
            self._frameworks.ask(stack_frames())
        # The script's objects may do anything when they are read. What fails stays unknown.
        with contextlib.suppress(Exception):
            if steps == FIRST_LOOK and loop:
                self.feed = find_feed(frames, enclosing_loops(positions)[-1])
        with contextlib.suppress(Exception):
            if steps == FIRST_LOOK:
                self._later = [self._site(*each) for each in later_trainings(frames, loop)]
            if loop and not self._from_framework().steps:
                batches = loader_length(loaders[0]) if len(loaders) == 1 else None
                self._length.look(frames, loop, updates, batches)

    def _from_framework(self) -> Schedule:
        for title, run in self._frameworks.runs:
            if run.total_steps or run.validates_every is not None:
                steps = run.total_steps and run.total_steps + self._uncounted
                periods = run.validates_every, run.saves_every
                return Schedule(steps, not run.may_stop_early, title, *periods)
        return Schedule()

    def schedule(
        self, passes_in_a_step: Sequence[int], optimizer: Optimizer | None, steps: int
    ) -> Schedule:
        found = self._found or self._from_framework()
        if self._found is None and not found.steps and self._looks > 1:
            accumulations = (run.accumulation for _, run in self._frameworks.runs)
            other = self._length.schedule(passes_in_a_step, next(filter(None, accumulations), None))
            other = other if other.steps else _from_scheduler(optimizer, steps + self._uncounted)
            self._found = found = other if other.steps or not found.source else found
        return replace(found, uncounted=self._uncounted, later_trainings=self._later)
