"""What a `for` loop runs over: how many items, and which of its targets count them."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
from dataclasses import dataclass, field
from typing import Any

from perfadvisor.worker.loops.expressions import Translator, plain
from perfadvisor.worker.loops.scopes import Scope, Unknown, arguments_by_name, is_variable
from perfadvisor.worker.loops.source import called_name, definition_of, walk

ENDLESS = str(sys.maxsize)
#: These give as many items as their first argument has.
_SAME_LENGTH = ("track", "progress_bar", "iter", "list", "tuple", "reversed", "sorted")
_DEEPEST = 8


@dataclass
class Items:
    """As translated code."""

    length: str
    #: Each target whose values are known, with the sequence of them.
    counters: list[tuple[ast.expr, str]] = field(default_factory=list)


def is_progress_bar(name: str) -> bool:
    return "tqdm" in name.lower() or name in ("track", "progress_bar")


def passes_through(call: ast.Call) -> bool:
    name = called_name(call)
    return bool(call.args) and (is_progress_bar(name) or name in (*_SAME_LENGTH, "enumerate"))


def _parts(target: ast.expr | None, count: int) -> list[Any]:
    parts = getattr(target, "elts", [])
    return parts if len(parts) == count else [None] * count


def _sequence(code: str, target: ast.expr | None) -> Items:
    return Items(f"len({code})", [(target, code)] if target and is_variable(target) else [])


class Iterables:
    def __init__(self, translator: Translator, batches: int | None = None) -> None:
        self._translator, self._batches = translator, batches

    def items(self, node: ast.expr, target: ast.expr | None, scope: Scope, depth: int = 0) -> Items:
        if depth > _DEEPEST:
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
                return _sequence(repr(tuple(map(plain, value))), target)
        return Items(str(self._translator.evaluate(f"len({self._translator.constant(value)})")))

    def _of_call(self, call: ast.Call, target: ast.expr | None, scope: Scope, depth: int) -> Items:
        name, arguments = called_name(call), call.args

        def numbers(nodes: list[ast.expr]) -> list[str]:
            return [self._translator.translate(each, scope) for each in nodes]

        if name in ("range", "trange"):
            return _sequence(f"range({', '.join(numbers(arguments))})", target)
        if name == "count" and len(arguments) < 2 and not call.keywords:
            start = [*numbers(arguments), "0"][0]
            return Items(ENDLESS, _sequence(f"range({start}, {ENDLESS})", target).counters)
        if name == "cycle":
            return Items(ENDLESS)
        if name == "enumerate" and arguments:
            index, item = _parts(target, 2)
            start = [*numbers([*arguments[1:], *(each.value for each in call.keywords)]), "0"][0]
            inner = self.items(arguments[0], item, scope, depth)
            own = _sequence(f"range({start}, {ENDLESS})", index)
            return Items(inner.length, own.counters + inner.counters)
        if name == "zip" and arguments:
            targets = _parts(target, len(arguments))
            every = [self.items(*each, scope, depth) for each in zip(arguments, targets)]
            length = f"min([{', '.join(each.length for each in every)}])"
            return Items(length, [counter for each in every for counter in each.counters])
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
        """One that yields once for each pass of its only loop."""
        function = scope.value(call.func)
        definition = inspect.isgeneratorfunction(function) and definition_of(function.__code__)
        if not definition:
            raise Unknown
        nodes = [node for statement in definition.body for node in walk(statement)]
        yields = [node for node in nodes if isinstance(node, (ast.Yield, ast.YieldFrom))]
        loop = next((each for each in definition.body if yields[0] in walk(each)), None)
        if len(yields) > 1 or isinstance(yields[0], ast.YieldFrom):
            raise Unknown
        if not isinstance(loop, (ast.For, ast.While)):
            raise Unknown
        always_yields = any(getattr(each, "value", None) is yields[0] for each in loop.body)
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
        code, parameters = function.__code__, inspect.signature(function).parameters
        own = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        if inspect.ismethod(function):
            own[code.co_varnames[0]] = function.__self__
        for name, given in arguments_by_name(call, list(parameters)).items():
            own.pop(name, None)
            with contextlib.suppress(Unknown):
                if not self._translator.changes(given, caller):
                    own[name] = self._translator.evaluate(self._translator.translate(given, caller))
        names = frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
        scope = Scope(own, function.__globals__, names, definition.body)
        for each in (each for each in definition.body if isinstance(each, ast.Assign)):
            name = ast.unparse(each.targets[0])
            if scope.only_value_of(each.targets[0]) is None:
                continue
            with contextlib.suppress(Unknown):
                own[name] = self._translator.evaluate(self._translator.translate(each.value, scope))
        return scope
