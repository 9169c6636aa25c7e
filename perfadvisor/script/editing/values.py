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
    """Whether replacing it takes no choice away from whoever runs the script."""
    # A word on the command line that turns something on still does so once that is always on.
    is_switch = re.fullmatch(r"""["'][^"']*["'] in sys\.argv""", code_of(value))
    return is_literal(value) or bool(is_switch)


@dataclass
class Origin:
    """As far back as a value could be followed."""

    syntax: Syntax
    value: cst.BaseExpression
    #: The names that it goes by on its way, any of which may be an option of the script's.
    names: list[str] = field(default_factory=list)
    #: Something else reads it on its way, and would change with it.
    is_shared: bool = False
    #: For a default that other calls rely on too: the observed call, and the keyword to add there.
    override: tuple[Syntax, cst.Call, str] | None = None

    @property
    def can_change(self) -> bool:
        return is_fixed(self.value) and not self.is_shared


def _role(syntax: Syntax, use: cst.CSTNode) -> object:
    """Uses have the same role if they are the same argument of the same function."""
    argument = syntax.parent(use)
    if not (
        isinstance(argument, cst.Arg) and isinstance(call := syntax.parent(argument), cst.Call)
    ):
        return use
    place = (
        argument.keyword.value if argument.keyword else argument.star or call.args.index(argument)
    )
    return called_name(call), place


def entries(syntax: Syntax, value: cst.BaseExpression) -> dict[str, cst.BaseExpression] | None:
    """Of a dictionary that is written out, and only ever unpacked. None for any other value."""
    if isinstance(value, cst.Name):
        bindings = syntax.bindings(value.value, value)
        if len(bindings) != 1 or not (assigned := syntax.assigned_value(bindings[0])):
            return None
        if {_role(syntax, use) for use in syntax.uses(bindings[0])} != {_role(syntax, value)}:
            return None
        value = assigned
    pairs: list[tuple[str, cst.BaseExpression]]
    if isinstance(value, cst.Dict):
        keys = (getattr(each, "key", None) for each in value.elements)
        names = [key.raw_value if isinstance(key, cst.SimpleString) else "" for key in keys]
        pairs = [(name, each.value) for name, each in zip(names, value.elements, strict=True)]
    elif isinstance(value, cst.Call) and code_of(value.func) == "dict":
        pairs = [(each.keyword.value if each.keyword else "", each.value) for each in value.args]
    else:
        return None
    return dict(pairs) if all(name for name, _ in pairs) else None


def _owner(syntax: Syntax, function: cst.FunctionDef) -> cst.ClassDef | None:
    block = syntax.parent(function)
    owner = syntax.parent(block) if block is not syntax.module else None
    return owner if isinstance(owner, cst.ClassDef) else None


def _callers_name(syntax: Syntax, function: cst.FunctionDef) -> str:
    owner = _owner(syntax, function)
    return (owner if owner and function.name.value == "__init__" else function).name.value


def _argument(
    syntax: Syntax, function: cst.FunctionDef, parameter: cst.Param, call: cst.Call
) -> cst.BaseExpression | None:
    """What the call passes for the parameter, or its default. None if that cannot be told."""
    decorators = {code_of(each.decorator) for each in function.decorators}
    declared = function.params
    if decorators - {"staticmethod", "classmethod"} or parameter.star:
        return None  # a decorator may pass anything
    if given := keyword_of(call, parameter.name.value):
        return given.value
    ordered = [*declared.posonly_params, *declared.params]
    if (owner := _owner(syntax, function)) and "staticmethod" not in decorators:
        is_on_class = code_of(call.func) == f"{owner.name.value}.{function.name.value}"
        ordered = ordered if is_on_class and not decorators else ordered[1:]
    for each, argument in zip(ordered, positional(call), strict=False):
        if argument.star:
            return None
        if each is parameter:
            return argument.value
    return None if any(each.star == "**" for each in call.args) else parameter.default


@dataclass
class ValueTracer:
    #: The observed calls that led to the value's use, innermost first.
    stack: Sequence[Site]
    read: Callable[[str], Syntax | None]
    #: Whether another of the script's files may import this name from that file.
    is_imported: Callable[[Syntax, str], bool]

    def origin(self, syntax: Syntax, value: cst.BaseExpression) -> Origin:
        found, visited = Origin(syntax, value), set()
        roles: set[object] = set()
        while not is_literal(found.value) and found.value not in visited:
            visited.add(found.value)
            found.names += filter(None, [last_name(found.value)])
            roles.add(_role(found.syntax, found.value))
            if not self._step(found, roles):
                break
        return found

    def _step(self, found: Origin, roles: set[object]) -> bool:
        syntax, name = found.syntax, found.value
        if (
            not isinstance(name, cst.Name)
            or len(bindings := syntax.bindings(name.value, name)) != 1
        ):
            return False
        [binding] = bindings
        found.is_shared |= any(_role(syntax, use) not in roles for use in syntax.uses(binding))
        if isinstance(binding.node, cst.Param):
            return self._step_to_caller(found, binding.node)
        if isinstance(binding.scope, metadata.GlobalScope):
            found.is_shared |= self.is_imported(syntax, name.value)
        found.is_shared |= isinstance(binding.scope, metadata.ClassScope)
        if (value := syntax.assigned_value(binding)) is None:
            return False
        found.value = value
        return True

    def _step_to_caller(self, found: Origin, parameter: cst.Param) -> bool:
        syntax = found.syntax
        function = syntax.parent(syntax.parent(parameter))
        if not isinstance(function, cst.FunctionDef):
            return False
        name = _callers_name(syntax, function)
        if not (caller := self._caller(syntax, function, name)):
            return False
        if (value := _argument(syntax, function, parameter, caller[1])) is None:
            return False
        if value is not parameter.default:
            found.syntax = caller[0]
        else:
            mentions = [each for each in syntax.all(cst.Name) if each.value == name]
            # Its definition, and the observed call.
            if caller[0] is not syntax or len(mentions) > 2 or self.is_imported(syntax, name):
                found.override = (*caller, parameter.name.value)
                found.is_shared |= not is_literal(value)
                found.is_shared |= parameter in function.params.posonly_params
        found.value = value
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
