"""Gives a call's keyword a value, in the place where the script sets that value."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import libcst as cst

from perfadvisor.protocol import Site
from perfadvisor.script.editing import values
from perfadvisor.script.editing.project import Place, Project
from perfadvisor.script.editing.source import Source
from perfadvisor.script.editing.syntax import Syntax, called_name, code_of, keyword_of, last_name


def _unpacked(call: cst.Call) -> list[cst.BaseExpression]:
    return [argument.value for argument in call.args if argument.star == "**"]


def given_value(syntax: Syntax, call: cst.Call, name: str) -> cst.BaseExpression | None:
    """Return the value that a call passes for `name`: directly, through `**`, or by a `partial`."""
    if keyword := keyword_of(call, name):
        return keyword.value
    for dictionary in _unpacked(call):
        if value := (values.entries(syntax, dictionary) or {}).get(name):
            return value
    for callee in syntax.values_of(call.func) if isinstance(call.func, cst.Name) else ():
        is_partial = isinstance(callee, cst.Call) and called_name(callee) == "partial"
        if is_partial and (keyword := keyword_of(cst.ensure_type(callee, cst.Call), name)):
            return keyword.value
    return None


def _is_fixed_everywhere(syntax: Syntax, name: str) -> bool:
    """Whether the file sets this key at least once, and always to a fixed value."""
    assigned = [a.value for a in syntax.all(cst.Arg) if a.keyword and a.keyword.value == name]
    assigned += (e.value for e in syntax.all(cst.DictElement) if code_of(e.key)[1:-1] == name)
    return bool(assigned) and all(map(values.is_fixed, assigned))


def _operand(value: cst.BaseExpression) -> str:
    """Return the value's code, in parentheses if it needs them next to an operator."""
    is_tight = value.lpar or isinstance(value, cst.Name | cst.Attribute | cst.Subscript | cst.Call)
    return code_of(value) if is_tight else f"({code_of(value)})"


def _shown(syntax: Syntax, value: cst.BaseExpression, new: str) -> str:
    """Return a short form of the line that contains `value`, with `new` in its place."""
    match parent := syntax.parent(value):
        case cst.Arg(keyword=keyword) if isinstance(call := syntax.parent(parent), cst.Call):
            argument = f"{keyword.value}={new}" if keyword else new
            others = "..., " if keyword or call.args[1:] else ""
            return f"{called_name(call)}({others}{argument})"
        case cst.Assign(targets=[cst.AssignTarget(target=name), *_]) | cst.AnnAssign(target=name):
            return f"{code_of(name)} = {new}"
        case cst.Param():
            return f"the default {parent.name.value}={new}"
        case cst.DictElement():
            return f"{code_of(parent.key)}: {new}"
    return new


@dataclass
class Keywords:
    project: Project
    #: Each variable that could not be changed in the code, with the value that it should have.
    outside: list[tuple[str, str]] = field(default_factory=list)

    def set_elsewhere(self, syntax: Syntax, old: cst.BaseExpression, new: str) -> Place:
        """Record a value that cannot be changed in the code, and ask the user to change it."""
        self.outside.append((last_name(old), new))
        return Place.at(syntax, old, f"make {code_of(old)} {new}, where it comes from", False)

    def change(
        self, syntax: Syntax, old: cst.BaseExpression, new: str, stack: Sequence[Site] = ()
    ) -> Place:
        """Replace a value where it originates, unless that would change something else too."""
        tracer = values.ValueTracer(stack, self.project.syntax, self.project.is_imported)
        origin = tracer.origin(syntax, old)
        if origin.can_change and origin.override:
            callers, call, name = origin.override
            return self.add(self.project.source_of(callers), call, name, new)
        source = self.project.source_of(origin.syntax)
        if origin.can_change and source.provide_torch(new, origin.value):
            if code_of(origin.value).replace("'", '"') != new:
                source.replace(origin.value, new)
            return Place.at(origin.syntax, origin.value, _shown(origin.syntax, origin.value, new))
        self.outside += ((name, new) for name in reversed(origin.names[1:]))
        return self.set_elsewhere(syntax, old, new)

    def add(
        self, source: Source, call: cst.Call, name: str, new: str, is_default: bool = False
    ) -> Place:
        """Add a keyword. With `is_default`, a dictionary that the call unpacks can override it."""
        syntax, shown = source.syntax, f"{called_name(call)}(..., {name}={new})"
        if not source.provide_torch(new, call):
            return Place.at(syntax, call, shown, False)
        if all(values.entries(syntax, dictionary) is not None for dictionary in _unpacked(call)):
            source.add_keyword(call, name, new)
        else:  # a value that the dictionary gets from outside the file must still win
            source.add_entry(call, name, new, not is_default and _is_fixed_everywhere(syntax, name))
        return Place.at(syntax, call, shown)

    def set(
        self, source: Source, call: cst.Call, name: str, new: str, stack: Sequence[Site] = ()
    ) -> Place:
        if old := given_value(source.syntax, call, name):
            return self.change(source.syntax, old, new, stack)
        count = keyword_of(call, "num_workers")
        if name == "persistent_workers" and count and not values.is_fixed(count.value):
            new = f"{_operand(count.value)} > 0"  # a loader with 0 workers would raise otherwise
        return self.add(source, call, name, new)
