"""Translates a loop's expressions into code that runs on numbers alone, without the script."""

from __future__ import annotations

import ast
import contextlib
import math
import numbers
import os
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from perfadvisor.worker.loops.scopes import Scope, Unknown, is_set_by_a_method, is_variable
from perfadvisor.worker.loops.source import called_name, walk

#: The only functions that translated code calls.
FUNCTIONS: dict[str, Any] = {
    **{func.__name__: func for func in (len, int, float, bool, min, max, abs, round, range)},
    "ceil": math.ceil,
    "floor": math.floor,
}


def to_builtin(value: Any) -> Any:
    """Convert a number, a string or None to the built-in type. Raise `Unknown` for the rest."""
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise Unknown


class Translator:
    def __init__(self) -> None:
        #: The variables that the loops change.
        self.changing: set[Hashable] = set()
        #: The changing variables whose values cannot be followed.
        self.unknown: set[Hashable] = set()
        #: The name that each changing variable has in the translated code, if that uses it.
        self.names: dict[Hashable, str] = {}
        #: The initial globals of that code: those variables, and the objects that it looks values
        #: up in.
        self.values: dict[str, Any] = {}
        #: The values of the other variables, kept to confirm at a later step that they are the
        #: same.
        self.constants: dict[str, str] = {}
        self._object_names: dict[int, str] = {}

    def changes(self, node: ast.AST, scope: Scope) -> bool:
        """Return whether the expression uses a variable that the loops change."""
        variables = filter(is_variable, walk(node))
        return any(scope.key(variable) in self.changing for variable in variables)

    def translate(self, node: ast.AST, scope: Scope) -> str:
        """Return code for the expression. If the loops do not change it, that is a constant."""
        code = self._translate(node, scope)
        if self.changes(node, scope):
            return code
        return self.constant(self.evaluate(code))

    def test(self, node: ast.expr, scope: Scope) -> str:
        """Return code for a condition, which is "True" or "False" if the condition is constant."""
        if isinstance(node, ast.BoolOp):
            return self._combine(node, scope)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            inner = self.test(node.operand, scope)
            return {"True": "False", "False": "True"}.get(inner, f"(not {inner})")
        code = self.translate(node, scope)
        return code if self.changes(node, scope) else str(self.evaluate(f"bool({code})"))

    def _combine(self, node: ast.BoolOp, scope: Scope) -> str:
        """Translate `and` or `or`, where one constant operand can make unknown ones irrelevant.

        For example, `args.limit and loss < args.limit` is false if there is no limit.
        """
        is_or = isinstance(node.op, ast.Or)
        parts = []
        for value in node.values:
            with contextlib.suppress(Unknown):
                parts.append(self.test(value, scope))
                if parts[-1] == str(is_or):
                    return parts[-1]
        if len(parts) < len(node.values):
            raise Unknown
        parts = [part for part in parts if part != str(not is_or)]
        return f"({(' or ' if is_or else ' and ').join(parts)})" if parts else str(not is_or)

    def evaluate(self, code: str) -> Any:
        try:
            return eval(code, {**FUNCTIONS, **self.values})
        except Exception:
            raise Unknown from None

    def constant(self, value: Any) -> str:
        """Return a literal for the value, or a name under which translated code can reach it."""
        with contextlib.suppress(Unknown):
            literal = repr(to_builtin(value))
            return f"float({literal!r})" if literal in ("inf", "-inf", "nan") else literal
        if type(value) is range:
            return repr(value)
        name = self._object_names.setdefault(id(value), f"object_{len(self._object_names)}")
        self.values[name] = value
        return name

    def _variable(self, node: ast.AST, scope: Scope) -> str:
        key = scope.key(node)
        if isinstance(node, (ast.Attribute, ast.Subscript)) and self.changes(node.value, scope):
            raise Unknown
        if key in self.unknown:
            raise Unknown
        if key not in self.changing:
            value = scope.value(node)
            is_flag = isinstance(node, ast.Attribute) and type(value) in (bool, int, float)
            if is_flag and is_set_by_a_method(scope.value(node.value), node.attr):  # type: ignore[attr-defined]
                raise Unknown
            if isinstance(node, ast.Name) and scope.is_set_elsewhere(node.id):
                raise Unknown
            code = self.constants[ast.dump(node, include_attributes=True)] = self.constant(value)
            return code
        if key not in self.names:
            try:
                value = scope.value(node)
            except Unknown:
                value = None  # it is assigned later in the loop
            value = to_builtin(value)
            self.values[self.names.setdefault(key, f"variable_{len(self.names)}")] = value
        return self.names[key]

    def _translate(self, node: ast.AST, scope: Scope) -> str:
        def part(child: ast.AST) -> ast.expr:
            return ast.Name(f"({self.translate(child, scope)})", ast.Load())

        if isinstance(node, ast.Constant):
            return self.constant(node.value)
        if is_variable(node):
            return self._variable(node, scope)
        if isinstance(node, ast.Subscript):
            if self.changes(node.value, scope) or not isinstance(
                scope.value(node.value), (dict, list, tuple)
            ):
                raise Unknown
            return ast.unparse(ast.Subscript(part(node.value), part(node.slice), ast.Load()))
        if isinstance(node, ast.BinOp):
            return f"({ast.unparse(ast.BinOp(part(node.left), node.op, part(node.right)))})"
        if isinstance(node, ast.UnaryOp):
            return f"({ast.unparse(ast.UnaryOp(node.op, part(node.operand)))})"
        if isinstance(node, ast.BoolOp):
            return f"({ast.unparse(ast.BoolOp(node.op, list(map(part, node.values))))})"
        if isinstance(node, ast.Compare):
            compared = ast.Compare(part(node.left), node.ops, list(map(part, node.comparators)))
            return f"({ast.unparse(compared)})"
        if isinstance(node, ast.IfExp):
            return f"({ast.unparse(ast.IfExp(*map(part, (node.test, node.body, node.orelse))))})"
        if isinstance(node, (ast.Tuple, ast.List)):
            return ast.unparse(ast.Tuple(list(map(part, node.elts)), ast.Load()))
        if isinstance(node, ast.Call) and not node.keywords:
            return self._call(node, scope)
        raise Unknown

    def _call(self, call: ast.Call, scope: Scope) -> str:
        name, function = called_name(call), scope.value(call.func)
        arguments = ", ".join(self.translate(argument, scope) for argument in call.args)
        # numpy has its own `ceil` and `floor`.
        if name in FUNCTIONS and (function is FUNCTIONS[name] or name in ("ceil", "floor")):
            return f"{name}({arguments})"
        owner = getattr(function, "__self__", None)
        only_reads = (
            function in (getattr, os.getenv)
            or (name == "get" and isinstance(owner, Mapping))
            or (name in ("size", "numel") and isinstance(owner, torch.Tensor))
        )
        if only_reads and not self.changes(call, scope):
            return self.constant(function(*self.evaluate(f"[{arguments}]")))
        raise Unknown
