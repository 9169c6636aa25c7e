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
    """As Python does, which takes no form feed for a line's end."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def last_name(value: cst.CSTNode) -> str:
    """`workers`, for `workers`, `args.workers` or `config["workers"]`."""
    match value:
        case cst.Name(value=name) | cst.Attribute(attr=cst.Name(value=name)):
            return name
        case cst.Subscript(slice=[cst.SubscriptElement(slice=cst.Index(value=key))]):
            return key.raw_value if isinstance(key, cst.SimpleString) else ""
    return ""


def called_name(call: cst.Call) -> str:
    return last_name(call.func)


def keyword_of(call: cst.Call, name: str) -> cst.Arg | None:
    return next((each for each in call.args if each.keyword and each.keyword.value == name), None)


def positional(call: cst.Call) -> list[cst.Arg]:
    return [each for each in call.args if not each.keyword and each.star != "**"]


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
    """It never changes, so that all plans can share it."""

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
        #: For each line here, its number when it runs, where no marks stand between the cells.
        self._numbers = [0]
        for line in self.lines:
            self._numbers.append(self._numbers[-1] + (line != f"{notebook_copy.CELL_MARK}\n"))

    @functools.cached_property
    def printed(self) -> str:
        return self.module.code

    # Nodes

    def all(self, kind: type[Node], inside: cst.CSTNode | None = None) -> list[Node]:
        found = (each for each in self._by_type.get(kind, ()) if isinstance(each, kind))
        return [n for n in found if inside is None or n is inside or inside in self.ancestors(n)]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """From the inside out."""
        while node in self._parents:
            yield (node := self._parents[node])

    def enclosing(self, node: cst.CSTNode, kind: type[Node]) -> Node | None:
        return next((each for each in self.ancestors(node) if isinstance(each, kind)), None)

    def start(self, node: cst.CSTNode) -> tuple[int, int]:
        start = self._positions[node].start
        return self._numbers[start.line], start.column

    def line(self, node: cst.CSTNode) -> int:
        return self.start(node)[0]

    def end_line(self, node: cst.CSTNode) -> int:
        return self._numbers[self._positions[node].end.line]

    def _end_column(self, node: cst.CSTNode) -> int:
        """Python counts bytes of UTF-8, and LibCST characters."""
        end = self._positions[node].end
        return len(self.lines[end.line - 1][: end.column].encode())

    def call_at(self, site: Site, name: str = "") -> cst.Call | None:
        """Before Python 3.11 a site has only a line, and `name` tells its calls apart."""
        if site.end_column is not None:
            found = [call for call in self.all(cst.Call) if self.end_line(call) == site.end_line]
            found = [call for call in found if self._end_column(call) == site.end_column]
        else:
            found = [call for call in self.all(cst.Call) if self.line(call) == site.line]
            found = [call for call in found if called_name(call) == name] or found
        return found[0] if len(found) == 1 else None

    def statement_at(self, site: Site) -> cst.SimpleStatementLine | None:
        if site.end_column is not None:
            call = self.call_at(site)
            return self.statement_of(call) if call else None
        calls = (call for call in self.all(cst.Call) if self.line(call) == site.line)
        found = {self.statement_of(call) for call in calls}
        return found.pop() if len(found) == 1 else None

    def statement_of(self, node: cst.CSTNode) -> cst.SimpleStatementLine | None:
        """The simple statement around a node, if it has its lines to itself."""
        for each in self.ancestors(node):
            if isinstance(each, cst.SimpleStatementLine):
                return each if len(each.body) == 1 and isinstance(each.body[0], _SIMPLE) else None
            if isinstance(each, cst.Lambda | cst.BaseSuite | cst.BaseStatement):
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
        found = collections.defaultdict(list)
        for access in (each for scope in set(self._scopes.values()) for each in scope.accesses):
            if isinstance(access.node, cst.Name):
                found[access.node.value].append(access)
        return found

    def scope(self, node: cst.CSTNode) -> metadata.Scope:
        return next(self._scopes[n] for n in (node, *self.ancestors(node)) if n in self._scopes)

    def bindings(self, name: str, at: cst.CSTNode) -> list[metadata.Assignment]:
        """All that bind the variable which this name means at that node."""
        return [each for each in self.scope(at)[name] if isinstance(each, metadata.Assignment)]

    def uses(self, binding: metadata.Assignment) -> list[cst.CSTNode]:
        reads = self._reads.get(binding.name, ())
        return [each.node for each in reads if binding in each.scope[binding.name]]

    def assigned_value(self, binding: metadata.Assignment) -> cst.BaseExpression | None:
        """For `name = value`, with no other target."""
        parent = self.parent(binding.node)
        if isinstance(parent, cst.AnnAssign):
            return parent.value
        assign = self.parent(parent) if isinstance(parent, cst.AssignTarget) else None
        return assign.value if isinstance(assign, cst.Assign) and len(assign.targets) == 1 else None

    def values_of(self, name: cst.Name) -> list[cst.BaseExpression]:
        return list(filter(None, map(self.assigned_value, self.bindings(name.value, name))))

    def is_free(self, name: str, at: cst.CSTNode) -> bool:
        """Whether binding it at that node would hide or overwrite nothing."""
        # A name that is read and never bound may come from `import *`.
        is_unbound = any(not each.scope[name] for each in self._reads.get(name, ()))
        return name not in self.scope(at) and not is_unbound

    def full_names(self, node: cst.CSTNode) -> set[str]:
        """`torch.backends.cudnn.benchmark` for `cudnn.benchmark`, by the file's imports."""
        return {each.name for each in self.scope(node).get_qualified_names_for(node)}


@functools.lru_cache(maxsize=64)
def _parse(path: Path, raw: bytes) -> Syntax | None:
    try:
        return Syntax(path, raw)
    except (OSError, SyntaxError, ValueError, RecursionError, cst.ParserSyntaxError):
        return None


def read_syntax(path: Path) -> Syntax | None:
    """None for a file that cannot be edited. Parsing is slow, so each content is parsed once."""
    most = notebook.MAX_BYTES if path.suffix == notebook.SUFFIX else MAX_SOURCE_BYTES
    try:
        return _parse(path, path.read_bytes()) if path.stat().st_size <= most else None
    except OSError:
        return None
