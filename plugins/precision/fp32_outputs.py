"""Gives a script fp32 where 16-bit values would reach it by another way than the model's output.

Those are its own forward hooks, and the attributes in which a layer keeps a result. A sum of such
values in 16 bits soon stops growing.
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

_HALVES = (torch.bfloat16, torch.float16)
_MOST_ITEMS = 64
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def _in_fp32(value: Any) -> Any:
    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype in _HALVES else tensor

    return toolkit.tree_map_only(torch.Tensor, widened, value)


def _is_the_users(function: Any) -> bool:
    function = getattr(function, "func", function)
    function = function if hasattr(function, "__code__") else type(function).__call__
    return hasattr(function, "__code__") and is_user_file(function.__code__.co_filename)


def _call_in_fp32(hook: Any, comes_first: bool, module: torch.nn.Module, *values: Any) -> Any:
    """The model goes on with the copies, so the hook may change them or hook their gradients."""
    copies = _in_fp32(values)
    if (replaced := hook(module, *copies)) is not None:
        return replaced
    return copies if comes_first and len(copies) == 2 else copies[-1]


class _Model:
    """Looking at every layer in every pass would cost more than autocast gains on a GPU."""

    def __init__(self, model: torch.nn.Module) -> None:
        layers = list(model.modules())
        pairs = map(toolkit.forward_hooks, layers)
        #: Each layer's own dictionaries, and whether those hooks come before its pass.
        self.hooks = [each for pair in pairs for each in zip(pair, (True, False))]
        #: A library's layer keeps only what it reads itself.
        self.attributes = [vars(layer) for layer in layers if _is_the_users(type(layer).forward)]
        #: The same for each pass, or compiled code would be compiled again.
        self.wrapped: dict[int, Any] = {}


_models: WeakKeyDictionary[torch.nn.Module, _Model] = WeakKeyDictionary()


def _kept_results(attributes: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Each with its holder and its key there. Of a long list or dict, only the end is looked at."""
    for name in attributes.keys() - _OF_EVERY_MODULE:
        value = attributes[name]
        holder, keys = attributes, [name]
        if type(value) in (dict, list):
            latest: Any = reversed(value if type(value) is dict else range(len(value)))
            holder, keys = value, list(itertools.islice(latest, _MOST_ITEMS))
        yield from ((holder, key) for key in keys if type(holder[key]) is torch.Tensor)


def _known(models: list[torch.nn.Module]) -> list[_Model]:
    return [_models.get(model) or _models.setdefault(model, _Model(model)) for model in models]


def has_other_exits(training: Training) -> bool:
    """Then an edit, which is autocast alone, would give the script 16-bit values."""
    known = _known(training.models)
    hooks = (hook for model in known for each, _ in model.hooks for hook in each.values())
    kept = (each for model in known for own in model.attributes for each in _kept_results(own))
    return any(map(_is_the_users, hooks)) or any(holder[key].grad_fn for holder, key in kept)


@contextlib.contextmanager
def _widening(models: list[torch.nn.Module]) -> Iterator[None]:
    known, swapped = _known(models), []
    for model in known:
        for hooks, comes_first in model.hooks:
            for key, hook in hooks.items():
                if _is_the_users(hook):
                    swapped.append((hooks, key, hook))
                    wrapped = functools.partial(_call_in_fp32, hook, comes_first)
                    hooks[key] = model.wrapped.setdefault(key, wrapped)
    every = [attributes for model in known for attributes in model.attributes]
    earlier = {id(h[key]): h[key] for each in every for h, key in _kept_results(each)}
    try:
        yield
    finally:
        for hooks, key, hook in swapped:
            if key in hooks:
                hooks[key] = hook
    for holder, key in [kept for each in every for kept in _kept_results(each)]:
        value = holder[key]
        # A copy would get no gradient.
        if value.dtype in _HALVES and id(value) not in earlier and not value.retains_grad:
            holder[key] = value.float()


@contextlib.contextmanager
def autocast(training: Training, dtype: torch.dtype) -> Iterator[None]:
    """One for each forward pass: a longer one would reuse stale casts of the weights."""
    device = training.device.type
    is_ours = training.host == "script" and not torch.is_autocast_enabled(device)
    with _widening(training.models if is_ours else []), torch.autocast(device, dtype):
        yield
