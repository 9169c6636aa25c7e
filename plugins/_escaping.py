"""Gives a script fp32 where 16-bit values would reach it by another way than the model's output.

Those are its own forward hooks, and the attributes in which a layer keeps a result. A sum of such
values in 16 bits soon stops growing.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from perfadvisor import Training
from perfadvisor.worker import torch_compat

from ._datasets import is_users_code

_HALVES = (torch.bfloat16, torch.float16)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def _in_fp32(value: Any) -> Any:
    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype in _HALVES else tensor

    return torch_compat.tree_map_only(torch.Tensor, widened, value)


def _is_the_users(function: Any) -> bool:
    function = getattr(function, "func", function)
    function = function if hasattr(function, "__code__") else type(function).__call__
    return hasattr(function, "__code__") and is_users_code(function.__code__.co_filename)


def _call_in_fp32(hook: Any, module: torch.nn.Module, *values: Any) -> Any:
    return hook(module, *_in_fp32(values))


class _Model:
    """Looking at every layer in every pass would cost more than autocast gains on a GPU."""

    def __init__(self, model: torch.nn.Module) -> None:
        layers = list(model.modules())
        self.hooks = [hooks for layer in layers for hooks in torch_compat.forward_hooks(layer)]
        #: A library's layer keeps only what it reads itself.
        self.attributes = [vars(layer) for layer in layers if _is_the_users(type(layer).forward)]
        #: The same for each pass, or compiled code would be compiled again.
        self.wrapped: dict[int, Any] = {}


_models: WeakKeyDictionary[torch.nn.Module, _Model] = WeakKeyDictionary()


def _widen(holder: Any, keys: Any) -> None:
    for key in keys:
        if type(value := holder[key]) is torch.Tensor and value.dtype in _HALVES:
            holder[key] = value.float()


def _widen_attributes(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    own = attributes.keys() - _OF_EVERY_MODULE
    _widen(attributes, [name for name in own if attributes[name] is not before.get(name)])
    for value in map(attributes.__getitem__, own):
        if type(value) is dict:
            _widen(value, list(value))
        elif type(value) is list:  # which may grow in every step, so only its end is looked at
            _widen(value, range(max(0, len(value) - 64), len(value)))


@contextlib.contextmanager
def _widening(models: list[torch.nn.Module]) -> Iterator[None]:
    known = [_models.get(model) or _models.setdefault(model, _Model(model)) for model in models]
    swapped = []
    for model in known:
        for hooks in filter(None, model.hooks):
            for key, hook in hooks.items():
                if _is_the_users(hook):
                    swapped.append((hooks, key, hook))
                    model.wrapped.setdefault(key, functools.partial(_call_in_fp32, hook))
                    hooks[key] = model.wrapped[key]
    before = [(each, dict(each)) for model in known for each in model.attributes]
    try:
        yield
    finally:
        for hooks, key, hook in swapped:
            if key in hooks:
                hooks[key] = hook
    for attributes, earlier in before:
        _widen_attributes(attributes, earlier)


@contextlib.contextmanager
def autocast(training: Training, dtype: torch.dtype) -> Iterator[None]:
    """One for each forward pass: a longer one would reuse stale casts of the weights."""
    device = training.device.type
    is_ours = training.host == "script" and not torch.is_autocast_enabled(device)
    with _widening(training.models if is_ours else []), torch.autocast(device, dtype):
        yield
