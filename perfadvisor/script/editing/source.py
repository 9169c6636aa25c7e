"""Makes small changes to a Python file, and leaves the rest of it the same byte for byte."""

import difflib
import io
import itertools
import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import libcst as cst
from libcst import metadata

from perfadvisor.script.editing import arguments, notebook_copy, snippets
from perfadvisor.script.editing.snippets import BLANK_LINE, Statement
from perfadvisor.script.editing.syntax import Syntax, code_of, split_lines


@dataclass
class _CallChange:
    keywords: dict[str, cst.BaseExpression] = field(default_factory=dict)
    #: Entries to put before and after those of the dictionary that the call unpacks.
    defaults: dict[str, cst.BaseExpression] = field(default_factory=dict)
    overrides: dict[str, cst.BaseExpression] = field(default_factory=dict)
    casts_to_float: bool = False
    #: If set, the call moves into a statement of its own, which assigns it to this variable.
    moved_to: str = ""


@dataclass
class _StatementChange:
    #: New statements are keyed by their code, so that the same code is inserted only once.
    before: dict[str, list[Statement]] = field(default_factory=dict)
    after: dict[str, list[Statement]] = field(default_factory=dict)
    #: Whether the comments above the statement also describe the code inserted before it.
    shares_comments: bool = False
    context: cst.BaseExpression | None = None
    #: If set, only this call goes into the context, ahead of the statement.
    moved_call: cst.Call | None = None


def _is_import(statement: cst.CSTNode) -> bool:
    lines = statement.body if isinstance(statement, cst.SimpleStatementLine) else ()
    return any(isinstance(line, cst.Import | cst.ImportFrom) for line in lines)


def _imports_torch(statement: cst.CSTNode) -> bool:
    code = code_of(statement.with_changes(leading_lines=[]))
    return code.split()[1].partition(".")[0].rstrip(",") == "torch"


class Source:
    """Collects changes to one file. Code that is not valid raises `cst.ParserSyntaxError`."""

    def __init__(self, syntax: Syntax) -> None:
        self.syntax = syntax
        self.replacements: dict[cst.CSTNode, cst.BaseExpression] = {}
        self.calls: dict[cst.CSTNode, _CallChange] = defaultdict(_CallChange)
        self.statements: dict[cst.CSTNode, _StatementChange] = defaultdict(_StatementChange)

    # Changing

    def replace(self, node: cst.CSTNode, code: str) -> None:
        self.replacements[node] = cst.parse_expression(code)

    def add_keyword(self, call: cst.Call, name: str, code: str) -> None:
        self.calls[call].keywords[name] = cst.parse_expression(code)

    def add_entry(self, call: cst.Call, name: str, code: str, overrides: bool) -> None:
        """Add an entry to the last dictionary that the call unpacks."""
        change = self.calls[call]
        (change.overrides if overrides else change.defaults)[name] = cst.parse_expression(code)

    def cast_to_float(self, call: cst.Call) -> None:
        self.calls[call].casts_to_float = True

    def insert_after(self, statement: cst.CSTNode, code: str) -> None:
        self.statements[statement].after.setdefault(code, self._parsed(code, statement))

    def insert_before(self, statement: cst.CSTNode, code: str) -> None:
        self.statements[statement].before.setdefault(code, self._parsed(code, statement))

    def wrap(self, statement: cst.CSTNode, context: str) -> None:
        self.statements[statement].context = cst.parse_expression(context)

    def move_out(self, call: cst.Call, statement: cst.CSTNode, context: str, name: str) -> None:
        """Move the call into `with context: name = call`, ahead of all other inserted code."""
        self.wrap(statement, context)
        self.calls[call].moved_to = name
        self.statements[statement].moved_call = call
        self.statements[statement].shares_comments = True

    def _parsed(self, code: str, at: cst.CSTNode) -> list[Statement]:
        is_top_level = self.syntax.parent(at) is self.syntax.module
        return snippets.statements(code, self.syntax.indent_step(at), is_top_level)

    # Imports

    def _import_blocks(self) -> list[list[Statement]]:
        groups = itertools.groupby(self.syntax.module.body, _is_import)
        return [list(block) for is_import, block in groups if is_import]

    def last_import(self) -> Statement | None:
        """Return the last statement of the import block with torch, or else of the first block."""
        blocks = self._import_blocks()
        lines = [
            self.syntax.line(binding.node) for binding in self._torch_imports(self.syntax.module)
        ]
        preferred = [b for b in blocks if lines and self.syntax.line(b[-1]) >= min(lines)]
        preferred = (
            preferred or [block for block in blocks if any(map(_imports_torch, block))] or blocks
        )
        return preferred[0][-1] if preferred else None

    def _torch_imports(self, at: cst.CSTNode) -> list[metadata.Assignment]:
        bindings = self.syntax.bindings("torch", at)
        return [binding for binding in bindings if isinstance(binding, metadata.ImportAssignment)]

    def provide_torch(self, code: str, at: cst.CSTNode) -> bool:
        """Import torch if `code` needs it at that node. Return False if that cannot be done."""
        syntax = self.syntax
        if not snippets.uses_torch(cst.parse_module(code)):
            return True
        imports, line = self._torch_imports(at), syntax.line(at)
        if len(imports) < len(syntax.bindings("torch", at)):
            return False
        if any(e.scope is not syntax.scope(at) or syntax.line(e.node) <= line for e in imports):
            return True
        blocks = [block for block in self._import_blocks() if syntax.line(block[0]) <= line]
        if first := next(
            (statement for block in blocks for statement in block if _imports_torch(statement)),
            None,
        ):
            self.insert_before(first, "import torch")
            self.statements[first].shares_comments = True
        elif blocks:
            self.insert_after(blocks[0][-1], "import torch")
        return bool(blocks)

    # The result

    def changed(self) -> bytes | None:
        """Return the new content of the file, or None if it is unchanged."""
        syntax = self.syntax
        if not (self.replacements or self.calls or self.statements):
            return None
        text = _restore_unedited_lines(syntax, syntax.module.visit(_Applier(self)).code)
        if text == syntax.text:
            return None
        if syntax.cells is not None:
            return notebook_copy.edited_notebook(syntax.path, syntax.raw, syntax.cells, text)
        return text.encode(syntax.encoding, "backslashreplace")

    def diff(self, name: str) -> bytes:
        raw = self.syntax.raw
        before, after = (
            io.BytesIO(content).readlines() for content in (raw, self.changed() or raw)
        )
        # `patch` needs a tab after a name with spaces.
        old, new = (
            os.fsencode(f"{prefix}/{name}") + (b"\t" if " " in name else b"") for prefix in "ab"
        )
        lines = difflib.diff_bytes(difflib.unified_diff, before, after, old, new)
        no_newline = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith(b"\n") else line + no_newline for line in lines)


