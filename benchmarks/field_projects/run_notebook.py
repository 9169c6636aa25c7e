"""Runs every cell of a notebook in IPython, and carries on past errors as its reader would.

    run_notebook.py NOTEBOOK ORIGINAL [CELL...]

The exit code is 1 if a cell fails other than the CELLs of ORIGINAL, counted from 1 among all
cells. NOTEBOOK may be an edited copy of ORIGINAL, with cells added.
"""

import difflib
import json
import sys
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


def code_cells(path: Path) -> dict[int, str]:
    cells = enumerate(json.loads(path.read_bytes())["cells"], 1)
    return {n: "".join(cell["source"]) for n, cell in cells if cell["cell_type"] == "code"}


def original_numbers(cells: dict[int, str], original: dict[int, str]) -> dict[int, int]:
    """For each cell that was kept or edited, its number in the original."""
    ours, theirs, numbers = list(cells), list(original), {}
    matcher = difflib.SequenceMatcher(None, [*cells.values()], [*original.values()], autojunk=False)
    for _, start, end, their_start, their_end in matcher.get_opcodes():
        numbers.update(zip(ours[start:end], theirs[their_start:their_end], strict=False))
    return numbers


def main() -> None:
    notebook, original, *may_fail = sys.argv[1:]
    cells = code_cells(Path(notebook))
    numbers = original_numbers(cells, code_cells(Path(original)))
    sys.path[0] = str(Path.cwd())
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, colors="nocolor", xmode="Plain")
    failed = [number for number, code in cells.items() if not shell.run_cell(code).success]
    unexpected = [number for number in failed if str(numbers.get(number)) not in may_fail]
    print(f"Cells that failed: {failed}. Not on purpose: {unexpected}.")
    sys.exit(bool(unexpected))


if __name__ == "__main__":
    main()
