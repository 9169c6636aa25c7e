"""Wraps one call of a model in a context, and casts its outputs back to fp32 as the probe does."""

import json
import re

import libcst as cst

from perfadvisor.protocol import Observation
from perfadvisor.script.editing.source import Source
from perfadvisor.script.editing.syntax import Syntax, called_name, code_of, positional

#: Inside these nodes a call always runs exactly once, so it can move to a line of its own.
_ALWAYS_RUN = (
    *(cst.Call, cst.Arg, cst.Attribute, cst.BinaryOperation, cst.UnaryOperation),
    *(cst.Subscript, cst.SubscriptElement, cst.Index),
)
#: The probe inspects at most this many parts of an output.
_MAX_OUTPUT_PARTS = 20
_OUTPUT_NAMES = ("output", "model_output", "prediction")


def own_autocast(syntax: Syntax, call: cst.Call) -> cst.BaseExpression | None:
    """Return the script's own autocast around the call, even if it is disabled or aliased."""
    contexts: list[cst.BaseExpression] = []
    for node in syntax.ancestors(call):
        if isinstance(node, cst.With):
            contexts += (item.item for item in node.items)
        elif isinstance(node, cst.FunctionDef):
            contexts += (decorator.decorator for decorator in node.decorators)
    for context in contexts:
        name = context.func if isinstance(context, cst.Call) else context
        meanings = [context, *(syntax.values_of(name) if isinstance(name, cst.Name) else ())]
        if any("autocast" in code_of(meaning) for meaning in meanings):
            return context
    return None


def _device(
    syntax: Syntax, call: cst.Call, statement: cst.CSTNode, observation: Observation
) -> str | None:
    """Return an expression for the device type, so that the edit is right on any device."""

    def is_available(value: cst.BaseExpression) -> bool:
        """Whether the value exists before the statement, unlike a comprehension's variable."""
        while isinstance(value, cst.Attribute):
            value = value.value
        if not isinstance(value, cst.Name):
            return False
        return syntax.scope(value)[value.value] == syntax.scope(statement)[value.value]

    arguments = positional(call)
    if not any(argument.star for argument in arguments):
        for index in observation.tensor_arguments:
            value = arguments[index].value if index < len(arguments) else None
            if isinstance(value, cst.Name) and is_available(value):
                return f"{value.value}.device.type"
    model = call.func
    if isinstance(model, cst.Attribute) and model.attr.value == "forward":
        model = model.value
    return f"next({code_of(model)}.parameters()).device.type" if is_available(model) else None


def _casts(name: str, observation: Observation) -> list[str]:
    """Return the statements that cast the floating-point parts of the output `name` to fp32."""
    if observation.gives == "mapping":
        parts = [f"{name}[{json.dumps(key)}]" for key in observation.floats]
        return [f"{part} = {part}.float()" for part in parts]
    if observation.gives == "sequence" and observation.floats:
        parts = [
            f"{name}[{n}]{'.float()' * (n in observation.floats)}"
            for n in range(observation.length)
        ]
        return [f"{name} = {', '.join(parts)}{',' * (len(parts) == 1)}"]
    return []


def _guarded_casts(
    syntax: Syntax, call: cst.Call, name: str, observation: Observation
) -> list[str]:
    """Return the casts, under a type check if validation may run the line and get another type."""
    casts, function = _casts(name, observation), syntax.enclosing(call, cst.FunctionDef)
    text = code_of(function) if function else "backward"
    is_shared = "backward" not in text or re.search(r"\.train\([^)]|set_grad_enabled|phase", text)
    if not (casts and is_shared):
        return casts
    kinds = "dict" if observation.gives == "mapping" else "(tuple, list)"
    return ["\n\t".join([f"if isinstance({name}, {kinds}):", *casts])]


def _casts_of_targets(syntax: Syntax, call: cst.Call, observation: Observation) -> list[str] | None:
    """Return the casts for the assigned names, or None if this is not a simple assignment."""
    assign = syntax.parent(call)
    if not (isinstance(assign, cst.Assign) and len(assign.targets) == 1):
        return None
    target = assign.targets[0].target
    if isinstance(target, cst.Name):
        return _guarded_casts(syntax, call, target.value, observation)
    elements = target.elements if isinstance(target, cst.Tuple | cst.List) else ()
    names = [code_of(element.value) for element in elements if isinstance(element, cst.Element)]
    are_simple_names = len(names) == len(elements) == observation.length and all(
        map(str.isidentifier, names)
    )
    if observation.gives != "sequence" or not are_simple_names:
        return None
    cast = [name for index, name in enumerate(names) if index in observation.floats and name != "_"]
    return [f"{name} = {name}.float()" for name in cast]


def _can_go_first(syntax: Syntax, statement: cst.SimpleStatementLine, call: cst.Call) -> bool:
    """Whether the call can move ahead of its statement without changing the order of any calls."""
    around = list(syntax.ancestors(call))
    around = around[: around.index(statement.body[0])]
    others = {*syntax.all(cst.Call, statement)} - {*around, *syntax.all(cst.Call, call)}
    return all(isinstance(node, _ALWAYS_RUN) for node in around) and all(
        syntax.start(other) > syntax.start(call) for other in others
    )


def put_in_context(
    source: Source, call: cst.Call, observation: Observation, context: str, is_alone: bool
) -> str | None:
    """Wrap the call in `context`. Return the code to show, or None if the edit cannot be made.

    `is_alone` means that the call's statement calls no other model.
    """
    syntax = source.syntax
    if (statement := syntax.statement_of(call)) is None or observation.length >= _MAX_OUTPUT_PARTS:
        return None
    if (device := _device(syntax, call, statement, observation)) is None:
        return None
    context = context.replace('"{device}"', device)
    has_backward = any(
        called_name(other) == "backward" for other in syntax.all(cst.Call, statement)
    )
    casts = _casts_of_targets(syntax, call, observation) if _casts("_", observation) else []
    if casts is not None and not has_backward:
        if not source.provide_torch(context, statement):
            return None
        source.wrap(statement, context)
        for code in casts:
            source.insert_after(statement, code)
    else:
        name = next(
            (candidate for candidate in _OUTPUT_NAMES if syntax.is_free(candidate, statement)), None
        )
        can_move = is_alone and _can_go_first(syntax, statement, call)
        if not (name and can_move and source.provide_torch(context, statement)):
            return None
        source.move_out(call, statement, context, name)
        for code in (casts := _guarded_casts(syntax, call, name, observation)):
            source.insert_before(statement, code)
    shown = f"with {context}: {code_of(call)}"
    if observation.gives == "tensor" and observation.floats:
        source.cast_to_float(call)
        shown += ".float()"
    return "; then ".join([shown, *(c.replace(":\n\t", ": ").replace("\n\t", "; ") for c in casts)])
