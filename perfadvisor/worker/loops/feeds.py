"""Finds the source of a training loop's batches when that is not a DataLoader."""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from perfadvisor.worker.loops.iterables import is_progress_bar, passes_through
from perfadvisor.worker.loops.scopes import Scope, Unknown, is_variable
from perfadvisor.worker.loops.source import EnclosingLoop, called_name, calls_in

_MAX_DEPTH = 5


@dataclass
class Feed:
    """A generator or another iterable that supplies the batches."""

    name: str
    #: The code that runs while a batch is produced.
    codes: list[CodeType]


def _feed_of(value: Any) -> Feed | None:
    if is_progress_bar(type(value).__name__):
        return _feed_of(getattr(value, "iterable", None))
    if inspect.isgenerator(value):
        return Feed(f"the generator {value.gi_code.co_name}", [value.gi_code])
    if inspect.isgeneratorfunction(value):
        return Feed(f"the generator {value.__name__}", [value.__code__])
    kind = value if inspect.isclass(value) else type(value)
    for name in ("__next__", "__iter__", "__getitem__"):
        if inspect.isfunction(method := getattr(kind, name, None)):
            return Feed(kind.__name__, [method.__code__])
    return None


def _values(node: ast.expr, scope: Scope, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """Yield the iterables under wrappers such as `enumerate`, or the functions that made them."""
    if isinstance(node, ast.Call) and (
        passes_through(node) or called_name(node) in ("zip", "islice")
    ):
        for argument in node.args if called_name(node) == "zip" else node.args[:1]:
            yield from _values(argument, scope, depth)
        return
    with contextlib.suppress(Unknown):
        yield scope.value(node.func if isinstance(node, ast.Call) else node)
    if depth and is_variable(node) and (assigned := scope.only_value_of(node)) is not None:
        yield from _values(assigned, scope, depth - 1)


def find_feed(frames: Sequence[FrameType], innermost: EnclosingLoop) -> Feed | None:
    scope, loop = Scope.of(frames[innermost.depth]), innermost.node
    calls = (call for statement in loop.body for call in calls_in(statement))
    sources = [call.args[0] for call in calls if called_name(call) == "next" and call.args]
    sources += [loop.iter] if isinstance(loop, ast.For) else []
    feeds = (_feed_of(value) for node in sources for value in _values(node, scope))
    return next(filter(None, feeds), None)
