"""Turns the edited code of a notebook back into a notebook, and finds a place for that copy."""

import difflib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from perfadvisor.worker import notebook

#: A comment that stands before each cell while the cells are edited as one file.
CELL_MARK = "# perfadvisor: a cell starts here"
_METADATA_KEY = "perfadvisor"
_TIMED = re.compile(r"\s*(?:[\w, .]+=\s*)?%?time\s")


def as_marked_script(cells: Sequence[notebook.Cell]) -> str:
    return "".join(f"{line}\n" for cell in cells for line in (CELL_MARK, *cell.code))


def _margin(cell: notebook.Cell) -> str:
    """Return the indentation that all lines of the cell share, which Jupyter ignores."""
    lines = [line for line in cell.written if line.strip()]
    return min((line[: len(line) - len(line.lstrip())] for line in lines), key=len, default="")


def _as_written(cell: notebook.Cell, edited: list[str]) -> Iterator[str]:
    """Yield the edited cell's lines. Unchanged ones are the originals, with their magics."""
    changes = difflib.SequenceMatcher(None, cell.code, edited, autojunk=False).get_opcodes()
    for kind, start, end, new_start, new_end in changes:
        if kind == "equal":
            yield from cell.written[start:end]
            continue
        lines = edited[new_start:new_end]
        for written, code in zip(cell.written[start:end], cell.code[start:end], strict=True):
            if lines and written.strip() != code.strip() and _TIMED.match(written):
                at = lines.index(difflib.get_close_matches(code, lines, 1, 0)[0])
                lines[at] = re.sub(r"^\s*", r"\g<0>%time ", lines[at])
        yield from (line and _margin(cell) + line for line in lines)


def edited_notebook(path: Path, raw: bytes, cells: Sequence[notebook.Cell], script: str) -> bytes:
    """Return the edited notebook. `script` is `as_marked_script(cells)` after its edits."""
    content = json.loads(raw)
    for cell, code in zip(cells, script.split(f"{CELL_MARK}\n")[1:], strict=True):
        if (lines := code.removesuffix("\n").split("\n")) == cell.code:
            continue
        stored = content["cells"][cell.number - 1]
        *ended, last = _as_written(cell, lines)
        source = [*(f"{line}\n" for line in ended), *filter(None, [last])]
        stored["source"] = "".join(source) if isinstance(stored["source"], str) else source
        # The outputs came from the code before the edit.
        stored["outputs"], stored["execution_count"] = [], None
    if not isinstance(content.get("metadata"), dict):
        content["metadata"] = {}
    content["metadata"][_METADATA_KEY] = {"edited_copy_of": path.name}
    indent = re.match(rb"[^{]*\{\r?\n( +)", raw)
    text = json.dumps(content, indent=len(indent[1]) if indent else 1, ensure_ascii=False)
    return f"{text}\n".encode(errors="backslashreplace")


def _may_write(path: Path, original: Path) -> bool:
    """Whether the path is unused, or holds an earlier edited copy of `original`."""
    if not (path.exists() or path.is_symlink()):
        return True
    try:
        if path.samefile(original) or not path.is_file():
            return False
        earlier = json.loads(path.read_bytes())["metadata"][_METADATA_KEY]
        return bool(earlier["edited_copy_of"] == original.name)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return False


def wanted_path(original: Path, patch_file: Path) -> Path:
    is_named = patch_file.suffix == notebook.SUFFIX
    return patch_file if is_named else original.with_suffix(f".optimized{notebook.SUFFIX}")


def free_path(original: Path, wanted: Path) -> Path:
    """Return `wanted`, or a numbered name if anything but an earlier copy is already there."""
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if _may_write(path, original))
