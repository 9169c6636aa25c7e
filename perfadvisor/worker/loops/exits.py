"""Detects the ways to leave a loop that its counters do not show."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Sequence

from perfadvisor.worker.loops.scopes import Scope, Unknown, is_variable
from perfadvisor.worker.loops.source import called_name, calls_in, walk

_SETTINGS = re.compile(r"arg|conf|cfg|opt|param|setting|flags|hp", re.IGNORECASE)
#: Matches exceptions that end a training on purpose. Any other is an error, and is not planned for.
_STOPPING = re.compile(r"Stop|Exit|Interrupt|Done|Finish|Break|Prune")


def is_exit(node: ast.AST) -> bool:
    """Return whether this is a call such as `sys.exit()` that does not report an error."""
    call = node.value if isinstance(node, ast.Expr) else None
    if not (isinstance(call, ast.Call) and called_name(call) in ("exit", "quit", "_exit")):
        return False
    return not call.args or ast.unparse(call.args[0]) in ("0", "None")


def raises_to_stop(node: ast.AST) -> bool:
    return isinstance(node, ast.Raise) and bool(
        node.exc and _STOPPING.search(ast.unparse(node.exc))
    )


def catches_the_end_of_data(handler: ast.ExceptHandler) -> bool:
    return handler.type is not None and "StopIteration" in ast.unparse(handler.type)


def has_a_way_out(statements: Sequence[ast.stmt]) -> bool:
    nodes = (node for statement in statements for node in walk(statement))
    return any(isinstance(node, (ast.Break, ast.Return)) or is_exit(node) for node in nodes)


def may_be_changed_unseen(test: ast.expr, scope: Scope) -> bool:
    """Return whether a callback could change a condition that the loops never assign to.

    A variable whose name looks like a setting is assumed to stay the same.
    """
    if isinstance(test, ast.BoolOp):  # the first operand is the one that decided it
        return may_be_changed_unseen(test.values[0], scope)
    if any(called_name(call) == "len" for call in calls_in(test)):
        return True
    for node in filter(is_variable, walk(test)):
        is_shared = not isinstance(node, ast.Name) or node.id in scope.cells
        with contextlib.suppress(Unknown):
            is_state = type(scope.value(node)) in (bool, int)
            if is_shared and is_state and not _SETTINGS.search(ast.unparse(node)):
                return True
    return False
