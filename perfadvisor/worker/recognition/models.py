"""Tells the models that the steps depend on from those that were only tried, or thrown away."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, MutableMapping, Sequence

from torch.nn import Module
from torch.optim import Optimizer

from perfadvisor.worker.tensors import optimized

_ById = MutableMapping[int, Module]


def has_gradients(module: Module) -> bool:
    return any(weight.grad is not None for weight in module.parameters())


def is_updated_by(module: Module, optimizers: Iterable[Optimizer]) -> bool:
    updated = {id(weight) for optimizer in optimizers for weight in optimized(optimizer)}
    return any(id(weight) in updated and weight.requires_grad for weight in module.parameters())


class Models:
    """A module joins the training when an optimizer holds its weights, when a backward pass reaches
    them, or, if it is frozen, when it is called in a second step.
    """

    def __init__(self, training_models: list[Module]) -> None:
        self._models = training_models
        #: Those models, their parts and their wrappers.
        self.known: _ById = weakref.WeakValueDictionary()
        #: Those that the plugins have had.
        self._prepared: _ById = weakref.WeakValueDictionary()
        #: Other modules with weights that were called with gradients on: in this step, and before.
        self._candidates: _ById = weakref.WeakValueDictionary()
        self._earlier: _ById = weakref.WeakValueDictionary()
        #: The models that were in train mode at the latest backward pass.
        self._in_train_mode: list[weakref.ref[Module]] = []

    def is_in_use(self, module: Module, optimizers: Iterable[Optimizer]) -> bool:
        """For one that is not known, and is being called."""
        if id(module) in self._earlier or is_updated_by(module, optimizers):
            return True
        self._candidates[id(module)] = module
        return False

    def add(self, model: Module) -> bool:
        """Returns whether it is new to the plugins."""
        parts = {id(part): part for part in model.modules()}
        self._models[:] = [*(each for each in self._models if id(each) not in parts), model]
        self.known.update(parts)
        is_new = id(model) not in self._prepared
        self._prepared[id(model)] = model
        return is_new

    def after_backward(self) -> list[Module]:
        """Returns the candidates that it has reached."""
        self._in_train_mode = [weakref.ref(model) for model in self._models if model.training]
        if not self._candidates:
            return []
        reached = list(filter(has_gradients, self._candidates.values()))
        for module in reached:
            del self._candidates[id(module)]
        inner = {id(part) for each in reached for part in each.modules() if part is not each}
        return [each for each in reached if id(each) not in inner]

    def has_switched_to_eval(self) -> bool:
        return any(
            (model := each()) is not None and not model.training for each in self._in_train_mode
        )

    def step_ended(self, steps: int, stepped: Sequence[Optimizer]) -> None:
        """`steps` are those of this training. What ran before its first may have no part in it."""
        if self._candidates:
            self._earlier.update(self._candidates)
            self._candidates.clear()
        if steps != 1 or not stepped:
            return
        kept = [m for m in self._models if is_updated_by(m, stepped)] or list(
            filter(has_gradients, self._models)
        )
        # If one of these is called again, it comes back.
        self._earlier.update((key, each) for key, each in self.known.items())
        self._models[:] = kept
        self.known.clear()
        self.known.update({id(part): part for model in kept for part in model.modules()})
        self._in_train_mode = [weakref.ref(model) for model in kept if model.training]
