"""Turns a file name and a line number, as Python reports them, into a location for the user."""

import functools
import linecache
import re
import sys
from pathlib import Path

from perfadvisor.findings import Where
from perfadvisor.worker import notebook

_MAX_TEXT_LENGTH = 200


def shown_path(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


@functools.cache
def _cells(file: str) -> list[notebook.Cell]:
    try:
        return notebook.read_cells(Path(file))
    except (OSError, ValueError):
        return []


def _running_cell(file: str) -> int | None:
    """Return the number of the running IPython cell that `file` stands for, if it is one."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    # IPython 7 has no `format_code_name`. The number is then in the file name, if anywhere.
    label = getattr(shell and shell.compile, "format_code_name", lambda _: None)(file)
    match = re.search(r"(?:In ?\[|<ipython-input-)(\d+)", label[1] if label else file)
    return int(match[1]) if match else None


def place(file: str, line: int, function: str = "") -> Where:
    if file.endswith(notebook.SUFFIX) and (cells := _cells(file)):
        cell = notebook.cell_at(cells, line)
        line -= cell.offset
        text = "".join(cell.written[line - 1 : line]).strip()
        return Where(shown_path(file), line, cell.number, function, text[:_MAX_TEXT_LENGTH])
    linecache.checkcache(file)
    text, number = linecache.getline(file, line).strip(), _running_cell(file)
    name = shown_path(str(Path(file).resolve()) if Path(file).is_absolute() else file)
    name = name if number is None else "this notebook"
    return Where(name, line, number, function, text[:_MAX_TEXT_LENGTH])
