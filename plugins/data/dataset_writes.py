"""Searches the script's source for a line in its training loops that changes its data set.

A few measured steps cannot show a change that comes in a later epoch, and an edited script has no
plugin to notice one. So if there is such a line, optimizations that would miss it are not offered.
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
#: A variable that is not set yet is judged by its name. `weight.data`, for one, must not match.
_DATA_NAME = re.compile(r"(?i)set|loader|\w_data|(^|_|\.)d[sl]$")
#: A trainer calls these methods itself, so no loop in the script names them.
_CALLED_IN_A_STEP = re.compile(r"on_\w*(batch|step)\w*|training_step|compute_loss")
_CALLED_IN_AN_EPOCH = re.compile(r"on_\w*(epoch|evaluate|validation)\w*")


@functools.cache
def _tree(file: str) -> ast.AST:
    """Return a file's syntax tree. It is empty if the source is missing or is not Python."""
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])


def _user_frames() -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _running_loops(frames: list[FrameType]) -> Iterator[tuple[str, ast.AST]]:
    """Yield each loop that is running now, with its file, innermost first."""
    for frame in frames:
        file, line = frame.f_code.co_filename, frame.f_lineno
        loops = (node for node in ast.walk(_tree(file)) if isinstance(node, _LOOPS))
        around = [loop for loop in loops if loop.lineno <= line <= (loop.end_lineno or 0)]
        yield from ((file, loop) for loop in sorted(around, key=lambda loop: -loop.lineno))


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _written(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the expressions that this statement or call changes, without their subscripts."""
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
    """Yield the file, the class name (empty if there is none) and the node of each function."""
    for file in files:
        for owner in ast.walk(_tree(file)):
            class_name = owner.name if isinstance(owner, ast.ClassDef) else ""
            functions = (
                node for node in ast.iter_child_nodes(owner) if isinstance(node, _FUNCTIONS)
            )
            yield from ((file, class_name, function) for function in functions)


def _remaining_statements(frames: list[FrameType]) -> Iterator[tuple[str, ast.AST]]:
    """Yield the statements that each running function has yet to run. They may train again."""
    for frame in frames:
        file, line = frame.f_code.co_filename, frame.f_lineno
        functions = (node for node in ast.walk(_tree(file)) if isinstance(node, _FUNCTIONS))
        around = [
            function
            for function in functions
            if function.lineno <= line <= (function.end_lineno or 0)
        ]
        scope: Any = max(around, key=lambda function: function.lineno, default=_tree(file))
        later = (statement for statement in scope.body if statement.lineno > line)
        yield from (
            (file, statement)
            for statement in later
            if not isinstance(statement, (*_FUNCTIONS, ast.ClassDef))
        )


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


class _DataSet:
    """The objects that a loader's samples are made from, and the names that lead to them."""

    def __init__(self, loader: DataLoader[Any], frames: list[FrameType], only_arrays: bool) -> None:
        objects = list(holders_of(loader))
        holders = [(name, holder) for name, holder in objects if not inspect.isroutine(holder)]
        self._scopes = [scope for frame in frames for scope in (frame.f_locals, frame.f_globals)]
        self._classes = {base.__name__ for _, holder in holders for base in type(holder).__mro__}
        self.modules = {type(holder).__module__ for _, holder in holders}
        functions = [holder for _, holder in objects if inspect.isfunction(holder)]
        readers = (function for function in functions if function.__name__ != "__init__")
        #: The names that the data set's code reads.
        self._names_read = set().union(*(_names_in(function.__code__) for function in readers))
        user_functions = (
            function for function in functions if is_user_file(function.__code__.co_filename)
        )
        self._globals = {
            name
            for function in user_functions
            if function.__name__ != "__init__" and not only_arrays
            for name in global_names(function.__code__)
        }
        holders = [
            (name, holder) for name, holder in holders if is_array(holder) or not only_arrays
        ]
        self._parts = {id(holder) for _, holder in holders}
        self._attributes = {name.rpartition(".")[2] for name, _ in holders}
        if not only_arrays:
            self._attributes |= set(getattr(loader.dataset, "__dict__", ()))

    def value(self, node: ast.AST, arguments: dict[str, Any]) -> Any:
        """Return the value of a name like `a.b.c` in the running script, or None if unknown."""
        if isinstance(node, ast.Attribute):
            return getattr(self.value(node.value, arguments), "__dict__", {}).get(node.attr)
        name = node.id if isinstance(node, ast.Name) and node.id != "self" else ""
        return next((scope[name] for scope in (arguments, *self._scopes) if name in scope), None)

    def is_changed_by(self, node: ast.AST, code: _Code) -> bool:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            return node.id in self._globals and node.id in code.global_names
        return any(self._belongs_to_data(target, code) for target in _written(node))

    def _belongs_to_data(self, target: ast.expr, code: _Code) -> bool:
        if id(self.value(target, code.arguments)) in self._parts:
            return True
        if not isinstance(target, ast.Attribute):
            return False
        if _name(target.value) == "self":
            return code.class_name in self._classes and target.attr in self._attributes
        if (owner := self.value(target.value, code.arguments)) is not None:
            return id(owner) in self._parts and target.attr in self._names_read
        is_named_like_data = _DATA_NAME.search(ast.unparse(target.value))
        return target.attr in self._attributes and bool(is_named_like_data)


@dataclass
class _Code:
    """A loop, a statement or a function that is yet to run."""

    file: str
    node: Any
    #: The name of the class, if the code is a method.
    class_name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def global_names(self) -> set[str]:
        """The names that are global when this code assigns to them."""
        nodes = list(ast.walk(self.node))
        if self.node in getattr(_tree(self.file), "body", ()) and not isinstance(
            self.node, _FUNCTIONS
        ):
            return {node.id for node in nodes if isinstance(node, ast.Name)}
        return {name for node in nodes if isinstance(node, ast.Global) for name in node.names}


def _bind_arguments(call: ast.Call, caller: _Code, function: _Code, data: _DataSet) -> _Code:
    """Return `function` with its parameters bound to the values that `call` passes."""
    names = [parameter.arg for parameter in function.node.args.args if parameter.arg != "self"]
    passed = [
        *zip(names, call.args),
        *((keyword.arg or "", keyword.value) for keyword in call.keywords),
    ]
    values = {name: data.value(node, caller.arguments) for name, node in passed}
    return replace(function, arguments={**dict.fromkeys(names), **values})


def line_that_changes(
    loader: DataLoader[Any], within_an_epoch: bool, only_arrays: bool = False
) -> str | None:
    """Return a line that changes the loader's data set, such as `train.py:12`, or None.

    Call it from inside the training loop. With `within_an_epoch`, the search starts only from the
    innermost loop and a trainer's step hooks. With `only_arrays`, only writes to numpy arrays
    count.
    """
    frames = _user_frames()
    data = _DataSet(loader, frames, only_arrays)
    files = {getattr(sys.modules.get(name), "__file__", "") or "" for name in data.modules}
    files = {*filter(is_user_file, files), *(frame.f_code.co_filename for frame in frames)}
    functions = [_Code(file, node, class_name) for file, class_name, node in _functions(files)]
    running, hooks = list(_running_loops(frames)), [_CALLED_IN_A_STEP]
    if within_an_epoch:
        running = running[:1]
    else:
        running += _remaining_statements(frames)
        hooks.append(_CALLED_IN_AN_EPOCH)
    queue = [_Code(*start) for start in running]
    queue += [
        function
        for function in functions
        if any(hook.fullmatch(function.node.name) for hook in hooks)
    ]
    followed = set()
    for code in queue:  # the list grows as calls are followed
        for node in ast.walk(code.node):
            if data.is_changed_by(node, code):
                return f"{Path(code.file).name}:{getattr(node, 'lineno', 0)}"
            if isinstance(node, ast.Call) and node not in followed:
                followed.add(node)
                callees = (
                    function
                    for function in functions
                    if function.node.name == _name(node.func) != "__init__"
                )
                queue += [_bind_arguments(node, code, function, data) for function in callees]
    return None
