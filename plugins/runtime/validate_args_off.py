"""Switch off the checks that `torch.distributions` makes of each distribution and each sample.

They cost more than sampling from a small distribution does, and on a GPU each waits for the device.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import math
import re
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
_USE = re.compile(r"sample\(|log_prob\(|distributions\.")
_ENDING = re.compile(r"raise\b|[\w.]*exit\(")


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


def _swallowed_errors(block: ast.Try | ast.With) -> str:
    """Return the code that names the errors after which the script carries on."""
    if isinstance(block, ast.With):
        return " ".join(code for code in map(ast.unparse, block.items) if "suppress(" in code)
    handlers = (each for each in block.handlers if not _ENDING.match(ast.unparse(each.body[-1])))
    return " ".join(ast.unparse(each.type) if each.type else "Exception" for each in handlers)


def _line_that_catches(file: str, callers: set[tuple[str, int]]) -> int | None:
    """Return a line of the file at which the script may carry on after a failed check."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # what it catches is unknown
        return 1
    for block in (node for node in ast.walk(tree) if isinstance(node, (ast.Try, ast.With))):
        errors, lines = _swallowed_errors(block), range(block.lineno, block.body[-1].end_lineno + 1)  # type: ignore[operator]
        # One step does not show every use, such as that in a rollout.
        if "ValueError" in errors or (
            "Exception" in errors
            and (_USE.search(ast.unparse(block)) or any((file, n) in callers for n in lines))
        ):
            return block.lineno
    return None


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
    callers = _callers.get(training, set())
    for file in sorted({file for file, _ in callers}):
        if line := _line_that_catches(file, callers):
            return f"the script may rely on the checks: it catches errors at {file}:{line}"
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
