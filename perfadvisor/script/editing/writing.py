"""Writes a plan's edits: a patch for Python files, and an edited copy for a notebook."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.files import write_atomically
from perfadvisor.results.timing import Patch
from perfadvisor.script.editing import notebook_copy
from perfadvisor.script.editing.methods import EditPlan
from perfadvisor.script.staging import notebook_of
from perfadvisor.worker import notebook


def _write_copy(original: Path, content: bytes, patch_file: Path, warnings: list[str]) -> Path:
    wanted = notebook_copy.wanted_path(original, patch_file)
    path = notebook_copy.free_path(original, wanted)
    write_atomically(path, content)
    if path != wanted:
        warnings.append(f"{wanted} is not an earlier copy of {original}, so {path} was written.")
    if path.resolve().parent != original.resolve().parent:
        warnings.append(
            f"{path} is in another folder than {original}. A notebook runs in its own folder, so "
            "move it there if it uses relative paths or imports files beside it."
        )
    return path


def _diff_path(patch_file: Path, diff: bytes) -> Path:
    """Return where to write the diff. A name that we derive never overwrites another file."""
    if patch_file.suffix != notebook.SUFFIX:
        return patch_file
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (patch_file.with_name(f"{patch_file.stem}{suffix}.patch") for suffix in suffixes)
    return next(p for p in paths if not p.exists() or (p.is_file() and p.read_bytes() == diff))


def write_edits(plan: EditPlan, patch_file: Path, warnings: list[str]) -> Patch | None:
    """Write the patch and the notebook's copy. Return None if the plan changes no file."""
    original, copy = notebook_of(plan.command), None
    if original and (content := plan.editor.changed_files().get(str(original.resolve()))):
        copy = str(_write_copy(original, content, patch_file, warnings))
    if diff := plan.editor.diff():
        write_atomically(path := _diff_path(patch_file, diff), diff)
        return Patch(file=str(path), notebook=copy)
    return Patch(file=copy, notebook=copy) if copy else None


def with_notebook_copy(command: Sequence[str], patch: Patch | None) -> list[str]:
    """Return the command with its notebook replaced by the edited copy."""
    words = list(command)
    if patch and patch.notebook:
        words[list(map(Path, words)).index(notebook_of(command) or Path())] = patch.notebook
    return words
