"""Finds, in the script's source, a line of its training loops that changes its data set.

A few measured steps cannot show a change that comes in a later epoch, and an edit has no plugin
to notice one. So an optimization that would miss such a change is not offered where there is one.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from ._datasets import holders_of, is_array, is_users_code

_LOOPS = (ast.For, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_IN_PLACE = re.compile(r"[a-z]\w*[a-z]_|append|extend|insert|pop|remove|clear|update|sort|fill|put")
_CHANGES_ITS_ARGUMENT = ("shuffle", "copyto", "put", "putmask")
#: For a variable that is not set yet, its name must do: `weight.data` is no data set's.
_OF_THE_DATA = re.compile(r"(?i)set|loader|data|(^|_|\.)d[sl]$")
#: A trainer calls these by itself, so no loop of the script names them.
_CALLED_IN_A_STEP = re.compile(r"on_\w*(batch|step)\w*|training_step|compute_loss")
_CALLED_IN_AN_EPOCH = re.compile(r"on_\w*(epoch|evaluate|validation)\w*")


@functools.cache
def _tree(file: str) -> ast.AST:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])


def _users_frames() -> list[FrameType]:
    frames, frame = [], sys._getframe()
    while frame.f_back:
        frames += [frame] if is_users_code(frame.f_code.co_filename) else []
        frame = frame.f_back
    return [*frames, *([frame] if is_users_code(frame.f_code.co_filename) else [])]


def _running_loops(frames: list[FrameType]) -> Iterator[tuple[str, ast.AST]]:
    """The innermost first."""
    for frame in frames:
        file, line = frame.f_code.co_filename, frame.f_lineno
        loops = (node for node in ast.walk(_tree(file)) if isinstance(node, _LOOPS))
        around = [loop for loop in loops if loop.lineno <= line <= (loop.end_lineno or 0)]
        yield from ((file, loop) for loop in sorted(around, key=lambda loop: -loop.lineno))


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _written(node: ast.AST) -> Iterator[ast.expr]:
    """What this statement or call changes, without its subscripts."""
    targets: list[Any] = []
    if isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
        targets = [node]
    elif isinstance(node, ast.AugAssign):
        targets = [node.target]
    elif isinstance(node, ast.Call) and _name(node.func) in _CHANGES_ITS_ARGUMENT and node.args:
        targets = [node.args[0]]
    elif isinstance(node, ast.Call) and _IN_PLACE.fullmatch(_name(node.func)):
        targets = [node.func.value] if isinstance(node.func, ast.Attribute) else []
    for target in targets:
        while isinstance(target, ast.Subscript):
            target = target.value
        yield target


def _functions(files: Collection[str]) -> Iterator[tuple[str, str, Any]]:
    """Each with its file, and its class if it has one."""
    for file in files:
        for owner in ast.walk(_tree(file)):
            kind = owner.name if isinstance(owner, ast.ClassDef) else ""
            own = (node for node in ast.iter_child_nodes(owner) if isinstance(node, _FUNCTIONS))
            yield from ((file, kind, function) for function in own)


def _is_a_part(target: ast.expr, frames: list[FrameType], parts: Collection[int]) -> bool | None:
    """Whether the running script's `a.b.c` is, or is set on, one of `parts`. None if unknown."""
    first, *attributes = ast.unparse(target).split(".")
    scopes = (scope for frame in frames for scope in (frame.f_locals, frame.f_globals))
    if (thing := next((scope[first] for scope in scopes if first in scope), None)) is None:
        return None
    for name in attributes[:-1]:
        if (thing := getattr(thing, "__dict__", {}).get(name)) is None:
            return None
    last = getattr(thing, "__dict__", {}).get(attributes[-1]) if attributes else thing
    return id(last) in parts or (bool(attributes) and id(thing) in parts)


def line_that_changes(
    loader: DataLoader[Any], within_an_epoch: bool, only_arrays: bool = False
) -> str | None:
    """As `train.py:12`. Call it from inside the training loop."""
    frames = _users_frames()
    holders = [(name, thing) for name, thing in holders_of(loader) if not inspect.isroutine(thing)]
    classes = {kind.__name__ for _, thing in holders for kind in type(thing).__mro__}
    if only_arrays:
        holders = [(name, thing) for name, thing in holders if is_array(thing)]
    parts = {id(thing) for _, thing in holders}
    attributes = {name.rpartition(".")[2] for name, _ in holders}
    if not only_arrays:
        attributes |= set(getattr(loader.dataset, "__dict__", ()))

    def changes_a_part(target: ast.expr, kind: str) -> bool:
        if not isinstance(target, (ast.Name, ast.Attribute)):
            return False
        if isinstance(target, ast.Attribute) and _name(target.value) == "self":
            return kind in classes and target.attr in attributes
        is_method = ast.unparse(target).startswith("self.")
        known = None if is_method else _is_a_part(target, frames, parts)
        if known is not None or not isinstance(target, ast.Attribute):
            return bool(known)
        return target.attr in attributes and bool(_OF_THE_DATA.search(ast.unparse(target.value)))

    files = {frame.f_code.co_filename for frame in frames}
    modules = map(sys.modules.get, {type(thing).__module__ for _, thing in holders})
    files |= set(filter(is_users_code, (getattr(each, "__file__", "") or "" for each in modules)))
    functions, loops = list(_functions(files)), list(_running_loops(frames))
    called = [_CALLED_IN_A_STEP, *([] if within_an_epoch else [_CALLED_IN_AN_EPOCH])]
    waiting = [(file, "", loop) for file, loop in loops[: 1 if within_an_epoch else None]]
    waiting += [each for each in functions if any(p.fullmatch(each[2].name) for p in called)]
    for file, kind, code in waiting:  # grows as it goes
        for node in ast.walk(code):
            if any(changes_a_part(target, kind) for target in _written(node)):
                return f"{Path(file).name}:{getattr(node, 'lineno', 0)}"
            if isinstance(node, ast.Call) and _name(node.func) != "__init__":
                named = (each for each in functions if each[2].name == _name(node.func))
                waiting += [each for each in named if each not in waiting]
    return None
