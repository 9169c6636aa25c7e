"""Reads a notebook as Python, and runs it: `python -m perfadvisor.worker.notebook FILE`.

The code cells count as one file, whose lines are numbered consecutively across cells.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import functools
import importlib
import inspect
import json
import linecache
import os
import re
import runpy
import shlex
import sys
import textwrap
import types
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SUFFIX = ".ipynb"
MAX_BYTES = 256 * 2**20
_MAX_MAGICS = 200
_MAGIC = re.compile(r"(\s*)(?:([\w, .]+)=\s*)?([%!].*|\?.*|[\w.]+\?\??)\s*")
#: IPython also accepts these magics without their %.
_BARE_MAGIC = re.compile(r"(pip|conda|cd|ls|pwd|cat|cp|mv|rm|mkdir|env|run|time|matplotlib)( .*)?")
#: These cell magics run their cell as Python.
_PYTHON_CELL = re.compile(r"%%(time|capture|prun|memit)\b")
_RUN_MAGICS = ("%cd", "%env", "%set_env", "%run")


@dataclass
class Cell:
    #: The position among all cells, counted from 1.
    number: int
    #: The number of code lines in the cells before it.
    offset: int
    written: list[str]
    #: The lines of `written`, translated one for one into Python.
    code: list[str]
    #: The number of shell commands and magics that are not run.
    skipped: int = 0


def _as_python(indent: str, target: str | None, magic: str) -> str | None:
    name, _, rest = magic.partition(" ")
    if name == "%time":
        return f"{indent}{target + '= ' if target else ''}{rest}"
    if name in _RUN_MAGICS and rest.strip() and not target:
        return f"{indent}__magic__({name!r}, {rest!r})"
    return None


def _translate(cell: Cell) -> None:
    """Replace the cell's magics with Python, in place.

    Only a line that Python rejects can be a magic, so a % in a string or a formula is kept.
    """
    code = cell.code
    code[:] = textwrap.dedent("\n".join(code)).split("\n")
    at, first = next(((n, line) for n, line in enumerate(code) if line), (0, ""))
    if first.startswith("%%") and not _PYTHON_CELL.match(first):
        name, _, rest = first.partition(" ")
        text, code[:] = "\n".join(cell.written[at + 1 :]), [""] * len(code)
        if name == "%%writefile":
            code[at] = f"__magic__({name!r}, {rest!r}, {text!r})"
        cell.skipped = not code[at]
    elif sum(map(bool, code)) == 1 and _BARE_MAGIC.fullmatch(first) and " = " not in first:
        code[at] = f"%{first}"
    for _ in range(_MAX_MAGICS):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                ast.parse("\n".join(code))
            return
        except SyntaxError as error:
            at = min(error.lineno or 1, len(code)) - 1
            prefix = "%" if _BARE_MAGIC.fullmatch(code[at]) else ""
            if not (match := _MAGIC.fullmatch(prefix + code[at])):
                # Raise only when the cell runs, since a broken cell may come after the training.
                fault = f"cell {cell.number}, line {at + 1}: {error.msg}"
                code[:] = [f"raise SyntaxError({fault!r})", *[""] * (len(code) - 1)]
                return
        python = _as_python(*match.groups())
        cell.skipped += not (python or _PYTHON_CELL.match(match[3]))
        code[at] = python or match[1] + (f"{match[2]}= []" if match[2] else "pass")
        while cell.written[at].endswith("\\") and at + 1 < len(code):
            at += 1
            code[at] = ""


def read_cells(path: Path) -> list[Cell]:
    """Return the code cells. Raises OSError, or a ValueError that says what is wrong."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB; clear its outputs")
    cells, offset = [], 0
    try:
        for number, stored in enumerate(json.loads(path.read_bytes())["cells"], 1):
            if stored["cell_type"] == "code":
                lines = re.split(r"\r\n|\r|\n", "".join(stored["source"]))
                cells.append(Cell(number, offset, lines, list(lines)))
                offset += len(lines)
    except (KeyError, TypeError, RecursionError, ValueError):
        raise ValueError("it is not a valid notebook of format 4") from None
    for cell in cells:
        _translate(cell)
    return cells


def cell_at(cells: list[Cell], line: int) -> Cell:
    """Return the cell that holds `line`, which is numbered consecutively across cells."""
    return next((cell for cell in reversed(cells) if cell.offset < line), cells[0])


def as_script(cells: list[Cell]) -> str:
    return "".join(f"{line}\n" for cell in cells for line in cell.code)


def _magic(variables: dict[str, Any], name: str, arguments: str, text: str = "") -> None:
    def value(match: re.Match[str]) -> str:
        try:
            return str(eval(match[1] or match[2], variables))
        except (NameError, SyntaxError):
            return match[0]

    arguments = re.sub(r"\{([^{}]+)\}|\$(\w+)", value, arguments).strip()
    if name in ("%env", "%set_env"):
        key, *values = re.split(r"\s*=\s*|\s+", arguments, maxsplit=1)
        os.environ.update(dict(zip([key], values)))
        return
    words = shlex.split(arguments, comments=True)
    at = next(n for n, word in enumerate(words) if not word.startswith("-"))
    path = Path(" ".join(words[at:]) if name == "%cd" else words[at]).expanduser()
    if name == "%cd":
        os.chdir(path)
    elif name == "%run":
        saved_argv, sys.argv = sys.argv, words[at:]
        variables.update(runpy.run_path(str(path.resolve()), variables, "__main__"))
        sys.argv = saved_argv
    else:
        with path.open("a" if "-a" in words else "w", encoding="utf-8") as file:
            file.write(text + "\n")
        importlib.invalidate_caches()


def run(path: Path) -> None:
    cells, name = read_cells(path), str(path)
    # Without a modification time, tracebacks and `inspect` never reload the JSON file instead.
    linecache.cache[name] = (0, None, as_script(cells).splitlines(True), name)
    os.chdir(path.parent)
    os.environ["MPLBACKEND"] = "Agg"  # a plot window would wait to be closed
    sys.argv[:], sys.path[0] = [name, *sys.argv[2:]], str(path.parent)
    vars(builtins).setdefault("display", print)
    vars(builtins).setdefault("get_ipython", lambda: None)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(builtins)["__magic__"] = functools.partial(_magic, vars(main))
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    for cell in cells:
        source = "\n" * cell.offset + "\n".join(cell.code)
        code = compile(source, name, "exec", flags, dont_inherit=True)
        flags |= code.co_flags & __future__.annotations.compiler_flag
        if inspect.iscoroutine(result := eval(code, vars(main))):
            importlib.import_module("asyncio").run(result)  # imported late, since that is slow


if __name__ == "__main__":
    run(Path(sys.argv[1]).resolve())
