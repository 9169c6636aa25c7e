"""Apply dropout only to the non-zero values of an input that is mostly zeros.

Such inputs are a graph's bag-of-words or one-hot features. On a CPU, a random number for each of
their zeros can take most of the step.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit

#: An input needs this many values, of which at most this share are not zero.
MIN_VALUES, MAX_DENSITY = 2**16, 0.2
#: For each training that was observed, the files and lines that gave dropout such an input.
_callers: WeakKeyDictionary[Training, set[tuple[str, int]]] = WeakKeyDictionary()
_applied: list[bool] = []
_DEFINITION = '''\
def sparse_dropout(input, p=0.5, training=True, inplace=False):
    """Dropout that draws random numbers only for non-zero values, which is quicker on a CPU."""
    if not training or inplace or input.requires_grad or not input.is_cpu:
        return torch.nn.functional.dropout(input, p, training, inplace)
    places = torch.from_numpy(input.bool().flatten().numpy().nonzero()[0])
    kept = torch.nn.functional.dropout(input.take(places), p)
    return input.new_zeros(input.numel()).index_copy_(0, places, kept).view(input.shape)
'''


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="sparse_dropout",
        summary="dropout on only the non-zero values of an input that is mostly zeros, on a CPU",
        conflicts=("compile", "compile_blocks", "compile_max_autotune", "compile_reduce_overhead"),
        hurts="Dropout uses different random numbers.",
        edit="find the input's non-zero positions, and apply dropout only to those values",
        saves={"forward": 0.7},
        order=23,
        default_for=("script",),
    )


def _is_candidate(values: Any) -> bool:
    is_dense = type(values) is Tensor and values.layout == torch.strided and values.is_contiguous()
    return is_dense and values.is_cpu and values.numel() >= MIN_VALUES and not values.requires_grad


def _non_zero(values: Tensor) -> Tensor | None:
    """Return the positions of the non-zero values, or None if there are too many."""
    mask = values.bool().view(-1).numpy()  # numpy counts and searches twice as fast as torch
    is_sparse = sys.modules["numpy"].count_nonzero(mask) <= MAX_DENSITY * mask.size
    return torch.from_numpy(mask.nonzero()[0]) if is_sparse else None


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
        if _non_zero(values) is not None:
            caller = sys._getframe(2)
            _callers[training].add((caller.f_code.co_filename, caller.f_lineno))
        return original(values, p)

    _callers[training] = set()
    with _replacing_dropout(note):
        yield


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script" or training.device.type != "cpu":
        return "it is for a script's sparse inputs on a CPU"
    if not sys.modules.get("numpy"):
        return "it needs numpy"
    has_input = _applied or training not in _callers or _callers[training]
    return None if has_input else "no dropout's input is mostly zeros"


@hookimpl
def perfadvisor_edits(training: Training) -> list[Edit]:
    callers = sorted(_callers.get(training, ()))
    if not all(toolkit.is_user_file(file) for file, _ in callers):  # as with an `nn.Dropout`
        return []
    return [
        Edit("callee", _DEFINITION, "torch.nn.functional.dropout", f"{file}:{line}")
        for file, line in callers
    ]


@hookimpl
def perfadvisor_phase(name: str) -> contextlib.AbstractContextManager[None] | None:
    return _replacing_dropout(_sparse) if name == "forward" and sys.modules.get("numpy") else None


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return _applied.clear


@hookimpl
def perfadvisor_in_effect() -> bool:
    return bool(_applied)
