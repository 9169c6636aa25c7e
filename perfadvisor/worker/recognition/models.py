"""Tells the models that take part in training from those that were only tried or discarded."""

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
    """Maintains the list of models that take part in the training.

    A module joins when an optimizer holds its weights, or when a backward pass reaches them. A
    frozen module joins when it is called in a second step.
    """

    def __init__(self, training_models: list[Module]) -> None:
        self._models = training_models
        #: The training's models, their submodules and their wrappers.
        self.known: _ById = weakref.WeakValueDictionary()
        #: The models that have been passed to the plugins.
        self._prepared: _ById = weakref.WeakValueDictionary()
        #: Other modules with weights that were called with gradients enabled in this step.
        self._candidates: _ById = weakref.WeakValueDictionary()
        #: Modules that were called in an earlier step. One that is called again joins.
        self._earlier: _ById = weakref.WeakValueDictionary()
        #: The models that were in train mode at the latest backward pass.
        self._in_train_mode: list[weakref.ref[Module]] = []

    def is_in_use(self, module: Module, optimizers: Iterable[Optimizer]) -> bool:
        """Return whether an unknown module that is being called belongs to the training.

        If it does not yet, it becomes a candidate for `after_backward`.
        """
        if id(module) in self._earlier or is_updated_by(module, optimizers):
            return True
        self._candidates[id(module)] = module
        return False

    def add(self, model: Module) -> bool:
        """Add a model in place of its submodules. Return whether it is new to the plugins."""
        parts = {id(part): part for part in model.modules()}
        self._models[:] = [*(other for other in self._models if id(other) not in parts), model]
        self.known.update(parts)
        is_new = id(model) not in self._prepared
        self._prepared[id(model)] = model
        return is_new

    def after_backward(self) -> list[Module]:
        """Return the outermost candidates that the backward pass has reached."""
        self._in_train_mode = [weakref.ref(model) for model in self._models if model.training]
        if not self._candidates:
            return []
        reached = list(filter(has_gradients, self._candidates.values()))
        for module in reached:
            del self._candidates[id(module)]
        inner = {
            id(part)
            for candidate in reached
            for part in candidate.modules()
            if part is not candidate
        }
        return [candidate for candidate in reached if id(candidate) not in inner]

    def has_switched_to_eval(self) -> bool:
        return any(
            (model := reference()) is not None and not model.training
            for reference in self._in_train_mode
        )

    def step_ended(self, steps: int, stepped: Sequence[Optimizer]) -> None:
        """Update the list of models. `steps` is the number of steps in this training so far.

        The first step drops the models that it did not train, since they may only have been tried.
        """
        if self._candidates:
            self._earlier.update(self._candidates)
            self._candidates.clear()
        if steps != 1 or not stepped:
            return
        kept = [m for m in self._models if is_updated_by(m, stepped)] or list(
            filter(has_gradients, self._models)
        )
        # A dropped model joins again if it is called in a later step.
        self._earlier.update((key, module) for key, module in self.known.items())
        self._models[:] = kept
        self.known.clear()
        self.known.update({id(part): part for model in kept for part in model.modules()})
        self._in_train_mode = [weakref.ref(model) for model in kept if model.training]
