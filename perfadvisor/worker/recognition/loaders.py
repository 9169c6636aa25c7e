"""Tells the loaders that feed training steps from those used to validate or to preview a batch."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

#: An attribute set on a loader: True once its batches reach a backward pass, False if it validates.
_TRAINS = "perfadvisor_trains"
#: An attribute set on a loader: its data set, from before any plugin wrapped it.
_DATA_SET = "perfadvisor_dataset"
_MAX_LOADERS = 4


@dataclass(eq=False)
class Pass:
    """One iteration over a loader. The iterator owns it, so it lives as long as that does."""

    #: A weak reference, since a loader with persistent workers owns its iterator.
    loader: Callable[[], Any]
    #: The number of batches after which the pass should end.
    end: int
    #: The number of batches in an epoch. It differs from `end` if the iterator is endless.
    epoch: int | None = None
    is_training: bool = True
    #: Whether the pass starts an epoch, so that its start-up is timed separately. The start-up of a
    #: secondary loader counts as part of the step.
    begins_an_epoch: bool = True
    #: Reclassifies as validation all that was counted as training since the pass began.
    take_back: Callable[[], None] = lambda: None
    is_over: bool = False
    #: How many of the latest batches in a row went through the model with no backward pass.
    batches_without_backward: int = 0
    #: How many of the latest batches in a row had a backward pass.
    batches_with_backward: int = 0
    #: The counts of forward and backward passes when this pass began.
    counts_at_start: tuple[int, int] = (0, 0)
    #: The same counts at its latest batch.
    counts_at_latest: tuple[int, int] = (0, 0)


class Loaders:
    """Maintains the list of training loaders, with the primary one, which defines epochs, first."""

    def __init__(self, training_loaders: list[Any]) -> None:
        self._loaders = training_loaders
        self._forwards = self._backwards = 0
        self._has_backward = False
        #: Whether the primary loader has been moved to the front of the list.
        self._is_primary_first = False
        #: The pass that returned the latest batch, until a backward pass uses that batch.
        self._latest_pass: Callable[[], Pass | None] = lambda: None
        self._latest_loader: Callable[[], Any] = lambda: None
        self._open_passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._asked_in_step: list[Any] = []
        self._batches_in_step, self._batches_per_step = 0, 1

    def is_known(self, loader: Any) -> bool:
        return any(loader is known for known in self._loaders)

    def is_secondary(self, loader: Any) -> bool:
        """Return whether this is an extra training loader, whose end is not an epoch's end.

        An example is a loader of noise for an augmentation.
        """
        return self.is_known(loader) and loader is not self._loaders[0] and self._is_primary_first

    def has_validated(self, loader: Any) -> bool:
        return vars(loader).get(_TRAINS) is False

    def add(self, loader: Any) -> None:
        """Add a training loader, in place of any earlier one with the same data set.

        Some scripts build a new loader for every epoch.
        """
        dataset = vars(loader).setdefault(_DATA_SET, loader.dataset)
        for index, known in enumerate(self._loaders):
            if vars(known)[_DATA_SET] is dataset:
                self._loaders[index] = loader
                return
        self._is_primary_first = False
        self._loaders[:] = [*self._loaders[1 - _MAX_LOADERS :], loader]

    def begin(self, loader_pass: Pass) -> Pass:
        loader_pass.counts_at_start = loader_pass.counts_at_latest = self._forwards, self._backwards
        self._open_passes.add(loader_pass)
        return loader_pass

    def turns_out_to_validate(self, loader_pass: Pass, has_stepped: bool) -> bool:
        """Return True if the pass has just proved to be validation. Call it before each batch.

        If gradients are enabled, the only sign of validation is the lack of backward passes.
        """
        forwards, backwards = loader_pass.counts_at_latest
        loader_pass.counts_at_latest = self._forwards, self._backwards
        loader_pass.batches_without_backward = (
            0
            if backwards < self._backwards
            else loader_pass.batches_without_backward + (forwards < self._forwards)
        )
        if not loader_pass.is_training or (loader := loader_pass.loader()) is None:
            return False
        has_trained = bool(vars(loader).get(_TRAINS))
        is_ending = loader_pass.is_over and not has_trained
        # Some scripts add up the losses of several batches, and some skip a bad one.
        min_batches = 1 if is_ending else self._batches_per_step + has_trained
        had_no_backward = loader_pass.counts_at_start[1] == self._backwards
        # Some loaders open their iterator once, long before the validation.
        looks_like_validation = loader_pass.batches_without_backward >= min_batches or not (
            has_trained or torch.is_grad_enabled()
        )
        if has_stepped and looks_like_validation and (had_no_backward or not has_trained):
            loader_pass.is_training = False
            if not had_no_backward:
                loader_pass.take_back = lambda: None
            self._batches_in_step = 0
            if not has_trained:
                vars(loader)[_TRAINS] = False
                self._keep_only(lambda other: other is not loader)
            return True
        if not any(loader is other for other in self._asked_in_step):
            self._asked_in_step.append(loader)
        return False

    def gave_batch(self, loader_pass: Pass) -> None:
        self._latest_pass = weakref.ref(loader_pass)
        if loader_pass.is_training:
            self._latest_loader = loader_pass.loader
            self._batches_in_step += 1
            if (loader := loader_pass.loader()) is not None and not self.is_known(loader):
                self.add(loader)

    @property
    def feeds_steps(self) -> bool:
        return bool(self._batches_in_step or self._loaders)

    @property
    def is_validating(self) -> bool:
        """Whether the current batch is a validation batch."""
        latest = self._latest_pass()
        return bool(latest and not latest.is_training and (self._loaders or not latest.is_over))

    def saw_forward(self) -> None:
        self._forwards += 1

    def saw_backward(self) -> None:
        latest, self._latest_pass = self._latest_pass(), lambda: None
        self._backwards += 1
        self._has_backward = True
        if latest is None or (loader := latest.loader()) is None:
            if self._batches_in_step and (loader := self._latest_loader()) is not None:
                vars(loader)[_TRAINS] = True  # its iterator has ended, and is gone
            return
        if not latest.is_training:  # it looked like validation, but may be training after all
            is_in_a_row = (
                latest.counts_at_start[1] == latest.counts_at_latest[1]
                or latest.batches_with_backward > 0
            )
            latest.batches_with_backward = latest.batches_with_backward + 1 if is_in_a_row else 0
            latest.is_training = latest.batches_with_backward > 1
        if latest.is_training:
            vars(loader)[_TRAINS] = True

    def step_ended(self, steps: int) -> None:
        """Update the list of loaders. `steps` is the number of steps in this training so far.

        A loader that was used before the first step may only have previewed a batch, so the first
        two steps drop the loaders that are no longer in use.
        """
        if not self._has_backward:  # the gradients came another way, such as `autograd.grad`
            self.saw_backward()
        self._has_backward = False
        if steps <= 2:
            unfinished = [
                loader_pass.loader() for loader_pass in self._open_passes if not loader_pass.is_over
            ]
            in_use = self._asked_in_step or unfinished
            if steps == 1 and self._asked_in_step:
                in_use = [
                    self._latest_loader(),
                    *(loader for loader in self._asked_in_step if _is_among(loader, unfinished)),
                ]
            self._keep_only(lambda loader: _is_among(loader, in_use))
        asked = list(filter(self.is_known, self._asked_in_step))
        # The loader in the header of the `for` loop is the first that is asked for a batch.
        if asked and (steps <= 2 or not self._is_primary_first):
            self._loaders.sort(key=lambda loader: loader is not asked[0])
            self._is_primary_first = True
        self._batches_per_step = max(1, self._batches_in_step)
        self._asked_in_step, self._batches_in_step = [], 0

    def _keep_only(self, is_kept: Callable[[Any], bool]) -> None:
        self._loaders[:] = filter(is_kept, self._loaders)


def _is_among(loader: Any, loaders: list[Any]) -> bool:
    return any(loader is other for other in loaders)
