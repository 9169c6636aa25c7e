"""Tells from its source whether a statement validates, saves or trains."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence

from perfadvisor.worker.loops.scopes import Scope, Unknown
from perfadvisor.worker.loops.source import called_name, calls_in, definition_of, walk
from perfadvisor.worker.process import is_user_file

VALIDATION = re.compile(r"(^|[_\W])(eval|evaluate|val|valid|validate|validation|test)([_\W]|$)")
_SAVING = re.compile(r"^_?save(_(check|ckpt|model|state|pretrained|file|weights|snapshot).*)?$")
_MAX_CALL_DEPTH = 3


def _body_of(call: ast.Call, scope: Scope) -> Sequence[ast.stmt]:
    """Return the body of the called function if it is the user's own, and otherwise nothing."""
    with contextlib.suppress(Unknown, AttributeError, ValueError):
        code = inspect.unwrap(scope.value(call.func)).__code__
        if is_user_file(code.co_filename) and (definition := definition_of(code)):
            return definition.body
    # The function may be defined further down in the file, so that it has no value yet.
    name = getattr(call.func, "id", None)
    later = (node for node in scope.body if isinstance(node, ast.FunctionDef) and node.name == name)
    return next((node.body for node in later), [])


def _calls_reached(node: ast.AST, scope: Scope, depth: int = _MAX_CALL_DEPTH) -> Iterator[ast.Call]:
    """Yield the calls in `node`, and those in the user's functions that it calls."""
    for call in calls_in(node):
        yield call
        for statement in _body_of(call, scope) if depth else ():
            yield from _calls_reached(statement, scope, depth - 1)


def _is_eval_mode(call: ast.Call) -> bool:
    return ast.unparse(call).endswith((".eval()", ".train(False)"))


def validates(statement: ast.stmt, scope: Scope) -> bool:
    for call in calls_in(statement):
        if not _is_eval_mode(call):
            inner = (inner_call for part in _body_of(call, scope) for inner_call in calls_in(part))
            if VALIDATION.search(called_name(call)) or any(map(_is_eval_mode, inner)):
                return True
        else:  # a teacher model is put in eval mode too, but never back in train mode
            train_method = ast.unparse(call.func).rpartition(".")[0] + ".train"
            calls = (other for part in scope.body for other in calls_in(part))
            if any(ast.unparse(other.func) == train_method for other in calls):
                return True
    return False


def saves(statement: ast.stmt, scope: Scope) -> bool:
    calls = _calls_reached(statement, scope, depth=1)
    return any(_SAVING.match(called_name(call)) for call in calls)


def trains(
    statement: ast.stmt, scope: Scope, resembles_running_call: Callable[[ast.Call], bool]
) -> bool:
    """Return whether the statement seems to train.

    It does if it reaches a call like the one that is training now, or a loop with `backward`.
    """
    calls = list(_calls_reached(statement, scope))
    bodies = [statement, *(part for call in calls for part in _body_of(call, scope))]
    loops = (n for part in bodies for n in walk(part) if isinstance(n, (ast.For, ast.While)))
    in_loops = (call for loop in loops for call in _calls_reached(loop, scope))
    return any(map(resembles_running_call, calls)) or any(
        called_name(call) == "backward" for call in in_loops
    )


def calls_inside(statement: ast.stmt, scope: Scope, wanted: ast.Call) -> bool:
    """Return whether a function that the statement calls makes the call `wanted`."""
    inner = (part for call in calls_in(statement) for part in _body_of(call, scope))
    calls = (call for part in inner for call in _calls_reached(part, scope))
    return ast.unparse(wanted) in map(ast.unparse, calls)
