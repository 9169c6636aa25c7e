"""Switch off the checks that `torch.distributions` makes of each distribution and each sample.

They cost more than sampling from a small distribution does, and on a GPU each waits for the device.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.distributions import Bernoulli, Distribution

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit

#: For each training that was observed, the user's lines that led to a checked distribution.
_callers: WeakKeyDictionary[Training, set[tuple[str, int]]] = WeakKeyDictionary()
_CATCHING = {"ValueError", "Exception", "BaseException"}


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="validate_args_off",
        summary="no checks of the arguments of torch.distributions",
        changes="nothing",
        hurts="A distribution with invalid parameters, such as NaN, no longer raises an error.",
        patch=(Edit("start", "torch.distributions.Distribution.set_default_validate_args(False)"),),
        saves={"forward": 0.05, "other": 0.15},
        order=2,
        default_for=("script",),
    )


def _is_on() -> bool:
    try:
        Bernoulli(logits=torch.tensor(math.nan, device="cpu"))
    except ValueError:
        return True
    return False


def _swallows_the_error(handler: ast.ExceptHandler) -> bool:
    names = {node.id for node in ast.walk(handler.type or handler) if isinstance(node, ast.Name)}
    catches = handler.type is None or bool(names & _CATCHING)
    return catches and not isinstance(handler.body[-1], ast.Raise)


def _is_caught(file: str, line: int) -> bool:
    """Whether the script carries on after a failed check at this line. True if that is unknown."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return True
    return any(
        block.lineno <= line <= (block.body[-1].end_lineno or 0)
        and any(map(_swallows_the_error, block.handlers))
        for block in ast.walk(tree)
        if isinstance(block, ast.Try)
    )


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    original = Distribution.__init__

    def note(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        frames = traceback.walk_stack(sys._getframe(1))
        lines = ((frame.f_code.co_filename, line) for frame, line in frames)
        _callers[training] |= {place for place in lines if toolkit.is_user_file(place[0])}

    _callers[training] = set()
    Distribution.__init__ = note  # type: ignore[method-assign]
    try:
        yield
    finally:
        Distribution.__init__ = original  # type: ignore[method-assign]


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script" or not _callers.get(training, True):
        return "the step uses no torch.distributions"
    for file, line in sorted(_callers.get(training, ())):
        if _is_caught(file, line):
            return f"the script may rely on the checks: it catches their error at {file}:{line}"
    return None


@hookimpl
def perfadvisor_setup() -> None:
    Distribution.set_default_validate_args(False)


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return partial(Distribution.set_default_validate_args, _is_on())


@hookimpl
def perfadvisor_in_effect() -> bool:
    return not _is_on()
