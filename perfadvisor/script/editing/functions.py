"""Edits at a line that a plugin names: what a function returns, and which function is called."""

import libcst as cst

from perfadvisor.protocol import Site
from perfadvisor.script.editing import snippets
from perfadvisor.script.editing.project import Place
from perfadvisor.script.editing.source import Source
from perfadvisor.script.editing.syntax import called_name


def replace_returned(source: Source, line: int, code: str) -> Place | None:
    """Make the function that begins at `line` return `code`, if it is a single `return`."""
    syntax = source.syntax
    for function in (each for each in syntax.all(cst.FunctionDef) if syntax.line(each) == line):
        statements = function.body.body[function.get_docstring() is not None :]
        returns = syntax.all(cst.Return, function)
        if len(statements) != 1 or len(returns) != 1 or not function.params.params:
            return None
        if (value := returns[0].value) is None or syntax.parent(returns[0]) is not statements[0]:
            return None
        code = code.replace("{input}", function.params.params[-1].name.value)
        if source.provide_torch(code, value):
            source.replace(value, code)
            return Place.at(syntax, value, f"return {code}")
    return None


def replace_callee(source: Source, line: int, name: str, definition: str) -> Place | None:
    """Define a function after the imports, and call it at `line` in place of `name`."""
    syntax, imports = source.syntax, source.last_import()
    call = syntax.call_at(Site(str(syntax.path), line), name)
    if not (call and called_name(call) == name and imports and syntax.line(imports) < line):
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
