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
    outermost_training_loop,
    positions_of,
    stack_frames,
    training_frames,
)
from perfadvisor.worker.recognition.frameworks import Frameworks
from perfadvisor.worker.settings import loader_length

#: The loops are read in these two steps of a training.
FIRST_LOOK, SECOND_LOOK = 1, 3


def _planned_steps(scheduler: Any) -> Any:
    """Return the total number of steps that the scheduler was given, if any."""
    schedules = [
        getattr(function, "keywords", {}) for function in getattr(scheduler, "lr_lambdas", ())
    ]
    return vars(scheduler).get("total_steps") or next(
        (keywords.get("num_training_steps") for keywords in schedules), None
    )


def _from_scheduler(optimizer: Optimizer | None, steps_taken: int) -> Schedule:
    """Use a learning-rate scheduler that states the run's length and steps with the optimizer."""
    if optimizer is None:
        return Schedule()
    for candidate in gc.get_objects():
        if (
            issubclass(type(candidate), LRScheduler)
            and vars(candidate).get("optimizer") is optimizer
        ):
            steps = _planned_steps(candidate)
            if type(steps) is int and steps_taken - 1 <= candidate.last_epoch <= steps_taken:
                return Schedule(steps, True, f"its {type(candidate).__name__}")
    return Schedule()


class ScheduleFinder:
    """Finds the length of one training, and how often it validates and saves."""

    def __init__(self, frameworks: Frameworks, site: Callable[[str, int], Site]) -> None:
        self._frameworks, self._site = frameworks, site
        self._length, self._later_trainings = LoopLength(), list[Site]()
        self._uncounted = self._looks = 0
        self._cached: Schedule | None = None
        self.feed: Feed | None = None

    def look(
        self, steps: int, updates: int, model_made_at: Sequence[Position], loaders: list[Any]
    ) -> None:
        """Read the stack inside step number `steps`, when the optimizer has made `updates`."""
        frames, self._looks = training_frames(), self._looks + 1
        loop = outermost_training_loop(positions := positions_of(frames), model_made_at)
        if steps == FIRST_LOOK:
            self._uncounted = updates - steps
            self._frameworks.ask(stack_frames())
        # Reading the script's objects may raise anything. Whatever fails stays unknown.
        with contextlib.suppress(Exception):
            if steps == FIRST_LOOK and loop:
                self.feed = find_feed(frames, enclosing_loops(positions)[-1])
        with contextlib.suppress(Exception):
            if steps == FIRST_LOOK:
                self._later_trainings = [
                    self._site(*place) for place in later_trainings(frames, loop)
                ]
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
        """Return the schedule from the framework or, failing that, the loops or the scheduler."""
        best = self._cached or self._from_framework()
        if self._cached is None and not best.steps and self._looks > 1:
            accumulations = (run.accumulation for _, run in self._frameworks.runs)
            inferred = self._length.schedule(
                passes_in_a_step, next(filter(None, accumulations), None)
            )
            inferred = (
                inferred if inferred.steps else _from_scheduler(optimizer, steps + self._uncounted)
            )
            self._cached = best = inferred if inferred.steps or not best.source else best
        return replace(best, uncounted=self._uncounted, later_trainings=self._later_trainings)
