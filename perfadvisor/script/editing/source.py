"""Small changes to a Python file that leave the rest of it, byte for byte, as it was."""

import ast
import difflib
import io
import os
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perfadvisor.protocol import Site
from perfadvisor.worker import notebook

MAX_SOURCE_BYTES = 2 * 2**20
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def is_fixed(value: ast.expr) -> bool:
    """Whether replacing it takes nothing away from the script's user."""
    # A bare word that turns something on still gives what it promises, once that is always on.
    is_a_word = isinstance(value, ast.Compare) and ast.unparse(value).endswith(" in sys.argv")
    is_on_if_given = is_a_word and " not in " not in ast.unparse(value)
    return isinstance(value, ast.Constant) or is_on_if_given


def last_name(value: ast.expr) -> str:
    """`workers`, for `args.workers` or `config["workers"]`."""
    if isinstance(value, ast.Subscript) and isinstance(value.slice, ast.Constant):
        return str(value.slice.value)
    return getattr(value, "attr", None) or getattr(value, "id", "")


class Source:
    """Raises OSError, SyntaxError or ValueError for a file that cannot be edited."""

    def __init__(self, path: Path) -> None:
        if path.suffix == notebook.SUFFIX:
            self._raw = notebook.as_script(notebook.read_cells(path)).encode()
        elif path.stat().st_size > MAX_SOURCE_BYTES:
            raise ValueError("too large to edit")
        else:
            self._raw = path.read_bytes()
        self._encoding = tokenize.detect_encoding(io.BytesIO(self._raw).readline)[0]
        self._text = self._raw.decode(self._encoding)
        self._tree = ast.parse(self._text)
        self._lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", self._text)
        self._newline = "\r\n" if "\r\n" in self._text else "\n"
        self._parents = {
            c: node for node in ast.walk(self._tree) for c in ast.iter_child_nodes(node)
        }
        self._splices: dict[tuple[int, int, str], None] = {}
        self._keywords: dict[ast.Call, dict[str, str]] = {}
        self._wrapped: set[ast.stmt] = set()

    # Finding

    def calls(self) -> Iterator[ast.Call]:
        return (node for node in ast.walk(self._tree) if isinstance(node, ast.Call))

    def call_at(self, site: Site) -> ast.Call | None:
        end = (site.end_line, site.end_column)
        exact = [call for call in self.calls() if (call.end_lineno, call.end_col_offset) == end]
        found = exact or [call for call in self.calls() if call.lineno == site.line]
        return found[0] if len(found) == 1 else None

    def statement_of(self, node: ast.AST) -> ast.stmt | None:
        """The simple statement around a node, if it has its lines to itself."""
        while not isinstance(node, ast.stmt):
            if isinstance(node, ast.Lambda):
                return None
            node = self._parents[node]
        start, end = self._span(node)
        before = self._text[self._offset(node.lineno) : start]
        after = self._text[end : self._offset((node.end_lineno or 0) + 1)].strip()
        alone = not before.strip() and (not after or after.startswith("#"))
        return node if isinstance(node, _SIMPLE) and alone else None

    def assignments_to(self, target: str) -> list[ast.Assign]:
        """Also through an import such as `cudnn` for `torch.backends.cudnn`."""
        assignments = (node for node in ast.walk(self._tree) if isinstance(node, ast.Assign))
        named = ((node, ast.unparse(node.targets[0])) for node in assignments)
        return [node for node, name in named if "." in name and f".{target}".endswith(f".{name}")]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """From the inside out."""
        while node in self._parents:
            yield (node := self._parents[node])

    def _names(self, name: str) -> list[ast.Name]:
        return [n for n in ast.walk(self._tree) if isinstance(n, ast.Name) and n.id == name]

    def values_of(self, name: str) -> list[ast.expr]:
        """All that is assigned to a variable of this name."""
        stores = (self._parents[n] for n in self._names(name) if isinstance(n.ctx, ast.Store))
        return [each.value for each in stores if isinstance(each, ast.Assign)]

    def constant_behind(self, keyword: ast.keyword) -> ast.expr | None:
        """The `4` of `WORKERS = 4`, if that variable is good for nothing but this keyword."""
        if not isinstance(keyword.value, ast.Name):
            return None
        values, uses = self.values_of(keyword.value.id), self._names(keyword.value.id)
        others = [use for use in uses if getattr(self._parents[use], "arg", None) != keyword.arg]
        return values[0] if len(values) == len(others) == 1 and is_fixed(values[0]) else None

    def unused_name(self, *choices: str) -> str | None:
        return next((name for name in choices if not re.search(rf"\b{name}\b", self._text)), None)

    def last_import(self) -> ast.stmt | None:
        """The last of the imports at the top."""
        last = None
        for node in self._tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                last = node
            elif last:
                break
        return last

    def starts_with(self, assignment: ast.Assign | ast.AnnAssign, call: ast.Call) -> bool:
        """True for `Net().to(device)`, and not for `DDP(Net())`."""
        return self._span(assignment.value)[0] == self._span(call)[0]

    def text_of(self, node: Any) -> str:
        return self._text[slice(*self._span(node))]

    # Changing

    def replace(self, node: Any, text: str) -> None:
        self._splices[(*self._span(node), text)] = None

    def append(self, node: Any, text: str) -> None:
        end = self._span(node)[1]
        self._splices[end, end, text] = None

    def insert_after(self, statement: ast.stmt, code: str) -> None:
        position = self._offset((statement.end_lineno or 0) + 1)
        start = "" if self._text[:position].endswith(("\n", "\r")) else self._newline
        lines = (self._indent(statement) + line + self._newline for line in code.split("\n"))
        text = "".join(lines).replace("\t", self.step(statement))
        self._splices[position, position, start + text] = None

    def wrap(self, statement: ast.stmt, context: str) -> bool:
        if statement in self._wrapped:
            return True
        lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
        if len(lines) > 1 and re.search("'''|\"\"\"", self.text_of(statement)):
            return False  # indenting would change the string
        self._wrapped.add(statement)
        indent, step = self._indent(statement), self.step(statement)
        for number in lines:
            opening = f"{indent}with {context}:{self._newline}" if number == lines[0] else ""
            self._splices[self._offset(number), self._offset(number), opening + step] = None
        return True

    def insert_block(self, statement: ast.stmt, opening: str, body: str, after: list[str]) -> None:
        """Just before `statement`."""
        lines, start = [opening, self.step(statement) + body, *after], self._span(statement)[0]
        text = "".join(line + self._newline + self._indent(statement) for line in lines)
        self._splices[start, start, text] = None

    def set_keyword(self, call: ast.Call, name: str, value: str) -> None:
        self._keywords.setdefault(call, {})[name] = value

    def import_torch(self) -> bool:
        imported = (a for n in self._tree.body if isinstance(n, ast.Import) for a in n.names)
        if any((each.asname or each.name.partition(".")[0]) == "torch" for each in imported):
            return True
        if last := self.last_import():
            self.insert_after(last, "import torch")
        return last is not None

    # The result

    def changed(self) -> bytes:
        for call, keywords in self._keywords.items():
            self._splice_keywords(call, dict(keywords))
        # At one place, whole new lines go before the indent of the line that was there.
        splices = sorted(self._splices, key=lambda s: (s[0], s[1], not s[2].endswith("\n")))
        pieces, position = [], 0
        for start, end, text in splices:
            if start >= position:  # else it is within a call that has been moved
                pieces += [self._text[position:start], text]
                position = end
        return "".join([*pieces, self._text[position:]]).encode(self._encoding)

    def diff(self, name: str) -> bytes:
        before, after = (io.BytesIO(each).readlines() for each in (self._raw, self.changed()))
        # `patch` needs a tab after a name with spaces.
        old, new = (os.fsencode(f"{side}/{name}") + b"\t" * (" " in name) for side in "ab")
        lines = difflib.diff_bytes(difflib.unified_diff, before, after, old, new)
        unended = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith(b"\n") else line + unended for line in lines)

    def _splice_keywords(self, call: ast.Call, keywords: dict[str, str]) -> None:
        for keyword in call.keywords:
            if keyword.arg in keywords:
                self.replace(keyword.value, keywords.pop(keyword.arg))
        unpacked = [keyword.value for keyword in call.keywords if keyword.arg is None]
        if keywords and unpacked:  # the dictionary may hold the same keyword
            entries = [f"**{self.text_of(unpacked[-1])}"]
            for name, value in keywords.items():
                # What the dictionary has from elsewhere must still win.
                entries.insert(len(entries) * self._is_fixed_entry(name), f'"{name}": {value}')
            self.replace(unpacked[-1], f"{{{', '.join(entries)}}}")
        elif keywords:
            added = [f"{name}={value}" for name, value in keywords.items()]
            arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
            close = self._span(call)[1] - 1
            last = max((self._span(each)[1] for each in arguments), default=close)
            # The last argument may stand in brackets of its own.
            tail = re.sub(
                r"#[^\r\n]*", lambda comment: " " * len(comment[0]), self._text[last:close]
            )
            last += tail.rfind(")") + 1
            line = max((each.end_lineno or 0 for each in arguments), default=0)
            own = [each for each in arguments if each.end_lineno == line]
            indent = self._text[self._offset(own[0].lineno) : self._span(own[0])[0]] if own else ""
            rest = self._text[last : self._offset(line + 1)]
            if len(own) == 1 and not indent.strip() and re.match(r",\s*(#|$)", rest):
                # One argument to a line, as formatters write a long call.
                at = self._offset(line + 1)
                self._splices[
                    at, at, "".join(f"{indent}{each},{self._newline}" for each in added)
                ] = None
            else:
                self._splices[last, last, ", ".join([""] * bool(arguments) + added)] = None

    def _is_fixed_entry(self, name: str) -> bool:
        values = [k.value for call in self.calls() for k in call.keywords if k.arg == name]
        for node in (node for node in ast.walk(self._tree) if isinstance(node, ast.Dict)):
            pairs = zip(node.keys, node.values, strict=True)
            values += (value for key, value in pairs if getattr(key, "value", None) == name)
        return bool(values) and all(map(is_fixed, values))

    def step(self, statement: ast.stmt) -> str:
        return "\t" if "\t" in self._indent(statement) else "    "

    def _offset(self, line: int, column: int = 0) -> int:
        """Python counts columns in bytes of UTF-8."""
        before = sum(map(len, self._lines[: line - 1]))
        return before + (len(self._lines[line - 1].encode()[:column].decode()) if column else 0)

    def _span(self, node: Any) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(
            node.end_lineno, node.end_col_offset
        )

    def _indent(self, statement: ast.stmt) -> str:
        return self._text[self._offset(statement.lineno) : self._span(statement)[0]]
