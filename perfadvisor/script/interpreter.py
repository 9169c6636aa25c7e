"""Finds the Python process that a command trains in, from the notes of the command's first run."""

import ast
import contextlib
import os
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from perfadvisor.worker.process import PINNED_ALLOCATOR

#: These act only when a process starts, so a template cannot take them over from a launcher.
_READ_AT_THE_START = ("LD_", "MALLOC_", "GLIBC_", "PYTHON")
#: perfadvisor sets these in every measured run.
_OURS = ("PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONHASHSEED")


def command_line(notes: Path) -> list[str] | None:
    """None if the process has not written it yet."""
    with contextlib.suppress(OSError, SyntaxError), notes.open() as lines:
        return list(ast.literal_eval(lines.readline())[0])
    return None


def _ends_as(command: Sequence[str], words: Sequence[str]) -> bool:
    """Whether the script and arguments in an interpreter's `words` are the command's last words."""
    script, *arguments = [*dropwhile("-u".__eq__, words[1:])] or [""]
    own, *given = command[-len(arguments) - 1 :]
    return given == arguments and Path(own).name == Path(script).name


def _at_the_start(variables: dict[str, str]) -> dict[str, str]:
    pinned = {name: str(value) for name, (_, value) in PINNED_ALLOCATOR.items()}
    return {
        name: value
        for name, value in variables.items()
        if name.startswith(_READ_AT_THE_START) and name not in _OURS and pinned.get(name) != value
    }


def behind_a_launcher(
    folder: Path, command: Sequence[str], python_path: str
) -> tuple[list[str], Path] | None:
    """The interpreter's command line and its notes, if the launcher gave it only variables."""
    for notes in sorted(folder.iterdir(), reverse=True):  # a launcher starts before its script
        with contextlib.suppress(SyntaxError), notes.open() as lines:
            words, started_in, cores = ast.literal_eval(lines.readline())
            if _ends_as(command, words):
                variables = ast.literal_eval(lines.readline())[2]
                is_as_ours = (
                    (started_in, cores) == (str(Path.cwd()), sorted(os.sched_getaffinity(0)))
                    and variables.get("PYTHONPATH") == python_path
                    and _at_the_start(variables) == _at_the_start(dict(os.environ))
                )
                return (words, notes) if is_as_ours else None
    return None
