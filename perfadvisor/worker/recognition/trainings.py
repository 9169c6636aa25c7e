"""Tells where one training of a script ends and the next begins."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch.optim import Optimizer

from perfadvisor.worker.loops.source import (
    Position,
    enclosing_loops,
    own_loop,
    positions_of,
    training_frames,
)
from perfadvisor.worker.tensors import optimized


class Trainings:
    def __init__(self) -> None:
        #: Of the training that is running: its number, and the steps that it has ended.
        self.number, self.steps = 1, 0
        #: For each optimizer: where it was made, and how many trainings had begun by then.
        self._made: weakref.WeakKeyDictionary[Optimizer, tuple[list[Position], int]]
        self._made = weakref.WeakKeyDictionary()
        #: Where its first optimizer was made, and where that took its first step.
        self.optimizer_made_at: list[Position] = []
        self._first_step: list[Position] | None = None

    def constructed(self, optimizer: Optimizer) -> None:
        begun = self.number - (self._first_step is None)
        self._made[optimizer] = positions_of(training_frames()), begun

    def begins_another(self, optimizer: Optimizer, stepped: Sequence[Optimizer]) -> bool:
        """Call it at the first step of each optimizer. `stepped` are those of this training."""
        made_at, begun = self._made.get(optimizer, ([], 0))
        step = positions_of(training_frames())
        is_another = self._first_step is not None and self._is_apart(
            step, made_at, is_newer=begun >= self.number, shares_weights=_share(optimizer, stepped)
        )
        if is_another:
            self.number, self.steps = self.number + 1, 0
        if is_another or self._first_step is None:
            self._first_step, self.optimizer_made_at = step, made_at
        return is_another

    def _is_apart(
        self, step: list[Position], made_at: list[Position], is_newer: bool, shares_weights: bool
    ) -> bool:
        first = self._first_step or []
        if shares_weights:  # a second stage, unless the optimizer is just made anew in each epoch
            return any(not loop.encloses(step) for loop in enclosing_loops(first)[:1])
        if (loop := own_loop(first, self.optimizer_made_at)) is None:
            return is_newer
        return not loop.encloses(step) or (is_newer and not loop.encloses(made_at))


def _share(optimizer: Optimizer, others: Sequence[Optimizer]) -> bool:
    weights = set(map(id, optimized(optimizer)))
    return any(id(weight) in weights for other in others for weight in optimized(other))
