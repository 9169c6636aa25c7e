"""Apply dropout only to the non-zero values of a constant input that is mostly zeros.

Such inputs are a graph's bag-of-words or one-hot features, which are the same in every step. On a
CPU, a random number for each of their zeros can take most of the step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from perfadvisor import Optimization, Training, hookimpl

#: An input needs this many values, of which at most this share are not zero.
MIN_VALUES, MAX_DENSITY = 2**16, 0.2
#: For each input that was seen: the positions of its non-zero values, or None if it is dense.
_positions = WeakIdKeyDictionary()
#: Whether a suitable input was seen, for each training that was observed.
_has_input: WeakKeyDictionary[Training, bool] = WeakKeyDictionary()
_applied: list[bool] = []


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="sparse_dropout",
        summary="dropout on only the non-zero values of an input that is mostly zeros, on a CPU",
        conflicts=("compile", "compile_blocks", "compile_max_autotune", "compile_reduce_overhead"),
        hurts="Dropout uses different random numbers.",
        edit="find the input's non-zero positions once, and apply dropout only to those values",
        saves={"forward": 0.7},
        order=23,
        default_for=("script",),
    )


def _is_candidate(values: Any) -> bool:
    is_dense = type(values) is Tensor and values.layout == torch.strided and values.is_contiguous()
    return is_dense and values.is_cpu and values.numel() >= MIN_VALUES and not values.requires_grad


def _is_sparse(values: Tensor) -> bool:
    return bool(values.count_nonzero() <= MAX_DENSITY * values.numel())


def _non_zero(values: Tensor) -> Tensor | None:
    """Return the positions of the non-zero values, if the input is sparse and has come before."""
    if values not in _positions:
        _positions[values] = torch.empty(0, dtype=torch.int64) if _is_sparse(values) else None
        return None
    known: Tensor | None = _positions[values]
    # Counting is far cheaper than searching, and shows whether a zero has been overwritten.
    if known is not None and values.take(known).count_nonzero() != values.count_nonzero():
        known = values.view(-1).nonzero().flatten() if _is_sparse(values) else None
        _positions[values] = known
    return known


@contextlib.contextmanager
def _replacing_dropout(replacement: Callable[..., Tensor]) -> Iterator[None]:
    original = nn.functional.dropout

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        if training and p and not inplace and _is_candidate(input):
            return replacement(original, input, p)
        return original(input, p, training, inplace)

    nn.functional.dropout = dropout
    try:
        yield
    finally:
        nn.functional.dropout = original


def _sparse(original: Any, values: Tensor, p: float) -> Any:
    if (positions := _non_zero(values)) is None:
        return original(values, p)
    _applied[:] = [True]
    dropped = original(values.take(positions), p)
    return torch.zeros_like(values).view(-1).index_copy_(0, positions, dropped).view(values.shape)


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    def note(original: Any, values: Tensor, p: float) -> Any:
        _has_input[training] |= _is_sparse(values)
        return original(values, p)

    _has_input[training] = False
    with _replacing_dropout(note):
        yield


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script" or training.device.type != "cpu":
        return "it is for a script's sparse inputs on a CPU"
    return None if _has_input.get(training, True) else "no dropout's input is mostly zeros"


@hookimpl
def perfadvisor_phase(name: str) -> contextlib.AbstractContextManager[None] | None:
    return _replacing_dropout(_sparse) if name == "forward" else None


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return _applied.clear


@hookimpl
def perfadvisor_in_effect() -> bool:
    return bool(_applied)
