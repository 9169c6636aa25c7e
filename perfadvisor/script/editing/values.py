"""Follows the value of an argument back to where the script sets it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import libcst as cst
from libcst import metadata

from perfadvisor.protocol import Site
from perfadvisor.script.editing.syntax import (
    Syntax,
    called_name,
    code_of,
    is_literal,
    keyword_of,
    last_name,
    positional,
)


def is_fixed(value: cst.CSTNode) -> bool:
    """Whether the value can be replaced without taking a choice away from the script's user."""
    # `"--flag" in sys.argv` counts too: the flag still gives its effect once that is always on.
    is_switch = re.fullmatch(r"""["'][^"']*["'] in sys\.argv""", code_of(value))
    return is_literal(value) or bool(is_switch)


@dataclass
class Origin:
    """The earliest place to which a value could be traced."""

    syntax: Syntax
    value: cst.BaseExpression
    #: The names that the value passes through. Any of them may be an option of the script.
    names: list[str] = field(default_factory=list)
    #: Whether other code reads the value too, and would be affected by a change.
    is_shared: bool = False
    #: If the value is a default that other calls rely on: the observed call, and the keyword to add
    #: to it.
    override: tuple[Syntax, cst.Call, str] | None = None

    @property
    def can_change(self) -> bool:
        return is_fixed(self.value) and not self.is_shared


def _role(syntax: Syntax, use: cst.CSTNode) -> object:
    """Return a key that is equal for uses that are the same argument of the same function."""
    argument = syntax.parent(use)
    if not (
        isinstance(argument, cst.Arg) and isinstance(call := syntax.parent(argument), cst.Call)
    ):
        return use
    position = (
        argument.keyword.value if argument.keyword else argument.star or call.args.index(argument)
    )
    return called_name(call), position


def entries(syntax: Syntax, value: cst.BaseExpression) -> dict[str, cst.BaseExpression] | None:
    """Return the entries of a literal dictionary that is only ever unpacked, or else None."""
    if isinstance(value, cst.Name):
        bindings = syntax.bindings(value.value, value)
        if len(bindings) != 1 or not (assigned := syntax.assigned_value(bindings[0])):
            return None
        if {_role(syntax, use) for use in syntax.uses(bindings[0])} != {_role(syntax, value)}:
            return None
        value = assigned
    pairs: list[tuple[str, cst.BaseExpression]]
    if isinstance(value, cst.Dict):
        keys = (getattr(element, "key", None) for element in value.elements)
        names = [key.raw_value if isinstance(key, cst.SimpleString) else "" for key in keys]
        pairs = [(name, element.value) for name, element in zip(names, value.elements, strict=True)]
    elif isinstance(value, cst.Call) and code_of(value.func) == "dict":
        pairs = [
            (argument.keyword.value if argument.keyword else "", argument.value)
            for argument in value.args
        ]
    else:
        return None
    return dict(pairs) if all(name for name, _ in pairs) else None


def _owner(syntax: Syntax, function: cst.FunctionDef) -> cst.ClassDef | None:
    block = syntax.parent(function)
    owner = syntax.parent(block) if block is not syntax.module else None
    return owner if isinstance(owner, cst.ClassDef) else None


def _callers_name(syntax: Syntax, function: cst.FunctionDef) -> str:
    """Return the name by which the function is called, which for `__init__` is its class's."""
    owner = _owner(syntax, function)
    return (owner if owner and function.name.value == "__init__" else function).name.value


def _argument(
    syntax: Syntax, function: cst.FunctionDef, parameter: cst.Param, call: cst.Call
) -> cst.BaseExpression | None:
    """Return what the call passes for the parameter, or its default, or None if that is unknown."""
    decorators = {code_of(decorator.decorator) for decorator in function.decorators}
    declared = function.params
    if decorators - {"staticmethod", "classmethod"} or parameter.star:
        return None  # a decorator may pass anything
    if given := keyword_of(call, parameter.name.value):
        return given.value
    ordered = [*declared.posonly_params, *declared.params]
    if (owner := _owner(syntax, function)) and "staticmethod" not in decorators:
        is_on_class = code_of(call.func) == f"{owner.name.value}.{function.name.value}"
        ordered = ordered if is_on_class and not decorators else ordered[1:]
    for declared_parameter, argument in zip(ordered, positional(call), strict=False):
        if argument.star:
            return None
        if declared_parameter is parameter:
            return argument.value
    return None if any(other.star == "**" for other in call.args) else parameter.default


@dataclass
class ValueTracer:
    #: The observed calls that led to the value's use, innermost first.
    stack: Sequence[Site]
    read: Callable[[str], Syntax | None]
    #: Whether another of the script's files may import this name from that file.
    is_imported: Callable[[Syntax, str], bool]

    def origin(self, syntax: Syntax, value: cst.BaseExpression) -> Origin:
        origin, visited = Origin(syntax, value), set()
        roles: set[object] = set()
        while not is_literal(origin.value) and origin.value not in visited:
            visited.add(origin.value)
            origin.names += filter(None, [last_name(origin.value)])
            roles.add(_role(origin.syntax, origin.value))
            if not self._step(origin, roles):
                break
        return origin

    def _step(self, origin: Origin, roles: set[object]) -> bool:
        """Move `origin` back by one assignment or call. Return whether that was possible."""
        syntax, name = origin.syntax, origin.value
        if (
            not isinstance(name, cst.Name)
            or len(bindings := syntax.bindings(name.value, name)) != 1
        ):
            return False
        [binding] = bindings
        origin.is_shared |= any(_role(syntax, use) not in roles for use in syntax.uses(binding))
        if isinstance(binding.node, cst.Param):
            return self._step_to_caller(origin, binding.node)
        if isinstance(binding.scope, metadata.GlobalScope):
            origin.is_shared |= self.is_imported(syntax, name.value)
        origin.is_shared |= isinstance(binding.scope, metadata.ClassScope)
        if (value := syntax.assigned_value(binding)) is None:
            return False
        origin.value = value
        return True

    def _step_to_caller(self, origin: Origin, parameter: cst.Param) -> bool:
        syntax = origin.syntax
        function = syntax.parent(syntax.parent(parameter))
        if not isinstance(function, cst.FunctionDef):
            return False
        name = _callers_name(syntax, function)
        if not (caller := self._caller(syntax, function, name)):
            return False
        if (value := _argument(syntax, function, parameter, caller[1])) is None:
            return False
        if value is not parameter.default:
            origin.syntax = caller[0]
        else:
            mentions = [node for node in syntax.all(cst.Name) if node.value == name]
            # Two mentions are expected: the definition and the observed call.
            if caller[0] is not syntax or len(mentions) > 2 or self.is_imported(syntax, name):
                origin.override = (*caller, parameter.name.value)
                origin.is_shared |= not is_literal(value)
                origin.is_shared |= parameter in function.params.posonly_params
        origin.value = value
        return True

    def _caller(
        self, syntax: Syntax, function: cst.FunctionDef, name: str
    ) -> tuple[Syntax, cst.Call] | None:
        lines = range(syntax.line(function), syntax.end_line(function) + 1)
        for inner, outer in zip(self.stack, self.stack[1:], strict=False):
            if inner.line in lines and self.read(inner.file) is syntax:
                other = self.read(outer.file)
                call = other.call_at(outer, name) if other else None
                # With any other name, a library's frames lie between the two.
                if other and call and called_name(call) == name:
                    return other, call
        return None
