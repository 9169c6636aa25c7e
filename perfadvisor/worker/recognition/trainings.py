"""Detects where one training in a script ends and the next begins."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch.optim import Optimizer

from perfadvisor.worker.loops.source import (
    Position,
    enclosing_loops,
    outermost_training_loop,
    positions_of,
    training_frames,
)
from perfadvisor.worker.tensors import optimized


class Trainings:
    def __init__(self) -> None:
        #: The number of the running training, from 1, and how many steps it has completed.
        self.number, self.steps = 1, 0
        #: An optimizer for other weights has been created since the latest step.
        self.has_a_new_optimizer = False
        #: For each optimizer, where it was created and how many trainings had begun by then.
        self._origins: weakref.WeakKeyDictionary[Optimizer, tuple[list[Position], int]]
        self._origins = weakref.WeakKeyDictionary()
        #: Where the running training's first optimizer was created.
        self.optimizer_made_at: list[Position] = []
        #: Where that optimizer took its first step.
        self._first_step: list[Position] | None = None

    def step_ended(self) -> None:
        self.steps += 1
        self.has_a_new_optimizer = False

    def constructed(self, optimizer: Optimizer, stepped: Sequence[Optimizer]) -> None:
        self.has_a_new_optimizer |= not _shares_weights(optimizer, stepped)
        begun = self.number - (self._first_step is None)
        self._origins[optimizer] = positions_of(training_frames()), begun

    def begins_another(self, optimizer: Optimizer, stepped: Sequence[Optimizer]) -> bool:
        """Return whether this optimizer starts a new training. Call it at its first step.

        `stepped` holds the optimizers that have stepped in the running training.
        """
        made_at, begun = self._origins.get(optimizer, ([], 0))
        step = positions_of(training_frames())
        is_another = self._first_step is not None and self._is_separate(
            step,
            made_at,
            is_newer=begun >= self.number,
            shares_weights=_shares_weights(optimizer, stepped),
        )
        if is_another:
            self.number, self.steps = self.number + 1, 0
        if is_another or self._first_step is None:
            self._first_step, self.optimizer_made_at = step, made_at
        return is_another

    def _is_separate(
        self, step: list[Position], made_at: list[Position], is_newer: bool, shares_weights: bool
    ) -> bool:
        first = self._first_step or []
        # This is a second stage, unless the same loop just recreates its optimizer in each epoch.
        if shares_weights:
            return any(not loop.encloses(step) for loop in enclosing_loops(first)[:1])
        if (loop := outermost_training_loop(first, self.optimizer_made_at)) is None:
            return is_newer
        return not loop.encloses(step) or (is_newer and not loop.encloses(made_at))


def _shares_weights(optimizer: Optimizer, others: Sequence[Optimizer]) -> bool:
    weights = set(map(id, optimized(optimizer)))
    return any(id(weight) in weights for other in others for weight in optimized(other))
