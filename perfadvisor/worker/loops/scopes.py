"""Reads the current values of a running function's variables, without calling its functions."""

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
    """The answer cannot be found without running the script."""


def is_variable(node: ast.AST) -> bool:
    """Return whether the node has a form such as `steps`, `self.steps` or `state["steps"]`."""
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
    """Return whether a method other than a constructor assigns to the attribute.

    An early stopper's flag is set like that, in code that the loop only calls.
    """
    methods = (member for kind in type(owner).__mro__ for member in vars(kind).values())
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
    """The variables and the source of one function call, or of a module."""

    local_values: Mapping[str, Any]
    global_values: Mapping[str, Any]
    #: The names of all local variables, including those that have no value yet.
    local_names: frozenset[str]
    body: list[ast.stmt]
    #: The nested statements that lead to the one that is running.
    path: list[ast.stmt] = field(default_factory=list)
    parameters: Sequence[str] = ()
    #: The variables that are shared with inner or enclosing functions.
    cells: Sequence[str] = ()

    @classmethod
    def of(cls, frame: FrameType) -> Scope:
        code = frame.f_code
        is_function = code.co_flags & inspect.CO_OPTIMIZED
        names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if is_function else ()
        body, path = locate(Position(code, frame.f_lineno))
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        cells = (*code.co_cellvars, *code.co_freevars)
        return cls(frame.f_locals, frame.f_globals, frozenset(names), body, path, parameters, cells)

    def value(self, node: ast.AST) -> Any:
        try:
            return self._read(node)
        except Exception:  # a user's property may raise anything
            raise Unknown from None

    def _read(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            if node.id in self.local_names:
                return self.local_values[node.id]
            return (
                self.global_values[node.id]
                if node.id in self.global_values
                else getattr(builtins, node.id)
            )
        if isinstance(node, ast.Attribute):
            return getattr(self._read(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            container = self._read(node.value)
            if isinstance(
                container, (Mapping, list, tuple)
            ):  # indexing a data set would load a sample
                return container[self._read(node.slice)]
        return ast.literal_eval(node)  # type: ignore[arg-type]

    def key(self, node: ast.AST) -> Hashable:
        """Return a key that identifies the variable, in whichever function it is used."""
        if isinstance(node, ast.Name):
            return id(self if node.id in self.local_names else self.global_values), node.id
        assert isinstance(node, (ast.Attribute, ast.Subscript))
        name = node.attr if isinstance(node, ast.Attribute) else ast.unparse(node.slice)
        try:
            return id(self.value(node.value)), name
        except Unknown:
            return id(self), ast.unparse(node)

    def is_set_elsewhere(self, name: str) -> bool:
        """Return whether a function that the loop calls assigns to this global flag or number."""
        if name in self.local_names or type(self.global_values.get(name)) not in (bool, int, float):
            return False
        called = {called_name(call) for statement in self.path[:1] for call in calls_in(statement)}
        functions = (self.global_values.get(function_name) for function_name in called)
        return any(
            instruction.opname == "STORE_GLOBAL" and instruction.argval == name
            for function in functions
            if type(function) is FunctionType
            for instruction in dis.get_instructions(function)
        )

    def only_value_of(self, name: ast.AST) -> ast.expr | None:
        """Return the expression assigned to `name`, if this function assigns to it only once."""
        text = ast.unparse(name)
        stores = [target for target in assigned_in(self.body) if ast.unparse(target) == text]
        for node in (node for statement in self.body for node in walk(statement)):
            if isinstance(node, ast.Assign) and node.targets == stores:
                # A parameter also has the value that the caller passed.
                return None if text in self.parameters else node.value
            if isinstance(node, ast.withitem) and [node.optional_vars] == stores:
                return node.context_expr
        return None


def arguments_by_name(call: ast.Call, parameters: Sequence[str]) -> dict[str, ast.expr]:
    """Match the arguments of a call to the names of the parameters."""
    is_method = parameters and parameters[0] in ("self", "cls")
    positional: dict[str, ast.expr] = {}
    for name, argument in zip(parameters[bool(is_method) :], call.args):
        if isinstance(argument, ast.Starred):
            break
        positional[name] = argument
    return positional | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
