"""Finds the Python process that a command trains in, from the notes of the command's first run."""

import ast
import contextlib
import os
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from perfadvisor.worker.process import PINNED_ALLOCATOR

#: Variables with these prefixes are read only when a process starts, so a fork server cannot adopt
#: them from a launcher.
_STARTUP_PREFIXES = ("LD_", "MALLOC_", "GLIBC_", "PYTHON")
#: perfadvisor sets these in every measured run.
_SET_BY_PERFADVISOR = ("PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONHASHSEED")


def command_line(notes: Path) -> list[str] | None:
    """Return the command line in the notes, or None if the process has not written it yet."""
    with contextlib.suppress(OSError, SyntaxError), notes.open() as lines:
        return list(ast.literal_eval(lines.readline())[0])
    return None


def _runs_same_script(command: Sequence[str], words: Sequence[str]) -> bool:
    """Whether the script and arguments in an interpreter's `words` are the command's last words."""
    script, *arguments = list(dropwhile(lambda word: word == "-u", words[1:])) or [""]
    command_script, *command_arguments = command[-len(arguments) - 1 :]
    return command_arguments == arguments and Path(command_script).name == Path(script).name


def _startup_variables(variables: dict[str, str]) -> dict[str, str]:
    """Return the variables that are read at start-up, except those that perfadvisor sets."""
    pinned = {name: str(value) for name, (_, value) in PINNED_ALLOCATOR.items()}
    return {
        name: value
        for name, value in variables.items()
        if name.startswith(_STARTUP_PREFIXES)
        and name not in _SET_BY_PERFADVISOR
        and pinned.get(name) != value
    }


def behind_a_launcher(
    folder: Path, command: Sequence[str], python_path: str
) -> tuple[list[str], Path] | None:
    """Return the command line and the notes of the interpreter that a launcher started.

    Return None if the launcher changed more than ordinary environment variables, since a fork
    server could not reproduce that.
    """
    for notes in sorted(folder.iterdir(), reverse=True):  # a launcher starts before its script
        # Notes that are still being written do not parse, and are skipped.
        with contextlib.suppress(SyntaxError), notes.open() as lines:
            words, started_in, cores = ast.literal_eval(lines.readline())
            if _runs_same_script(command, words):
                variables = ast.literal_eval(lines.readline())[2]
                is_reproducible = (
                    (started_in, cores) == (str(Path.cwd()), sorted(os.sched_getaffinity(0)))
                    and variables.get("PYTHONPATH") == python_path
                    and _startup_variables(variables) == _startup_variables(dict(os.environ))
                )
                return (words, notes) if is_reproducible else None
    return None