def _restore_unedited_lines(syntax: Syntax, edited: str) -> str:
    """Take the unedited lines from the file, since LibCST drops a few rare kinds of whitespace."""
    printed, lines = split_lines(syntax.printed), split_lines(edited)
    if printed != syntax.lines and len(printed) == len(syntax.lines):
        for old, new, count in difflib.SequenceMatcher(None, printed, lines).get_matching_blocks():
            lines[new : new + count] = syntax.lines[old : old + count]
    return "".join(lines)


def _is_definition(statement: cst.CSTNode) -> bool:
    return isinstance(statement, cst.FunctionDef | cst.ClassDef)


class _Applier(cst.CSTTransformer):
    def __init__(self, source: Source) -> None:
        self._source, self._syntax = source, source.syntax
        changed = [*source.replacements, *source.calls, *source.statements]
        self._to_visit = {ancestor for node in changed for ancestor in self._syntax.ancestors(node)}
        self._moved: dict[cst.CSTNode, cst.Assign] = {}

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self._to_visit

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if original_node in self._source.replacements:
            return self._source.replacements[original_node]
        if original_node in self._source.calls:
            return self._call(original_node, updated_node)
        if original_node in self._source.statements:
            return cst.FlattenSentinel(self._statements(original_node, updated_node))
        return updated_node

    def _call(self, original: cst.Call, call: cst.Call) -> cst.BaseExpression:
        change = self._source.calls[original]
        if change.defaults or change.overrides:
            last = [argument for argument in call.args if argument.star == "**"][-1]
            merged = arguments.with_entries(last.value, change.defaults, change.overrides)
            new_arguments = [
                argument.with_changes(value=merged) if argument is last else argument
                for argument in call.args
            ]
            call = call.with_changes(args=new_arguments)
        call = arguments.with_keywords(call, change.keywords)
        if change.casts_to_float:
            call = cst.Call(cst.Attribute(call, cst.Name("float")))
        if not change.moved_to:
            return call
        self._moved[original] = cst.Assign([cst.AssignTarget(cst.Name(change.moved_to))], call)
        return cst.Name(change.moved_to)

    def _statements(self, original: Statement, statement: Statement) -> list[Statement]:
        change, above = self._source.statements[original], list(statement.leading_lines)
        statement = statement.with_changes(leading_lines=[])
        before = [inserted for block in change.before.values() for inserted in block]
        after = [inserted for block in change.after.values() for inserted in block]
        if change.context:
            moved = change.moved_call and cst.SimpleStatementLine([self._moved[change.moved_call]])
            block = cst.IndentedBlock(
                [moved or statement], indent=self._syntax.indent_step(original)
            )
            wrapped = cst.With([cst.WithItem(change.context)], block)
            before, statement = ([wrapped, *before], statement) if moved else (before, wrapped)
        if not before:
            return self._spaced(original, [statement.with_changes(leading_lines=above), *after])
        # New code belongs to the cell of the statement that it is for.
        marks = (n for n, line in enumerate(above, 1) if notebook_copy.CELL_MARK in code_of(line))
        count = len(above) if change.shares_comments else max(marks, default=0)
        first = before[0].with_changes(leading_lines=[*above[:count], *before[0].leading_lines])
        statement = statement.with_changes(leading_lines=above[count:])
        return self._spaced(original, [first, *before[1:], statement, *after])

    def _spaced(self, original: Statement, statements: list[Statement]) -> list[Statement]:
        """Add the usual blank lines around a new definition, and after the imports."""
        block: Any = self._syntax.parent(original)
        gap = [BLANK_LINE] * (2 if block is self._syntax.module else 1)
        earlier = block.body[: block.body.index(original)][-1:]
        spaced = []
        for previous, statement in zip(
            [*(earlier or [None]), *statements], statements, strict=False
        ):
            lines, is_first = list(statement.leading_lines), statement is statements[0]
            starts_a_cell = any(notebook_copy.CELL_MARK in code_of(line) for line in lines)
            comments = list(itertools.dropwhile(lambda line: not line.comment, lines))
            if previous is None or starts_a_cell:
                pass
            elif _is_definition(statement) or (_is_definition(previous) and not is_first):
                lines = [*gap, *comments]
            elif not is_first and _is_import(previous) and not _is_import(statement):
                lines = [BLANK_LINE, *comments]
            spaced.append(statement.with_changes(leading_lines=lines))
        return spaced
