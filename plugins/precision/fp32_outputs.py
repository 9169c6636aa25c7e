"""Converts 16-bit values to fp32 where they reach a script other than as the model's output.

They can reach it through its own forward hooks, or through attributes in which a layer stores a
result. This matters because a running sum in 16 bits soon stops growing.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from perfadvisor import Training, toolkit
from perfadvisor.toolkit import is_user_file

_HALF_TYPES = (torch.bfloat16, torch.float16)
_MAX_ITEMS = 64
_BUILT_IN_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


def _in_fp32(value: Any) -> Any:
    def upcast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype in _HALF_TYPES else tensor

    return toolkit.tree_map_only(torch.Tensor, upcast, value)


def _is_user_code(function: Any) -> bool:
    function = getattr(function, "func", function)
    function = function if hasattr(function, "__code__") else type(function).__call__
    return hasattr(function, "__code__") and is_user_file(function.__code__.co_filename)


def _call_in_fp32(hook: Any, is_pre_hook: bool, module: torch.nn.Module, *values: Any) -> Any:
    """Call a forward hook with fp32 copies of its arguments.

    The model continues with the copies, so the hook may change them or hook their gradients.
    """
    copies = _in_fp32(values)
    if (replaced := hook(module, *copies)) is not None:
        return replaced
    return copies if is_pre_hook and len(copies) == 2 else copies[-1]


class _ModelCache:
    """Caches a model's hooks and attributes.

    Walking every layer in every pass would cost more than autocast gains on a GPU.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        layers = list(model.modules())
        pairs = map(toolkit.forward_hooks, layers)
        #: Each layer's dictionaries of hooks, each with whether it holds pre-hooks.
        self.hooks = [entry for pair in pairs for entry in zip(pair, (True, False))]
        #: Only the user's layers count, since a library's layer stores only what it reads itself.
        self.attributes = [vars(layer) for layer in layers if _is_user_code(type(layer).forward)]
        #: Each hook's wrapper is reused in every pass, or compiled code would recompile.
        self.wrapped: dict[int, Any] = {}


_models: WeakKeyDictionary[torch.nn.Module, _ModelCache] = WeakKeyDictionary()


def _stored_tensors(attributes: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield (container, key) for each stored tensor. Only a long container's end is read."""
    for name in attributes.keys() - _BUILT_IN_ATTRIBUTES:
        value = attributes[name]
        container, keys = attributes, [name]
        if type(value) in (dict, list):
            latest: Any = reversed(value if type(value) is dict else range(len(value)))
            container, keys = value, list(itertools.islice(latest, _MAX_ITEMS))
        yield from ((container, key) for key in keys if type(container[key]) is torch.Tensor)


def _cached(models: list[torch.nn.Module]) -> list[_ModelCache]:
    return [_models.get(model) or _models.setdefault(model, _ModelCache(model)) for model in models]


def exposes_activations(training: Training) -> bool:
    """Whether hooks or attributes expose activations. An edit would leave those in 16 bits."""
    cached = _cached(training.models)
    hooks = (hook for model in cached for table, _ in model.hooks for hook in table.values())
    stored = (
        entry
        for model in cached
        for attributes in model.attributes
        for entry in _stored_tensors(attributes)
    )
    return any(map(_is_user_code, hooks)) or any(
        container[key].grad_fn for container, key in stored
    )


@contextlib.contextmanager
def _upcasting(models: list[torch.nn.Module]) -> Iterator[None]:
    """Give the user's hooks fp32 during a forward pass, and convert stored results after it."""
    cached, swapped = _cached(models), []
    for model in cached:
        for hooks, is_pre_hook in model.hooks:
            for key, hook in hooks.items():
                if _is_user_code(hook):
                    swapped.append((hooks, key, hook))
                    wrapped = functools.partial(_call_in_fp32, hook, is_pre_hook)
                    hooks[key] = model.wrapped.setdefault(key, wrapped)
    all_attributes = [attributes for model in cached for attributes in model.attributes]
    earlier = {
        id(container[key]): container[key]
        for attributes in all_attributes
        for container, key in _stored_tensors(attributes)
    }
    try:
        yield
    finally:
        for hooks, key, hook in swapped:
            if key in hooks:
                hooks[key] = hook
    for container, key in [
        entry for attributes in all_attributes for entry in _stored_tensors(attributes)
    ]:
        value = container[key]
        # A tensor that retains its gradient is left alone, since a copy would get none.
        if value.dtype in _HALF_TYPES and id(value) not in earlier and not value.retains_grad:
            container[key] = value.float()


@contextlib.contextmanager
def autocast(training: Training, dtype: torch.dtype) -> Iterator[None]:
    """Autocast a single forward pass. A longer context would reuse stale casts of the weights."""
    device = training.device.type
    should_upcast = training.host == "script" and not torch.is_autocast_enabled(device)
    with _upcasting(training.models if should_upcast else []), torch.autocast(device, dtype):
        yield
