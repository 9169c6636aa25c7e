"""Reads a notebook as Python, and runs it: `python -m perfadvisor.worker.notebook FILE`.

Its code cells count as one file, with their lines numbered straight through.
"""

from __future__ import annotations

import ast
import builtins
import json
import linecache
import os
import re
import sys
import types
import warnings
from dataclasses import dataclass
from pathlib import Path

SUFFIX = ".ipynb"
MAX_BYTES = 256 * 2**20
_MOST_MAGICS = 200
_MAGIC = re.compile(r"(\s*)(?:([\w, .]+)=\s*)?([%!].*|\?.*|[\w.]+\?\??)\s*")
#: These cell magics run their cell as Python.
_PYTHON_CELL = re.compile(r"%%(time|capture|prun|memit)\b")


@dataclass
class Cell:
    #: Among all cells, from 1.
    number: int
    #: How many lines of code the cells before it have.
    offset: int
    written: list[str]
    #: Line for line the same, as Python.
    code: list[str]
    #: Shell commands and magics that are not run.
    skipped: int = 0


def _as_python(indent: str, target: str | None, magic: str) -> str | None:
    name, _, rest = magic.partition(" ")
    if name == "%time":
        return f"{indent}{target + '= ' if target else ''}{rest}"
    if name == "%cd" and rest:
        return f"{indent}__import__('os').chdir({rest.strip().strip(chr(34) + chr(39))!r})"
    if (
        name in ("%env", "%set_env")
        and len(pair := re.split(r"\s*=\s*|\s+", rest.strip(), maxsplit=1)) == 2
    ):
        return f"{indent}__import__('os').environ[{pair[0]!r}] = {pair[1]!r}"
    return None


def _translate(cell: Cell) -> None:
    """Only a line that Python refuses can be a magic: one in a string or a formula stays."""
    code = cell.code
    first = next((line.strip() for line in code if line.strip()), "")
    if first.startswith("%%") and not _PYTHON_CELL.match(first):
        code[:], cell.skipped = [""] * len(code), 1
    for _ in range(_MOST_MAGICS):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                ast.parse("\n".join(code))
            return
        except SyntaxError as error:
            at = min(error.lineno or 1, len(code)) - 1
            if not (found := _MAGIC.fullmatch(code[at])):
                raise ValueError(f"cell {cell.number}, line {at + 1}: {error.msg}") from None
        python = _as_python(*found.groups())
        cell.skipped += not (python or _PYTHON_CELL.match(found[3]))
        code[at] = python or found[1] + (f"{found[2]}= []" if found[2] else "pass")
        while cell.written[at].endswith("\\") and at + 1 < len(code):
            code[at := at + 1] = ""


def read_cells(path: Path) -> list[Cell]:
    """Raises OSError, or a ValueError that says what is wrong."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB; clear its outputs")
    cells, offset = [], 0
    try:
        for number, each in enumerate(json.loads(path.read_bytes())["cells"], 1):
            if each["cell_type"] == "code":
                lines = re.split(r"\r\n|\r|\n", "".join(each["source"]))
                cells.append(Cell(number, offset, lines, list(lines)))
                offset += len(lines)
    except (KeyError, TypeError, RecursionError, ValueError):
        raise ValueError("it is not a whole notebook of format 4") from None
    for cell in cells:
        _translate(cell)
    return cells


def as_script(cells: list[Cell]) -> str:
    return "".join(f"{line}\n" for cell in cells for line in cell.code)


def run(path: Path) -> None:
    cells, name = read_cells(path), str(path)
    # With no time of change, tracebacks and `inspect` never read the JSON in its place.
    linecache.cache[name] = (0, None, as_script(cells).splitlines(True), name)
    os.chdir(path.parent)
    os.environ["MPLBACKEND"] = "Agg"  # no window may wait to be closed
    sys.argv[:], sys.path[0] = [name, *sys.argv[2:]], str(path.parent)
    vars(builtins).setdefault("display", print)
    vars(builtins).setdefault("get_ipython", lambda: None)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    for cell in cells:
        source = "\n" * cell.offset + "\n".join(cell.code)
        exec(compile(source, name, "exec", dont_inherit=True), vars(main))


if __name__ == "__main__":
    run(Path(sys.argv[1]).resolve())
