"""Tells the loaders that feed the steps from those that validate, or that only show a batch."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

#: On a loader: True once its batches have reached a backward pass, False if they validate.
_TRAINS = "perfadvisor_trains"
#: On a loader: its data set before any plugin wrapped that.
_DATA_SET = "perfadvisor_dataset"
_MOST_KEPT = 4


@dataclass(eq=False)
class Pass:
    """One iteration over a loader. The iterator owns it, so it lives as long as that does."""

    #: Weak, since a loader with persistent workers owns its iterator.
    loader: Callable[[], Any]
    #: The batches after which it should end, and those in an epoch, which differ if it is endless.
    end: int
    epoch: int | None = None
    is_training: bool = True
    #: Its start is an epoch's, and is timed apart. Any other loader's is a part of the step.
    begins_an_epoch: bool = True
    #: Takes back what was counted as training since it began.
    take_back: Callable[[], None] = lambda: None
    is_over: bool = False
    #: Its latest batches in a row that went through the model with no backward pass; and with one.
    unused: int = 0
    used: int = 0
    #: The counts of forward and of backward passes: at its start, and at its latest batch.
    at_start: tuple[int, int] = (0, 0)
    at_latest: tuple[int, int] = (0, 0)


class Loaders:
    def __init__(self, training_loaders: list[Any]) -> None:
        self._loaders = training_loaders
        self._forwards = self._backwards = 0
        self._has_backward = False
        #: The loader whose epochs count has been put first.
        self._is_ordered = False
        #: The one that gave a batch last, until a backward pass uses that.
        self._latest: Callable[[], Pass | None] = lambda: None
        self._latest_loader: Callable[[], Any] = lambda: None
        self._live: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._asked_in_step: list[Any] = []
        self._batches_in_step, self._batches_per_step = 0, 1

    def is_known(self, loader: Any) -> bool:
        return any(loader is each for each in self._loaders)

    def is_secondary(self, loader: Any) -> bool:
        """Such as one of noise for an augmentation. Its end is not that of an epoch."""
        return self.is_known(loader) and loader is not self._loaders[0] and self._is_ordered

    def has_validated(self, loader: Any) -> bool:
        return vars(loader).get(_TRAINS) is False

    def add(self, loader: Any) -> None:
        """Some scripts build a new loader for every epoch, which replaces the old one."""
        own = vars(loader).setdefault(_DATA_SET, loader.dataset)
        for place, each in enumerate(self._loaders):
            if vars(each)[_DATA_SET] is own:
                self._loaders[place] = loader
                return
        self._is_ordered = False
        self._loaders[:] = [*self._loaders[1 - _MOST_KEPT :], loader]

    def begin(self, new: Pass) -> Pass:
        new.at_start = new.at_latest = self._forwards, self._backwards
        self._live.add(new)
        return new

    def turns_out_to_validate(self, asked: Pass, has_stepped: bool) -> bool:
        """Before each batch. With gradients on, only the lack of backward passes shows it."""
        forwards, backwards = asked.at_latest
        asked.at_latest = self._forwards, self._backwards
        asked.unused = (
            0 if backwards < self._backwards else asked.unused + (forwards < self._forwards)
        )
        if not asked.is_training or (loader := asked.loader()) is None:
            return False
        has_trained = bool(vars(loader).get(_TRAINS))
        is_ending = asked.is_over and not has_trained
        # Some scripts add up the losses of several batches, and some skip a bad one.
        enough = 1 if is_ending else self._batches_per_step + has_trained
        is_unused = asked.at_start[1] == self._backwards
        # Some loaders open their iterator once, long before the validation.
        shows_it = asked.unused >= enough or not (has_trained or torch.is_grad_enabled())
        if has_stepped and shows_it and (is_unused or not has_trained):
            asked.is_training = False
            if not is_unused:
                asked.take_back = lambda: None
            self._batches_in_step = 0
            if not has_trained:
                vars(loader)[_TRAINS] = False
                self._keep(lambda each: each is not loader)
            return True
        if not any(loader is each for each in self._asked_in_step):
            self._asked_in_step.append(loader)
        return False

    def gave_batch(self, giver: Pass) -> None:
        self._latest = weakref.ref(giver)
        if giver.is_training:
            self._latest_loader = giver.loader
            self._batches_in_step += 1
            if (loader := giver.loader()) is not None and not self.is_known(loader):
                self.add(loader)

    @property
    def feeds_steps(self) -> bool:
        return bool(self._batches_in_step or self._loaders)

    @property
    def is_validating(self) -> bool:
        """Whether the batch at hand is one of validation."""
        latest = self._latest()
        return bool(latest and not latest.is_training and (self._loaders or not latest.is_over))

    def saw_forward(self) -> None:
        self._forwards += 1

    def saw_backward(self) -> None:
        latest, self._latest = self._latest(), lambda: None
        self._backwards += 1
        self._has_backward = True
        if latest is None or (loader := latest.loader()) is None:
            if self._batches_in_step and (loader := self._latest_loader()) is not None:
                vars(loader)[_TRAINS] = True  # its iterator has ended, and is gone
            return
        if not latest.is_training:  # it was taken for validation, and may train after all
            is_in_a_row = latest.at_start[1] == latest.at_latest[1] or latest.used > 0
            latest.used = latest.used + 1 if is_in_a_row else 0
            latest.is_training = latest.used > 1
        if latest.is_training:
            vars(loader)[_TRAINS] = True

    def step_ended(self, steps: int) -> None:
        """`steps` are those of this training. What came before its first may only be a demo."""
        if not self._has_backward:  # its gradients came another way, as from `autograd.grad`
            self.saw_backward()
        self._has_backward = False
        if steps <= 2:
            unfinished = [each.loader() for each in self._live if not each.is_over]
            in_use = self._asked_in_step or unfinished
            if steps == 1 and self._asked_in_step:
                in_use = [
                    self._latest_loader(),
                    *(e for e in self._asked_in_step if _among(e, unfinished)),
                ]
            self._keep(lambda loader: _among(loader, in_use))
        asked = list(filter(self.is_known, self._asked_in_step))
        # The head of the `for` loop asks its loader first.
        if asked and (steps <= 2 or not self._is_ordered):
            self._loaders.sort(key=lambda each: each is not asked[0])
            self._is_ordered = True
        self._batches_per_step = max(1, self._batches_in_step)
        self._asked_in_step, self._batches_in_step = [], 0

    def _keep(self, is_kept: Callable[[Any], bool]) -> None:
        self._loaders[:] = filter(is_kept, self._loaders)


def _among(loader: Any, loaders: list[Any]) -> bool:
    return any(loader is each for each in loaders)
