"""Tracks which optimizer ends a step, and keeps the optimizers' state valid under plugins."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from perfadvisor.worker.plugin import Stack
from perfadvisor.worker.tensors import align_state, optimized

#: Wait this many optimizer steps for all optimizers to have stepped. A GAN's generator may step
#: rarely.
_MAX_WAITING_STEPS = 12
_IMPLEMENTATION_FLAGS = ("fused", "foreach")


class Optimizers:
    def __init__(self) -> None:
        #: The optimizers that have stepped, in the order of their first steps.
        self.stepped: list[Optimizer] = []
        self._anchor: Callable[[], Optimizer | None] = lambda: None
        self._constructed: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        #: Optimizers created before the probe. They may be left over from another training.
        self.earlier: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._steps_without_anchor = 0
        self._updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._prepared: weakref.WeakKeyDictionary[Optimizer, Optimizer | None]
        self._prepared = weakref.WeakKeyDictionary()
        self._script_flags: weakref.WeakKeyDictionary[Optimizer, list[dict[str, Any]]]
        self._script_flags = weakref.WeakKeyDictionary()
        #: Ids of the weights whose layout a plugin changed.
        self._changed_layout: set[int] = set()

    @property
    def anchor(self) -> Optimizer | None:
        """The optimizer whose step ends a training step, or None until one is chosen."""
        return self._anchor()

    @property
    def updates(self) -> int:
        """The number of steps that the anchor has taken, including those before it was chosen."""
        return self._updates.get(anchor, 0) if (anchor := self.anchor) else 0

    @contextlib.contextmanager
    def counting_a_skipped_step(self, optimizer: Optimizer) -> Iterator[None]:
        """Count a loss scaler's step even if it skips the update, as the script's loop does."""
        before = self._updates.get(optimizer, 0)
        yield
        self._updates[optimizer] = max(before + 1, self._updates.get(optimizer, 0))

    def all(self) -> list[Optimizer]:
        return [*self._constructed, *self.earlier]

    def forget_stepped(self) -> None:
        """Forget the optimizers of the previous training, when another begins."""
        self._constructed -= set(self.stepped)
        self.stepped.clear()
        self._anchor, self._steps_without_anchor = lambda: None, 0

    def constructed(self, optimizer: Optimizer) -> None:
        self._constructed.add(optimizer)

    def adopt_those_of(self, model: torch.nn.Module) -> None:
        """Start tracking the optimizers that predate the probe and hold this model's weights."""
        weights = set(map(id, model.parameters())) if self.earlier else set()
        self._constructed.update(o for o in self.earlier if weights & set(map(id, optimized(o))))

    def any_parameter(self) -> torch.Tensor | None:
        return next((p for optimizer in self._constructed for p in optimized(optimizer)), None)

    def exist(self) -> bool:
        return bool(self._constructed)

    def is_one(self) -> bool:
        return len(self._constructed) == 1

    def layouts_changed(self, parameters: list[torch.Tensor]) -> None:
        self._changed_layout.update(map(id, parameters))
        for optimizer in self._constructed:
            align_state(optimizer)

    def prepare(self, optimizer: Optimizer, stack: Stack) -> Optimizer:
        """Run the plugins' `optimizer` hooks if needed, and return the optimizer to step.

        The hooks run just before the first step, so that any checkpoint has been loaded by then.
        """
        if is_new := optimizer not in self.stepped:
            self.stepped.append(optimizer)
            self._constructed.add(optimizer)
        if optimizer not in self._prepared:
            is_new = True
            flags = [
                {name: group[name] for name in _IMPLEMENTATION_FLAGS if name in group}
                for group in optimizer.param_groups
            ]
            self._script_flags[optimizer] = flags
            chosen = stack.chain("optimizer", "optimizer", optimizer)
            if chosen is not optimizer:
                # The script's scheduler and checkpoints keep using the original optimizer.
                optimizer.param_groups, optimizer.state = chosen.param_groups, chosen.state
            if stack.plugins:
                align_state(chosen)
            self._prepared[optimizer] = None if chosen is optimizer else chosen
        if is_new:
            stack.training.optimizers[:] = [self._prepared.get(o) or o for o in self.stepped]
        return self._prepared[optimizer] or optimizer

    def ends_step(self, optimizer: Optimizer) -> bool:
        """Count an optimizer step, and return whether it ends the training step.

        The last optimizer of an iteration ends the step, since no graph is alive at that point.
        """
        self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
        if optimizer is not self.anchor:
            self._steps_without_anchor += 1
            all_seen = self.anchor is None and len(self.stepped) >= len(self._constructed)
            max_steps = _MAX_WAITING_STEPS * (1 if self.anchor is None else 10)
            if not all_seen and self._steps_without_anchor < max_steps:
                return False
            self._anchor = weakref.ref(optimizer)
        self._steps_without_anchor = 0
        return True

    def load(self, original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        # Loading overwrote `fused` and the layouts, so the hooks run again before the next step.
        self._prepared.pop(optimizer, None)
        return result

    def save(self, original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        """Return the state without plugins' layouts and flags, so it loads without perfadvisor."""
        saved = original(optimizer, *args, **kwargs)
        script_flags = self._script_flags.get(optimizer, [])
        for group, flags in zip(saved["param_groups"], script_flags):
            group.update(flags)
        for index, parameter in enumerate(optimized(optimizer)):
            if id(parameter) in self._changed_layout and index in saved["state"]:
                saved["state"][index] = {
                    name: value.contiguous() if isinstance(value, torch.Tensor) else value
                    for name, value in saved["state"][index].items()
                }
        return saved
