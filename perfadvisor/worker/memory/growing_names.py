"""Reads from a script's source whether a variable that grows is limited, or started afresh."""

from __future__ import annotations

import ast
import linecache
import re

_LOOPS = (ast.For, ast.While)
_GROWS = re.compile(r"(\w+)(\.(append|extend|insert)\w*\(|\s*\+=|\[|\s*=\s*\1\b)")


def _name_and_nodes(file: str, line: int) -> tuple[str, list[ast.AST]]:
    """Return the name that grows at this line, and the file's syntax nodes."""
    match = _GROWS.search(linecache.getline(file, line))
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return "", []
    return (match[1], list(ast.walk(tree))) if match else ("", [])


def _contains(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def is_bounded(file: str, line: int) -> bool:
    """Whether items are removed again, or the line runs only while there are few enough."""
    name, nodes = _name_and_nodes(file, line)
    named = rf"[\w.]*\b{name}"
    removal = rf"{named}\.pop|del {named}\[|{named}(\[:\])? = {named}\[.+:"
    for node in nodes:
        if isinstance(node, (ast.If, ast.While)) and f"{name})" in ast.unparse(node.test):
            is_reset = any(_assigns(each, name) for each in ast.walk(node))
            if "len(" in ast.unparse(node.test) and (is_reset or _contains(node, line)):
                return True
        is_simple = isinstance(node, (ast.Expr, ast.Assign, ast.Delete))
        if is_simple and re.search(removal, ast.unparse(node)):
            return True
    return False


def _assigns(node: ast.AST, name: str) -> bool:
    """Whether the node gives `name` a value that does not come from itself, or clears it."""
    if isinstance(node, ast.Expr):
        return ast.unparse(node).endswith(f"{name}.clear()")
    if not isinstance(node, ast.Assign):
        return False
    is_target = re.search(rf"\b{name}\b(?!\[)", ast.unparse(node.targets[0]))
    return bool(is_target and not re.search(rf"\b{name}\b", ast.unparse(node.value)))


def is_reset(file: str, line: int) -> bool:
    """Whether the name is assigned in a loop, or in a function that a loop calls."""
    name, nodes = _name_and_nodes(file, line)
    in_loops = [each for node in nodes if isinstance(node, _LOOPS) for each in ast.walk(node)]
    called = {
        ast.unparse(node.func).rpartition(".")[2] for node in in_loops if isinstance(node, ast.Call)
    }
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    in_loops += [each for node in functions if node.name in called for each in ast.walk(node)]
    return any(_assigns(node, name) for node in in_loops)
