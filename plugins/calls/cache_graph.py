"""Normalise a graph once in PyTorch Geometric, and not in every call of every GCN layer.

The layers' own `cached=True` keeps the first graph for ever, which is wrong if validation has
another. This compares each graph with the last one.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from perfadvisor import Optimization, Training, hookimpl, toolkit

Normalise = Callable[..., Any]
#: For each training that was observed, the seconds of each call that could be cached.
_seconds: WeakKeyDictionary[Training, list[float]] = WeakKeyDictionary()
_replaced = contextlib.ExitStack()
_has_hit: list[bool] = []


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="cache_graph",
        summary="normalise a graph once for PyTorch Geometric's GCN layers",
        changes="nothing",
        conflicts=(
            *("compile", "compile_blocks", "compile_max_autotune", "compile_reduce_overhead"),
            "cuda_graphs",
        ),
        hurts="It holds a copy of the latest graph, before and after normalising.",
        edit="GCNConv(..., cached=True), if training and validation use the same, unchanging graph",
        saves={"forward": 0.1},
        order=24,
        default_for=("script",),
    )


@contextlib.contextmanager
def _replacing(wrap: Callable[[Normalise], Normalise]) -> Iterator[None]:
    """Wrap `gcn_norm` in each of the library's modules that has imported it."""
    names = [name for name in sys.modules if name.startswith("torch_geometric.nn.")]
    holders = [sys.modules[name] for name in names if "gcn_norm" in vars(sys.modules[name])]
    with contextlib.ExitStack() as restore:
        for module in holders:
            original = module.gcn_norm
            wrapper = functools.wraps(original)(wrap(original))
            vars(wrapper)["__prepare_scriptable__"] = lambda original=original: original
            restore.callback(setattr, module, "gcn_norm", original)
            vars(module)["gcn_norm"] = wrapper
        yield


def _is_plain(value: Any) -> bool:
    if type(value) is Tensor:
        return value.layout == torch.strided and not value.requires_grad
    return value is None or isinstance(value, (int, str, torch.dtype))


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return (one.device, one.dtype) == (other.device, other.dtype) and one.equal(other)
    return type(one) is type(other) and one == other


def _copies(values: Any) -> Any:
    """Copy the tensors, since the script may change a graph or a result in place."""
    return toolkit.tree_map_only(Tensor, Tensor.clone, values)


def _with_a_cache(original: Normalise) -> Normalise:
    latest: tuple[list[Any], Any] = [], None

    def normalise(*args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        inputs = [len(args), *args, *kwargs, *kwargs.values()]
        if not all(map(_is_plain, inputs)):
            return original(*args, **kwargs)
        if len(inputs) == len(latest[0]) and all(map(_is_same, inputs, latest[0])):
            _has_hit[:] = [True]
        else:
            latest = _copies((inputs, original(*args, **kwargs)))
        return _copies(latest[1])

    return normalise


@hookimpl
def perfadvisor_watch(training: Training) -> contextlib.AbstractContextManager[None]:
    seconds = _seconds[training] = []

    def timed(original: Normalise, *args: Any, **kwargs: Any) -> Any:
        began, result = time.perf_counter(), original(*args, **kwargs)
        if all(map(_is_plain, (*args, *kwargs.values()))):
            seconds.append(time.perf_counter() - began)
        return result

    return _replacing(lambda original: functools.partial(timed, original))


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script" or not _seconds.get(training, True):
        return "no PyTorch Geometric layer normalises a fixed graph in each step"
    return "the model is compiled" if toolkit.is_compiled(training) else None


@hookimpl
def perfadvisor_saving(training: Training) -> float:
    return sum(_seconds.get(training, ()))


@hookimpl
def perfadvisor_setup() -> None:
    _replaced.callback(_has_hit.clear)
    _replaced.enter_context(_replacing(_with_a_cache))


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return _replaced.close


@hookimpl
def perfadvisor_in_effect() -> bool:
    return bool(_has_hit)
