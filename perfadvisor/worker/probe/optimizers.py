"""The script's optimizers: which one ends a step, and keeping their state sound under plugins."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from perfadvisor.worker.plugin import Stack
from perfadvisor.worker.tensors import align_state, optimized

#: Optimizer steps to wait for every optimizer to have had one, as a GAN's generator may not.
_WAITING_STEPS = 12
_IMPLEMENTATION_FLAGS = ("fused", "foreach")


class Optimizers:
    def __init__(self) -> None:
        #: Those that have stepped, in the order of their first steps.
        self.stepped: list[Optimizer] = []
        self._anchor: Callable[[], Optimizer | None] = lambda: None
        self._constructed: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        #: Those that are older than the probe. They may be left over from another training.
        self.earlier: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._steps_without_anchor = 0
        self._updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._prepared: weakref.WeakKeyDictionary[Optimizer, Optimizer | None]
        self._prepared = weakref.WeakKeyDictionary()
        self._own_flags: weakref.WeakKeyDictionary[Optimizer, list[dict[str, Any]]]
        self._own_flags = weakref.WeakKeyDictionary()
        #: Ids of the weights whose layout a plugin changed.
        self._relaid: set[int] = set()

    @property
    def anchor(self) -> Optimizer | None:
        return self._anchor()

    @property
    def updates(self) -> int:
        """The steps that the anchor has taken, also before it was chosen."""
        return self._updates.get(anchor, 0) if (anchor := self.anchor) else 0

    @contextlib.contextmanager
    def counting_a_skipped_step(self, optimizer: Optimizer) -> Iterator[None]:
        """Around a loss scaler's step. The script's loop goes on, whether it updates or not."""
        before = self._updates.get(optimizer, 0)
        yield
        self._updates[optimizer] = max(before + 1, self._updates.get(optimizer, 0))

    def all(self) -> list[Optimizer]:
        return [*self._constructed, *self.earlier]

    def forget_stepped(self) -> None:
        """When another training begins."""
        self._constructed -= set(self.stepped)
        self.stepped.clear()
        self._anchor, self._steps_without_anchor = lambda: None, 0

    def constructed(self, optimizer: Optimizer) -> None:
        self._constructed.add(optimizer)

    def adopt_those_of(self, model: torch.nn.Module) -> None:
        weights = set(map(id, model.parameters())) if self.earlier else set()
        self._constructed.update(o for o in self.earlier if weights & set(map(id, optimized(o))))

    def any_parameter(self) -> torch.Tensor | None:
        return next((p for optimizer in self._constructed for p in optimized(optimizer)), None)

    def exist(self) -> bool:
        return bool(self._constructed)

    def is_one(self) -> bool:
        return len(self._constructed) == 1

    def layouts_changed(self, parameters: list[torch.Tensor]) -> None:
        self._relaid.update(map(id, parameters))
        for optimizer in self._constructed:
            align_state(optimizer)

    def prepare(self, optimizer: Optimizer, stack: Stack) -> Optimizer:
        """Returns the one to step. Plugins come just before a first step, after any checkpoint."""
        if is_new := optimizer not in self.stepped:
            self.stepped.append(optimizer)
            self._constructed.add(optimizer)
        if optimizer not in self._prepared:
            is_new = True
            flags = [
                {name: group[name] for name in _IMPLEMENTATION_FLAGS if name in group}
                for group in optimizer.param_groups
            ]
            self._own_flags[optimizer] = flags
            chosen = stack.chain("optimizer", "optimizer", optimizer)
            if chosen is not optimizer:
                # The script's scheduler and checkpoints go on using its own object.
                optimizer.param_groups, optimizer.state = chosen.param_groups, chosen.state
            if stack.plugins:
                align_state(chosen)
            self._prepared[optimizer] = None if chosen is optimizer else chosen
        if is_new:
            stack.training.optimizers[:] = [self._prepared.get(o) or o for o in self.stepped]
        return self._prepared[optimizer] or optimizer

    def ends_step(self, optimizer: Optimizer) -> bool:
        """The last optimizer of an iteration ends the step: no graph is alive across that point."""
        self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
        if optimizer is not self.anchor:
            self._steps_without_anchor += 1
            all_seen = self.anchor is None and len(self.stepped) >= len(self._constructed)
            most = _WAITING_STEPS * (1 if self.anchor is None else 10)
            if not all_seen and self._steps_without_anchor < most:
                return False
            self._anchor = weakref.ref(optimizer)
        self._steps_without_anchor = 0
        return True

    def load(self, original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        # Loading overwrote `fused` and the layouts, so the plugins come again before the next step.
        self._prepared.pop(optimizer, None)
        return result

    def save(self, original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint must also be right for the script alone, without our layouts and flags."""
        saved = original(optimizer, *args, **kwargs)
        own_flags = self._own_flags.get(optimizer, [])
        for group, flags in zip(saved["param_groups"], own_flags):
            group.update(flags)
        for index, parameter in enumerate(optimized(optimizer)):
            if id(parameter) in self._relaid and index in saved["state"]:
                saved["state"][index] = {
                    name: value.contiguous() if isinstance(value, torch.Tensor) else value
                    for name, value in saved["state"][index].items()
                }
        return saved
