"""Works out how many items a `for` loop runs over, and which of its targets are counters."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
from dataclasses import dataclass, field
from typing import Any

from perfadvisor.worker.loops.expressions import Translator, to_builtin
from perfadvisor.worker.loops.scopes import Scope, Unknown, arguments_by_name, is_variable
from perfadvisor.worker.loops.source import called_name, definition_of, walk

ENDLESS = str(sys.maxsize)
#: These functions yield as many items as their first argument has.
_SAME_LENGTH = ("track", "progress_bar", "iter", "list", "tuple", "reversed", "sorted")
_MAX_DEPTH = 8


@dataclass
class Items:
    """The items of a loop, described by translated code."""

    length: str
    #: Each loop target whose values are known, with code for the sequence of those values.
    counters: list[tuple[ast.expr, str]] = field(default_factory=list)


def is_progress_bar(name: str) -> bool:
    return "tqdm" in name.lower() or name in ("track", "progress_bar")


def passes_through(call: ast.Call) -> bool:
    """Return whether the call only wraps its first argument, and keeps that one's length."""
    name = called_name(call)
    return bool(call.args) and (is_progress_bar(name) or name in (*_SAME_LENGTH, "enumerate"))


def _unpacked_targets(target: ast.expr | None, count: int) -> list[Any]:
    parts = getattr(target, "elts", [])
    return parts if len(parts) == count else [None] * count


def _sequence(code: str, target: ast.expr | None) -> Items:
    return Items(f"len({code})", [(target, code)] if target and is_variable(target) else [])


class Iterables:
    def __init__(self, translator: Translator, batches: int | None = None) -> None:
        self._translator, self._batches = translator, batches

    def items(self, node: ast.expr, target: ast.expr | None, scope: Scope, depth: int = 0) -> Items:
        """Describe the items of the iterable `node`, which the loop assigns to `target`."""
        if depth > _MAX_DEPTH:
            raise Unknown
        if isinstance(node, ast.Call):
            return self._of_call(node, target, scope, depth + 1)
        if not is_variable(node):
            code = self._translator.translate(node, scope)
            if self._translator.changes(node, scope):
                return Items(f"len({code})")
            return self._of_value(self._translator.evaluate(code), target)
        if (assigned := scope.only_value_of(node)) is not None:
            with contextlib.suppress(Unknown):
                return self.items(assigned, target, scope, depth + 1)
        value = scope.value(node)
        if self._translator.changes(node, scope):
            raise Unknown
        return self._of_value(value, target)

    def _of_value(self, value: Any, target: ast.expr | None) -> Items:
        if is_progress_bar(type(value).__name__) and hasattr(
            inner := getattr(value, "iterable", None), "__len__"
        ):
            value = inner
        if type(value) is range:
            return _sequence(repr(value), target)
        if type(value) in (list, tuple) and len(value) <= 100:
            with contextlib.suppress(Unknown):
                return _sequence(repr(tuple(map(to_builtin, value))), target)
        return Items(str(self._translator.evaluate(f"len({self._translator.constant(value)})")))

    def _of_call(self, call: ast.Call, target: ast.expr | None, scope: Scope, depth: int) -> Items:
        name, arguments = called_name(call), call.args

        def numbers(nodes: list[ast.expr]) -> list[str]:
            return [self._translator.translate(node, scope) for node in nodes]

        if name in ("range", "trange"):
            return _sequence(f"range({', '.join(numbers(arguments))})", target)
        if name == "count" and len(arguments) < 2 and not call.keywords:
            start = [*numbers(arguments), "0"][0]
            return Items(ENDLESS, _sequence(f"range({start}, {ENDLESS})", target).counters)
        if name == "cycle":
            return Items(ENDLESS)
        if name == "enumerate" and arguments:
            index, item = _unpacked_targets(target, 2)
            start = [
                *numbers([*arguments[1:], *(keyword.value for keyword in call.keywords)]),
                "0",
            ][0]
            inner = self.items(arguments[0], item, scope, depth)
            indices = _sequence(f"range({start}, {ENDLESS})", index)
            return Items(inner.length, indices.counters + inner.counters)
        if name == "zip" and arguments:
            targets = _unpacked_targets(target, len(arguments))
            zipped = [self.items(*pair, scope, depth) for pair in zip(arguments, targets)]
            length = f"min([{', '.join(part.length for part in zipped)}])"
            return Items(length, [counter for part in zipped for counter in part.counters])
        if name == "islice" and len(arguments) == 2:
            inner = self.items(arguments[0], target, scope, depth)
            return Items(f"min({inner.length}, {numbers(arguments[1:])[0]})", inner.counters)
        if passes_through(call):
            keeps_order = name not in ("reversed", "sorted")
            return self.items(arguments[0], target if keeps_order else None, scope, depth)
        if name.lower().endswith("loader") and not inspect.isgeneratorfunction(
            scope.value(call.func)
        ):
            if self._batches is None or self._translator.changes(call, scope):
                raise Unknown
            return Items(str(self._batches))
        return self._of_generator(call, scope, depth)

    def _of_generator(self, call: ast.Call, scope: Scope, depth: int) -> Items:
        """Describe a generator that yields once per iteration of its only loop."""
        function = scope.value(call.func)
        definition = inspect.isgeneratorfunction(function) and definition_of(function.__code__)
        if not definition:
            raise Unknown
        nodes = [node for statement in definition.body for node in walk(statement)]
        yields = [node for node in nodes if isinstance(node, (ast.Yield, ast.YieldFrom))]
        loop = next(
            (statement for statement in definition.body if yields[0] in walk(statement)), None
        )
        if len(yields) > 1 or isinstance(yields[0], ast.YieldFrom):
            raise Unknown
        if not isinstance(loop, (ast.For, ast.While)):
            raise Unknown
        always_yields = any(
            getattr(statement, "value", None) is yields[0] for statement in loop.body
        )
        if any(isinstance(node, (ast.Break, ast.Return)) for node in nodes):
            raise Unknown
        if isinstance(loop, ast.While):
            if ast.unparse(loop.test) != "True":
                raise Unknown
            return Items(ENDLESS)
        if not always_yields or any(isinstance(node, ast.Continue) for node in nodes):
            raise Unknown
        inside = self._scope_of_call(function, definition, call, scope)
        return Items(self.items(loop.iter, None, inside, depth).length)

    def _scope_of_call(
        self, function: Any, definition: ast.FunctionDef, call: ast.Call, caller: Scope
    ) -> Scope:
        """Return the scope that the generator would have, as far as it is known without a call."""
        code, parameters = function.__code__, inspect.signature(function).parameters
        values = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        if inspect.ismethod(function):
            values[code.co_varnames[0]] = function.__self__
        for name, argument in arguments_by_name(call, list(parameters)).items():
            values.pop(name, None)
            with contextlib.suppress(Unknown):
                if not self._translator.changes(argument, caller):
                    values[name] = self._translator.evaluate(
                        self._translator.translate(argument, caller)
                    )
        names = frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
        scope = Scope(values, function.__globals__, names, definition.body)
        for assignment in (node for node in definition.body if isinstance(node, ast.Assign)):
            name = ast.unparse(assignment.targets[0])
            if scope.only_value_of(assignment.targets[0]) is None:
                continue
            with contextlib.suppress(Unknown):
                values[name] = self._translator.evaluate(
                    self._translator.translate(assignment.value, scope)
                )
        return scope
