"""Puts one call of a model in a context, with its outputs back in fp32, as the probe does."""

import ast
import json
import re

from perfadvisor.protocol import Observation
from perfadvisor.script.editing.source import Source, called_name

#: Inside these, a call runs once and always, so it can be given a line of its own.
_ALWAYS_RUN = (ast.Call, ast.Attribute, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.keyword)
#: The probe looks at no more parts of an output.
_MOST_PARTS = 20


def own_autocast(source: Source, call: ast.Call) -> ast.expr | None:
    """One around the call, also if it is switched off or goes by another name."""
    blocks = (node for node in source.ancestors(call) if isinstance(node, ast.With))
    for context in (item.context_expr for block in blocks for item in block.items):
        names = (node.id for node in ast.walk(context) if isinstance(node, ast.Name))
        meanings = [context, *(value for name in names for value in source.values_of(name))]
        if any("autocast" in ast.unparse(each) for each in meanings):
            return context
    return None


def _device(source: Source, call: ast.Call, seen: Observation) -> str | None:
    """An expression for its type, so that the edit is right wherever the script runs."""
    is_unpacked = any(isinstance(each, ast.Starred) for each in call.args)
    for place in () if is_unpacked else seen.tensor_arguments:
        if place < len(call.args) and isinstance(call.args[place], ast.Name):
            return f"{source.text_of(call.args[place])}.device.type"
    if isinstance(call.func, ast.Name | ast.Attribute):
        return f"next({source.text_of(call.func)}.parameters()).device.type"
    return None


def _casts(name: str, seen: Observation) -> list[str]:
    if seen.gives == "mapping":
        parts = [f"{name}[{json.dumps(key)}]" for key in seen.floats]
        return [f"{part} = {part}.float()" for part in parts]
    if seen.gives == "sequence" and seen.floats:
        parts = [f"{name}[{n}]{'.float()' * (n in seen.floats)}" for n in range(seen.length)]
        return [f"{name} = {', '.join(parts)}{',' * (len(parts) == 1)}"]
    return []


def _casts_of_targets(
    source: Source, statement: ast.stmt, call: ast.Call, seen: Observation
) -> list[str] | None:
    """None unless the statement only gives names to what the call returns."""
    if not (isinstance(statement, ast.Assign) and statement.value is call):
        return None
    target = statement.targets[0]
    if isinstance(target, ast.Name):
        return _guarded(_casts(target.id, seen), target.id, seen, source, statement)
    names = [getattr(each, "id", "") for each in getattr(target, "elts", ())]
    if seen.gives != "sequence" or len(names) != seen.length or not all(names):
        return None
    cast = [name for place, name in enumerate(names) if place in seen.floats and name != "_"]
    return [f"{name} = {name}.float()" for name in cast]


def _guarded(
    casts: list[str], name: str, seen: Observation, source: Source, statement: ast.stmt
) -> list[str]:
    """A line that may serve validation too can get another kind of output there."""
    functions = (node for node in source.ancestors(statement) if isinstance(node, ast.FunctionDef))
    text = source.text_of(function) if (function := next(functions, None)) else "backward"
    is_shared = "backward" not in text or re.search(r"\.train\([^)]|set_grad_enabled|phase", text)
    if not (casts and is_shared):
        return casts
    kinds = "dict" if seen.gives == "mapping" else "(tuple, list)"
    return [f"if isinstance({name}, {kinds}):", *(source.step(statement) + each for each in casts)]


def _can_go_first(source: Source, statement: ast.stmt, call: ast.Call) -> bool:
    around = list(source.ancestors(call))
    around = around[: around.index(statement)]
    others = {n for n in ast.walk(statement) if isinstance(n, ast.Call)} - {
        *around,
        *ast.walk(call),
    }
    start = call.lineno, call.col_offset
    return all(isinstance(node, _ALWAYS_RUN) for node in around) and all(
        (other.lineno, other.col_offset) > start for other in others
    )


def put_in_context(
    source: Source, call: ast.Call, seen: Observation, context: str, is_alone: bool
) -> str | None:
    """Returns the code to show. `is_alone` if its statement calls no other model."""
    statement, device = source.statement_of(call), _device(source, call, seen)
    if statement is None or device is None or seen.length >= _MOST_PARTS:
        return None
    context, text = context.replace('"{device}"', device), source.text_of(call)
    cast = ".float()" if seen.gives == "tensor" and seen.floats else ""
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    has_backward = any(called_name(each) == "backward" for each in calls)
    after = _casts_of_targets(source, statement, call, seen) if _casts("_", seen) else []
    if after is not None and not has_backward:
        if not (source.import_torch() and source.wrap(statement, context)):
            return None
        source.append(call, cast)
        for line in after:
            source.insert_after(statement, line)
    else:
        name = source.unused_name("output", "model_output", "prediction")
        can_move = is_alone and _can_go_first(source, statement, call)
        if not (name and can_move and source.import_torch()):
            return None
        after = _guarded(_casts(name, seen), name, seen, source, statement)
        source.insert_block(statement, f"with {context}:", f"{name} = {text}{cast}", after)
        source.replace(call, name)
    return "; then ".join([f"with {context}: {text}{cast}", *map(str.strip, after)])
