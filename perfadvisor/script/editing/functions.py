"""Edits at a line that a plugin names: what a function returns, and which function is called."""

import libcst as cst

from perfadvisor.protocol import Site
from perfadvisor.script.editing import snippets
from perfadvisor.script.editing.project import Place
from perfadvisor.script.editing.source import Source


def replace_returned(source: Source, line: int, code: str) -> Place | None:
    """Make the function that begins at `line` return `code`, if it is a single `return`."""
    syntax = source.syntax
    for function in (each for each in syntax.all(cst.FunctionDef) if syntax.line(each) == line):
        statements = function.body.body[function.get_docstring() is not None :]
        returns = syntax.all(cst.Return, function)
        inputs = function.params.params
        has_others = len(syntax.all(cst.Param, function.params)) > len(inputs)
        if len(statements) != 1 or len(returns) != 1 or not inputs or has_others:
            return None
        if (value := returns[0].value) is None or syntax.parent(returns[0]) is not statements[0]:
            return None
        code = code.replace("{input}", inputs[-1].name.value)
        if source.provide_torch(code, value):
            source.replace(value, f"({code})" if value.lpar else code)  # as in `return(x)`
            return Place.at(syntax, value, f"return {code}")
    return None


def replace_callee(source: Source, line: int, name: str, definition: str) -> Place | None:
    """Define a function after the imports, and call it at `line` in place of the full `name`."""
    syntax, imports = source.syntax, source.last_import()
    call = syntax.call_at(Site(str(syntax.path), line), name.rpartition(".")[2])
    if not (call and imports and syntax.line(imports) < line):
        return None
    if syntax.full_names(call.func) != {name}:
        return None
    definition = snippets.fitted(definition, syntax, imports, {})
    function = cst.parse_module(definition).body[0]
    if not (isinstance(function, cst.FunctionDef) and syntax.is_free(function.name.value, call)):
        return None
    if not source.provide_torch(definition, imports):
        return None
    source.insert_after(imports, definition)
    source.replace(call.func, function.name.value)
    return Place.at(syntax, call, f"call this in place of {name}:\n{definition}")
