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
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import DataLoader

from perfadvisor.toolkit import is_user_file
from perfadvisor.toolkit.datasets import global_names, holders_of, is_array

_LOOPS = (ast.For, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_IN_PLACE = re.compile(r"[a-z]\w*[a-z]_|append|extend|insert|pop|remove|clear|update|sort|fill|put")
_CHANGES_ITS_ARGUMENT = ("shuffle", "copyto", "put", "putmask")
#: For a variable that is not set yet, its name must do: `weight.data` is no data set's.
_OF_THE_DATA = re.compile(r"(?i)set|loader|\w_data|(^|_|\.)d[sl]$")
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
        frames += [frame] if is_user_file(frame.f_code.co_filename) else []
        frame = frame.f_back
    return [*frames, *([frame] if is_user_file(frame.f_code.co_filename) else [])]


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
    elif isinstance(node, ast.Call) and _name(node.func) == "setattr" and len(node.args) == 3:
        targets = [ast.Attribute(node.args[0], str(getattr(node.args[1], "value", "any")))]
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


def _lines_to_come(frames: list[FrameType]) -> Iterator[tuple[str, ast.AST]]:
    """In each running function, those after the running line, which may train again."""
    for frame in frames:
        file, line = frame.f_code.co_filename, frame.f_lineno
        functions = (node for node in ast.walk(_tree(file)) if isinstance(node, _FUNCTIONS))
        around = [each for each in functions if each.lineno <= line <= (each.end_lineno or 0)]
        scope: Any = max(around, key=lambda each: each.lineno, default=_tree(file))
        later = (each for each in scope.body if each.lineno > line)
        yield from ((file, e) for e in later if not isinstance(e, (*_FUNCTIONS, ast.ClassDef)))


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


class _DataSet:
    """The objects that a loader's samples are made from, and the names that lead to them."""

    def __init__(self, loader: DataLoader[Any], frames: list[FrameType], only_arrays: bool) -> None:
        every = list(holders_of(loader))
        holders = [(name, thing) for name, thing in every if not inspect.isroutine(thing)]
        self._scopes = [scope for frame in frames for scope in (frame.f_locals, frame.f_globals)]
        self._classes = {kind.__name__ for _, thing in holders for kind in type(thing).__mro__}
        self.modules = {type(thing).__module__ for _, thing in holders}
        functions = [thing for _, thing in every if inspect.isfunction(thing)]
        reading = (each for each in functions if each.__name__ != "__init__")
        #: What its code reads.
        self._read = set().union(*(_names_in(each.__code__) for each in reading))
        own = (each for each in functions if is_user_file(each.__code__.co_filename))
        self._globals = {
            name
            for each in own
            if each.__name__ != "__init__" and not only_arrays
            for name in global_names(each.__code__)
        }
        holders = [(name, thing) for name, thing in holders if is_array(thing) or not only_arrays]
        self._parts = {id(thing) for _, thing in holders}
        self._attributes = {name.rpartition(".")[2] for name, _ in holders}
        if not only_arrays:
            self._attributes |= set(getattr(loader.dataset, "__dict__", ()))

    def value(self, node: ast.AST, arguments: dict[str, Any]) -> Any:
        """Of `a.b.c` in the running script. None if that is not known yet."""
        if isinstance(node, ast.Attribute):
            return getattr(self.value(node.value, arguments), "__dict__", {}).get(node.attr)
        name = node.id if isinstance(node, ast.Name) and node.id != "self" else ""
        return next((scope[name] for scope in (arguments, *self._scopes) if name in scope), None)

    def is_changed_by(self, node: ast.AST, code: _Code) -> bool:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            return node.id in self._globals and node.id in code.global_names
        return any(self._is_a_part(target, code) for target in _written(node))

    def _is_a_part(self, target: ast.expr, code: _Code) -> bool:
        if id(self.value(target, code.arguments)) in self._parts:
            return True
        if not isinstance(target, ast.Attribute):
            return False
        if _name(target.value) == "self":
            return code.kind in self._classes and target.attr in self._attributes
        if (owner := self.value(target.value, code.arguments)) is not None:
            return id(owner) in self._parts and target.attr in self._read
        is_named_so = _OF_THE_DATA.search(ast.unparse(target.value))
        return target.attr in self._attributes and bool(is_named_so)


@dataclass
class _Code:
    """A loop, a statement or a function that is yet to run."""

    file: str
    node: Any
    #: The class of a method.
    kind: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def global_names(self) -> set[str]:
        """Those that an assignment in it sets for the whole module."""
        nodes = list(ast.walk(self.node))
        if self.node in getattr(_tree(self.file), "body", ()) and not isinstance(
            self.node, _FUNCTIONS
        ):
            return {each.id for each in nodes if isinstance(each, ast.Name)}
        return {name for each in nodes if isinstance(each, ast.Global) for name in each.names}


def _called(call: ast.Call, caller: _Code, function: _Code, data: _DataSet) -> _Code:
    names = [each.arg for each in function.node.args.args if each.arg != "self"]
    given = [*zip(names, call.args), *((each.arg or "", each.value) for each in call.keywords)]
    values = {name: data.value(node, caller.arguments) for name, node in given}
    return replace(function, arguments={**dict.fromkeys(names), **values})


def line_that_changes(
    loader: DataLoader[Any], within_an_epoch: bool, only_arrays: bool = False
) -> str | None:
    """As `train.py:12`. Call it from inside the training loop."""
    frames = _users_frames()
    data = _DataSet(loader, frames, only_arrays)
    files = {getattr(sys.modules.get(name), "__file__", "") or "" for name in data.modules}
    files = {*filter(is_user_file, files), *(frame.f_code.co_filename for frame in frames)}
    functions = [_Code(file, node, kind) for file, kind, node in _functions(files)]
    running, hooks = list(_running_loops(frames)), [_CALLED_IN_A_STEP]
    if within_an_epoch:
        running = running[:1]
    else:
        running, hooks = [*running, *_lines_to_come(frames)], [*hooks, _CALLED_IN_AN_EPOCH]
    waiting = [_Code(*each) for each in running]
    waiting += [each for each in functions if any(p.fullmatch(each.node.name) for p in hooks)]
    followed = set()
    for code in waiting:  # grows as it goes
        for node in ast.walk(code.node):
            if data.is_changed_by(node, code):
                return f"{Path(code.file).name}:{getattr(node, 'lineno', 0)}"
            if isinstance(node, ast.Call) and node not in followed:
                followed.add(node)
                named = (e for e in functions if e.node.name == _name(node.func) != "__init__")
                waiting += [_called(node, code, each, data) for each in named]
    return None
