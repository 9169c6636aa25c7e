"""Intercepts the copies of a batch's tensors to the device.

The methods are replaced on the class. A method on the tensor itself would go along into its pickles
and deep copies, and could not refer to the tensor without a reference cycle.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils.weak import WeakIdKeyDictionary

#: For each tensor, its handlers in the order in which they were added.
_handlers = WeakIdKeyDictionary()


def _through(handler: Callable[..., Any], copy: Any) -> Callable[..., Any]:
    return functools.wraps(copy)(lambda tensor, *a, **k: handler(tensor, copy, *a, **k))


@functools.cache
def _intercept(method: str) -> None:
    original = getattr(torch.Tensor, method)

    @functools.wraps(original)
    def as_torch_would(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        # A tensor subclass compares the method that it is given with the one that it imported.
        if has_torch_function_unary(tensor):
            return handle_torch_function(original, (tensor,), tensor, *args, **kwargs)
        return original(tensor, *args, **kwargs)

    @functools.wraps(original)
    def copy(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(tensor, *args, **kwargs)
        call: Callable[..., Any] = as_torch_would
        for handler in _handlers.get(tensor, ()):
            call = _through(handler, call)
        return call(tensor, *args, **kwargs)

    setattr(torch.Tensor, method, copy)


def on_copy(tensor: torch.Tensor, handler: Callable[..., Any]) -> None:
    """Make `tensor.to(...)` and `tensor.cuda(...)` call `handler(tensor, copy, ...)` instead.

    `copy(tensor, ...)` does the work. The handler must not itself hold on to the tensor.
    """
    for method in ("to", "cuda"):
        _intercept(method)
    _handlers.setdefault(tensor, []).append(handler)
