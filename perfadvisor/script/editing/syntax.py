"""A parsed Python file or notebook: where its nodes are, and what its names refer to."""

import collections
import functools
import io
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import libcst as cst
from libcst import metadata

from perfadvisor.protocol import Site
from perfadvisor.script.editing import notebook_copy
from perfadvisor.worker import notebook

MAX_SOURCE_BYTES = 2 * 2**20
_SIMPLE = (cst.Assign, cst.AnnAssign, cst.AugAssign, cst.Expr, cst.Return)
Node = TypeVar("Node", bound=cst.CSTNode)


def code_of(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def split_lines(text: str) -> list[str]:
    """Split lines as Python's parser does. Unlike `str.splitlines`, it ignores form feeds."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def last_name(value: cst.CSTNode) -> str:
    """Return `workers` for each of `workers`, `args.workers` and `config["workers"]`."""
    match value:
        case cst.Name(value=name) | cst.Attribute(attr=cst.Name(value=name)):
            return name
        case cst.Subscript(slice=[cst.SubscriptElement(slice=cst.Index(value=key))]):
            return key.raw_value if isinstance(key, cst.SimpleString) else ""
    return ""


def called_name(call: cst.Call) -> str:
    return last_name(call.func)


def keyword_of(call: cst.Call, name: str) -> cst.Arg | None:
    return next((arg for arg in call.args if arg.keyword and arg.keyword.value == name), None)


def positional(call: cst.Call) -> list[cst.Arg]:
    return [arg for arg in call.args if not arg.keyword and arg.star != "**"]


def is_literal(value: cst.CSTNode) -> bool:
    if isinstance(value, cst.UnaryOperation):
        return isinstance(value.expression, cst.BaseNumber)
    if isinstance(value, cst.Name):
        return value.value in ("True", "False", "None")
    return isinstance(value, cst.BaseNumber | cst.SimpleString)


class _Index(cst.CSTVisitor):
    def __init__(self) -> None:
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self.by_type: dict[type, list[cst.CSTNode]] = collections.defaultdict(list)
        self._open: list[cst.CSTNode] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        if self._open:
            self.parents[node] = self._open[-1]
        self._open.append(node)
        self.by_type[type(node)].append(node)
        return not isinstance(node, cst.BaseParenthesizableWhitespace)

    def on_leave(self, original_node: cst.CSTNode) -> None:
        self._open.pop()


class Syntax:
    """A parsed file. It never changes, so all plans can share it."""

    def __init__(self, path: Path, raw: bytes) -> None:
        self.path, self.raw = path, raw
        self.cells: list[notebook.Cell] | None = None
        if path.suffix == notebook.SUFFIX:
            self.cells, self.encoding = notebook.read_cells(path), "utf-8"
            self.text = notebook_copy.as_marked_script(self.cells)
        else:
            self.encoding = tokenize.detect_encoding(io.BytesIO(raw).readline)[0]
            self.text = raw.decode(self.encoding)
        if len(self.text) > MAX_SOURCE_BYTES:
            raise ValueError("too large to edit")
        self.module = cst.parse_module(self.text)
        self._wrapper = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._positions = self._wrapper.resolve(metadata.PositionProvider)
        self.module.visit(index := _Index())
        self._parents, self._by_type = index.parents, index.by_type
        self.lines = split_lines(self.text)
        #: Maps each line number here to its number at run time, when there are no cell marks.
        self._runtime_lines = [0]
        for line in self.lines:
            self._runtime_lines.append(
                self._runtime_lines[-1] + (line != f"{notebook_copy.CELL_MARK}\n")
            )

    @functools.cached_property
    def printed(self) -> str:
        return self.module.code

    # Nodes

    def all(self, kind: type[Node], inside: cst.CSTNode | None = None) -> list[Node]:
        nodes = (node for node in self._by_type.get(kind, ()) if isinstance(node, kind))
        return [n for n in nodes if inside is None or n is inside or inside in self.ancestors(n)]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """Yield the node's ancestors, innermost first."""
        while node in self._parents:
            yield (node := self._parents[node])

    def enclosing(self, node: cst.CSTNode, kind: type[Node]) -> Node | None:
        return next(
            (ancestor for ancestor in self.ancestors(node) if isinstance(ancestor, kind)), None
        )

    def start(self, node: cst.CSTNode) -> tuple[int, int]:
        start = self._positions[node].start
        return self._runtime_lines[start.line], start.column

    def line(self, node: cst.CSTNode) -> int:
        return self.start(node)[0]

    def end_line(self, node: cst.CSTNode) -> int:
        return self._runtime_lines[self._positions[node].end.line]

    def _end_column(self, node: cst.CSTNode) -> int:
        """Return the end column in UTF-8 bytes, as Python counts it. LibCST counts characters."""
        end = self._positions[node].end
        return len(self.lines[end.line - 1][: end.column].encode())

    def call_at(self, site: Site, name: str = "") -> cst.Call | None:
        """Return the one call at a site, or None if there is none or it is ambiguous.

        Before Python 3.11 a site has only a line, so `name` tells the calls on that line apart.
        """
        if site.end_column is not None:
            calls = [call for call in self.all(cst.Call) if self.end_line(call) == site.end_line]
            calls = [call for call in calls if self._end_column(call) == site.end_column]
        else:
            calls = [call for call in self.all(cst.Call) if self.line(call) == site.line]
            calls = [call for call in calls if called_name(call) == name] or calls
        return calls[0] if len(calls) == 1 else None

    def statement_at(self, site: Site) -> cst.SimpleStatementLine | None:
        if site.end_column is not None:
            call = self.call_at(site)
            return self.statement_of(call) if call else None
        calls = (call for call in self.all(cst.Call) if self.line(call) == site.line)
        statements = {self.statement_of(call) for call in calls}
        return statements.pop() if len(statements) == 1 else None

    def statement_of(self, node: cst.CSTNode) -> cst.SimpleStatementLine | None:
        """Return the simple statement around a node, unless it shares a line with another."""
        for ancestor in self.ancestors(node):
            if isinstance(ancestor, cst.SimpleStatementLine):
                return (
                    ancestor
                    if len(ancestor.body) == 1 and isinstance(ancestor.body[0], _SIMPLE)
                    else None
                )
            if isinstance(ancestor, cst.Lambda | cst.BaseSuite | cst.BaseStatement):
                break
        return None

    def indent_step(self, node: cst.CSTNode) -> str:
        block = self.enclosing(node, cst.IndentedBlock)
        return (block.indent if block else None) or self.module.default_indent

    # Names

    @functools.cached_property
    def _scopes(self) -> dict[cst.CSTNode, metadata.Scope]:
        resolved = self._wrapper.resolve(metadata.ScopeProvider)
        return {node: scope for node, scope in resolved.items() if scope is not None}

    @functools.cached_property
    def _reads(self) -> dict[str, list[metadata.Access]]:
        by_name = collections.defaultdict(list)
        for access in (read for scope in set(self._scopes.values()) for read in scope.accesses):
            if isinstance(access.node, cst.Name):
                by_name[access.node.value].append(access)
        return by_name

    def scope(self, node: cst.CSTNode) -> metadata.Scope:
        return next(self._scopes[n] for n in (node, *self.ancestors(node)) if n in self._scopes)

    def bindings(self, name: str, at: cst.CSTNode) -> list[metadata.Assignment]:
        """Return every assignment to the variable that this name refers to at that node."""
        return [
            binding for binding in self.scope(at)[name] if isinstance(binding, metadata.Assignment)
        ]

    def uses(self, binding: metadata.Assignment) -> list[cst.CSTNode]:
        reads = self._reads.get(binding.name, ())
        return [read.node for read in reads if binding in read.scope[binding.name]]

    def assigned_value(self, binding: metadata.Assignment) -> cst.BaseExpression | None:
        """Return the value if the binding has the form `name = value`, with no other target."""
        parent = self.parent(binding.node)
        if isinstance(parent, cst.AnnAssign):
            return parent.value
        assign = self.parent(parent) if isinstance(parent, cst.AssignTarget) else None
        return assign.value if isinstance(assign, cst.Assign) and len(assign.targets) == 1 else None

    def values_of(self, name: cst.Name) -> list[cst.BaseExpression]:
        return list(filter(None, map(self.assigned_value, self.bindings(name.value, name))))

    def is_free(self, name: str, at: cst.CSTNode) -> bool:
        """Whether the name can be bound at that node without hiding or overwriting anything."""
        # A name that is read and never bound may come from `import *`.
        is_unbound = any(not read.scope[name] for read in self._reads.get(name, ()))
        return name not in self.scope(at) and not is_unbound

    def full_names(self, node: cst.CSTNode) -> set[str]:
        """Resolve a name, such as `cudnn.benchmark`, to its full names by the file's imports."""
        return {qualified.name for qualified in self.scope(node).get_qualified_names_for(node)}


@functools.lru_cache(maxsize=64)
def _parse(path: Path, raw: bytes) -> Syntax | None:
    try:
        return Syntax(path, raw)
    except (OSError, SyntaxError, ValueError, RecursionError, cst.ParserSyntaxError):
        return None


def read_syntax(path: Path) -> Syntax | None:
    """Parse a file, or return None if it cannot be edited. Parsing is slow, so it is cached."""
    max_bytes = notebook.MAX_BYTES if path.suffix == notebook.SUFFIX else MAX_SOURCE_BYTES
    try:
        return _parse(path, path.read_bytes()) if path.stat().st_size <= max_bytes else None
    except OSError:
        return None
