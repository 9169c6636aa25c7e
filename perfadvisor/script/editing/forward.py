"""Puts one call of a model in a context, with its outputs back in fp32, as the probe does."""

import json
import re

import libcst as cst

from perfadvisor.protocol import Observation
from perfadvisor.script.editing.source import Source
from perfadvisor.script.editing.syntax import Syntax, called_name, code_of, positional

#: Inside these, a call runs once and always, so it can be given a line of its own.
_ALWAYS_RUN = (
    *(cst.Call, cst.Arg, cst.Attribute, cst.BinaryOperation, cst.UnaryOperation),
    *(cst.Subscript, cst.SubscriptElement, cst.Index),
)
#: The probe looks at no more parts of an output.
_MOST_PARTS = 20
_OUTPUT_NAMES = ("output", "model_output", "prediction")


def own_autocast(syntax: Syntax, call: cst.Call) -> cst.BaseExpression | None:
    """One around the call, also if it is switched off or goes by another name."""
    contexts: list[cst.BaseExpression] = []
    for node in syntax.ancestors(call):
        if isinstance(node, cst.With):
            contexts += (each.item for each in node.items)
        elif isinstance(node, cst.FunctionDef):
            contexts += (each.decorator for each in node.decorators)
    for context in contexts:
        name = context.func if isinstance(context, cst.Call) else context
        meanings = [context, *(syntax.values_of(name) if isinstance(name, cst.Name) else ())]
        if any("autocast" in code_of(each) for each in meanings):
            return context
    return None


def _device(
    syntax: Syntax, call: cst.Call, statement: cst.CSTNode, seen: Observation
) -> str | None:
    """An expression for its type, so that the edit is right wherever the script runs."""

    def is_at_hand(value: cst.BaseExpression) -> bool:
        """Before the statement, where a comprehension's variable is not."""
        while isinstance(value, cst.Attribute):
            value = value.value
        if not isinstance(value, cst.Name):
            return False
        return syntax.scope(value)[value.value] == syntax.scope(statement)[value.value]

    given = positional(call)
    for place in () if any(each.star for each in given) else seen.tensor_arguments:
        value = given[place].value if place < len(given) else None
        if isinstance(value, cst.Name) and is_at_hand(value):
            return f"{value.value}.device.type"
    model = call.func
    if isinstance(model, cst.Attribute) and model.attr.value == "forward":
        model = model.value
    return f"next({code_of(model)}.parameters()).device.type" if is_at_hand(model) else None


def _casts(name: str, seen: Observation) -> list[str]:
    if seen.gives == "mapping":
        parts = [f"{name}[{json.dumps(key)}]" for key in seen.floats]
        return [f"{part} = {part}.float()" for part in parts]
    if seen.gives == "sequence" and seen.floats:
        parts = [f"{name}[{n}]{'.float()' * (n in seen.floats)}" for n in range(seen.length)]
        return [f"{name} = {', '.join(parts)}{',' * (len(parts) == 1)}"]
    return []


def _guarded_casts(syntax: Syntax, call: cst.Call, name: str, seen: Observation) -> list[str]:
    """A line that may serve validation too can get another kind of output there."""
    casts, function = _casts(name, seen), syntax.enclosing(call, cst.FunctionDef)
    text = code_of(function) if function else "backward"
    is_shared = "backward" not in text or re.search(r"\.train\([^)]|set_grad_enabled|phase", text)
    if not (casts and is_shared):
        return casts
    kinds = "dict" if seen.gives == "mapping" else "(tuple, list)"
    return ["\n\t".join([f"if isinstance({name}, {kinds}):", *casts])]


def _casts_of_targets(syntax: Syntax, call: cst.Call, seen: Observation) -> list[str] | None:
    """None unless the statement only gives names to what the call returns."""
    assign = syntax.parent(call)
    if not (isinstance(assign, cst.Assign) and len(assign.targets) == 1):
        return None
    target = assign.targets[0].target
    if isinstance(target, cst.Name):
        return _guarded_casts(syntax, call, target.value, seen)
    elements = target.elements if isinstance(target, cst.Tuple | cst.List) else ()
    names = [code_of(each.value) for each in elements if isinstance(each, cst.Element)]
    is_plain = len(names) == len(elements) == seen.length and all(map(str.isidentifier, names))
    if seen.gives != "sequence" or not is_plain:
        return None
    cast = [name for place, name in enumerate(names) if place in seen.floats and name != "_"]
    return [f"{name} = {name}.float()" for name in cast]


def _can_go_first(syntax: Syntax, statement: cst.SimpleStatementLine, call: cst.Call) -> bool:
    around = list(syntax.ancestors(call))
    around = around[: around.index(statement.body[0])]
    others = {*syntax.all(cst.Call, statement)} - {*around, *syntax.all(cst.Call, call)}
    return all(isinstance(node, _ALWAYS_RUN) for node in around) and all(
        syntax.start(other) > syntax.start(call) for other in others
    )


def put_in_context(
    source: Source, call: cst.Call, seen: Observation, context: str, is_alone: bool
) -> str | None:
    """Returns the code to show. `is_alone` if its statement calls no other model."""
    syntax = source.syntax
    if (statement := syntax.statement_of(call)) is None or seen.length >= _MOST_PARTS:
        return None
    if (device := _device(syntax, call, statement, seen)) is None:
        return None
    context = context.replace('"{device}"', device)
    has_backward = any(called_name(each) == "backward" for each in syntax.all(cst.Call, statement))
    casts = _casts_of_targets(syntax, call, seen) if _casts("_", seen) else []
    if casts is not None and not has_backward:
        if not source.provide_torch(context, statement):
            return None
        source.wrap(statement, context)
        for code in casts:
            source.insert_after(statement, code)
    else:
        name = next((each for each in _OUTPUT_NAMES if syntax.is_free(each, statement)), None)
        can_move = is_alone and _can_go_first(syntax, statement, call)
        if not (name and can_move and source.provide_torch(context, statement)):
            return None
        source.move_out(call, statement, context, name)
        for code in (casts := _guarded_casts(syntax, call, name, seen)):
            source.insert_before(statement, code)
    shown = f"with {context}: {code_of(call)}"
    if seen.gives == "tensor" and seen.floats:
        source.cast_to_float(call)
        shown += ".float()"
    return "; then ".join([shown, *(c.replace(":\n\t", ": ").replace("\n\t", "; ") for c in casts)])
