"""Reads the present values of a running function's variables. It calls none of its functions."""

from __future__ import annotations

import ast
import builtins
import dis
import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

from perfadvisor.worker.loops.source import Position, called_name, calls_in, locate, walk

_CONSTRUCTORS = ("__init__", "__post_init__")


class Unknown(Exception):
    """It cannot be told without running the script."""


def is_variable(node: ast.AST) -> bool:
    """`steps`, `self.steps` or `state["steps"]`."""
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and is_variable(node.value)
    if isinstance(node, ast.Attribute):
        return is_variable(node.value)
    return isinstance(node, ast.Name)


def assigned_in(statements: Sequence[ast.stmt]) -> Iterator[ast.expr]:
    for node in (node for statement in statements for node in walk(statement)):
        if is_variable(node) and isinstance(node.ctx, ast.Store):  # type: ignore[attr-defined]
            yield node  # type: ignore[misc]


def is_set_by_a_method(owner: Any, attribute: str) -> bool:
    """As the flag of an early stopper is, in code that the loop only calls."""
    methods = (each for kind in type(owner).__mro__ for each in vars(kind).values())
    return any(
        instruction.opname == "STORE_ATTR" and instruction.argval == attribute
        for method in methods
        if type(method) is FunctionType
        and method.__name__ not in _CONSTRUCTORS
        and attribute in method.__code__.co_names
        for instruction in dis.get_instructions(method)
    )


@dataclass(eq=False)
class Scope:
    own: Mapping[str, Any]
    shared: Mapping[str, Any]
    #: The names that are its own, also those with no value yet.
    own_names: frozenset[str]
    body: list[ast.stmt]
    #: The nested statements that lead to the one that is running.
    path: list[ast.stmt] = field(default_factory=list)
    parameters: Sequence[str] = ()
    #: The variables that it shares with inner functions.
    cells: Sequence[str] = ()

    @classmethod
    def of(cls, frame: FrameType) -> Scope:
        code = frame.f_code
        is_function = code.co_flags & inspect.CO_OPTIMIZED
        names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if is_function else ()
        found = locate(Position(code, frame.f_lineno))
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        cells = (*code.co_cellvars, *code.co_freevars)
        return cls(frame.f_locals, frame.f_globals, frozenset(names), *found, parameters, cells)

    def value(self, node: ast.AST) -> Any:
        try:
            return self._read(node)
        except Exception:  # a property of the user's may raise anything
            raise Unknown from None

    def _read(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            if node.id in self.own_names:
                return self.own[node.id]
            return self.shared[node.id] if node.id in self.shared else getattr(builtins, node.id)
        if isinstance(node, ast.Attribute):
            return getattr(self._read(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            container = self._read(node.value)
            if isinstance(container, (Mapping, list, tuple)):  # a data set would load a sample
                return container[self._read(node.slice)]
        return ast.literal_eval(node)  # type: ignore[arg-type]

    def key(self, node: ast.AST) -> Hashable:
        """The same for one variable, in whichever function it is used."""
        if isinstance(node, ast.Name):
            return id(self if node.id in self.own_names else self.shared), node.id
        assert isinstance(node, (ast.Attribute, ast.Subscript))
        name = node.attr if isinstance(node, ast.Attribute) else ast.unparse(node.slice)
        try:
            return id(self.value(node.value)), name
        except Unknown:
            return id(self), ast.unparse(node)

    def is_set_elsewhere(self, name: str) -> bool:
        """Whether it is a flag or a count that a function which the loop calls declares global."""
        if name in self.own_names or type(self.shared.get(name)) not in (bool, int, float):
            return False
        called = {called_name(call) for each in self.path[:1] for call in calls_in(each)}
        functions = (self.shared.get(each) for each in called)
        return any(
            instruction.opname == "STORE_GLOBAL" and instruction.argval == name
            for function in functions
            if type(function) is FunctionType
            for instruction in dis.get_instructions(function)
        )

    def only_value_of(self, name: ast.AST) -> ast.expr | None:
        """What is assigned to it, if this function does so in one place alone."""
        text = ast.unparse(name)
        stores = [each for each in assigned_in(self.body) if ast.unparse(each) == text]
        for node in (node for statement in self.body for node in walk(statement)):
            if isinstance(node, ast.Assign) and node.targets == stores:
                # A parameter that is only sometimes assigned to has two values.
                return None if text in self.parameters else node.value
            if isinstance(node, ast.withitem) and [node.optional_vars] == stores:
                return node.context_expr
        return None


def arguments_by_name(call: ast.Call, parameters: Sequence[str]) -> dict[str, ast.expr]:
    is_method = parameters and parameters[0] in ("self", "cls")
    found: dict[str, ast.expr] = {}
    for name, given in zip(parameters[bool(is_method) :], call.args):
        if isinstance(given, ast.Starred):
            break
        found[name] = given
    return found | {each.arg: each.value for each in call.keywords if each.arg}
