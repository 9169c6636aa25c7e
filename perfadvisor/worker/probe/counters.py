"""Counts what a script does, to learn how long its steps and epochs are."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perfadvisor.protocol import HEARTBEAT_FILE
from perfadvisor.worker.settings import loader_length

#: Work that happens in this many steps in a row is part of the step, like an EMA's `state_dict`.
EVERY_STEP_AFTER = 3
_HEARTBEAT_SECONDS = 0.05


class Counters:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._heartbeats = 0
        self._latest_heartbeat = 0.0, (-1, 0)
        self.begin_again()

    def begin_again(self) -> None:
        self.steps = 0
        self.epoch, self.iteration = -1, 0
        self.batches = self.backwards = 0
        self._counts_at_first_step = (0, 0)
        self._epochs_begun_late = 0
        self._latest_epoch_began = 0
        self._streaks: dict[str, tuple[int, int]] = {}

    def step_ended(self) -> None:
        self.steps += 1
        self.iteration += 1
        if self.steps == 1:
            self._counts_at_first_step = self.batches, self.backwards

    def loader_opened(self) -> None:
        if self.iteration or self.epoch < 0:
            self.epoch, self.iteration = self.epoch + 1, 0
        if self.steps > self._latest_epoch_began:
            self._epochs_begun_late += 1
            self._latest_epoch_began = self.steps

    def bookmark(self) -> Callable[[], None]:
        """Return a function that forgets the epochs and batches counted from now on."""
        names = ("epoch", "iteration", "batches", "_epochs_begun_late", "_latest_epoch_began")
        return functools.partial(vars(self).update, {name: vars(self)[name] for name in names})

    def happens_every_step(self, kind: str) -> bool:
        """Record that `kind` happens in this step, and return whether it does in every step."""
        last_step, streak = self._streaks.get(kind, (-2, 0))
        streak = streak + (self.steps - last_step) if self.steps - last_step <= 1 else 1
        self._streaks[kind] = self.steps, streak
        return streak >= EVERY_STEP_AFTER

    @functools.cached_property
    def _heartbeat_file(self) -> int:
        return os.open(self._folder / HEARTBEAT_FILE, os.O_WRONLY | os.O_CREAT)

    def heartbeat(self, steps: int, training: int) -> None:
        """Tell the coordinator how far the script is, and that a long validation is not a hang."""
        now, (latest, place) = time.monotonic(), self._latest_heartbeat
        if place == (steps, training) and now - latest < _HEARTBEAT_SECONDS:
            return  # a write for each call of a small model would slow a rollout down
        self._latest_heartbeat = now, (steps, training)
        self._heartbeats += 1
        os.pwrite(self._heartbeat_file, b"%12d %12d %6d" % (steps, self._heartbeats, training), 0)

    # These averages leave out the first step, since a script may read all its data before that, to
    # compute statistics.

    def backwards_per_step(self) -> int:
        average = (self.backwards - self._counts_at_first_step[1]) / max(1, self.steps - 1)
        return round(average or self.backwards)

    def steps_per_epoch(self, loaders: list[Any]) -> int | None:
        if self._epochs_begun_late:  # a script may leave its loader early, even after one batch
            return max(1, round(self._latest_epoch_began / self._epochs_begun_late))
        length = loader_length(loaders[0]) if loaders else None
        return length and max(1, round(length / self._batches_per_step()))

    def _batches_per_step(self) -> int:
        later_steps = max(1, self.steps - 1)
        return max(1, round((self.batches - self._counts_at_first_step[0]) / later_steps))

    def passes_in_a_step(self, loaders: list[Any]) -> list[int]:
        """Return guesses at the innermost loop's iterations per step, the likeliest first."""
        return [self._batches_per_step()] if loaders else [1, self.backwards_per_step()]
