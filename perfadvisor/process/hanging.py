"""Finds where a worker hangs, by asking its processes for their stack traces."""

import contextlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from perfadvisor.protocol import STACKS_FILE, STACKS_SIGNAL, Fault
from perfadvisor.worker.process import has_signal, is_user_file

_MAX_STACKS, _ANSWER_SECONDS = 32, 0.5
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
#: A stack frame's file, line and function.
Frame = tuple[str, str, str]


def _stacks(processes: Iterable[psutil.Process], file: Path) -> list[list[Frame]]:
    """Return the stack of each process that answers, innermost frame first."""
    stacks: list[list[Frame]] = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):  # the process may have ended
            has_handler = has_signal(process.pid, b"SigCgt", STACKS_SIGNAL)
            if has_handler and process.status() != "stopped" and len(stacks) < _MAX_STACKS:
                offset, deadline = file.stat().st_size, time.monotonic() + _ANSWER_SECONDS
                process.send_signal(STACKS_SIGNAL)
                while file.stat().st_size == offset and time.monotonic() < deadline:
                    time.sleep(0.01)
                time.sleep(0.05)  # let it write the rest of the trace
                stacks.append(_FRAME.findall(file.read_bytes()[offset:].decode(errors="replace")))
    return stacks


def _blame_plugin(stack: list[Frame]) -> str | None:
    """Return a message that blames a plugin, if the stack is inside its hook or its import."""
    for depth, (file, line, function) in enumerate(stack):
        if function.startswith("perfadvisor_"):
            return f"the plugin {Path(file).stem} hung in {function} ({Path(file).name}:{line})"
        if function == "_import" and file.endswith("worker/plugin.py"):
            imports = [frame for frame in stack[:depth] if frame[2] == "<module>"]
            if imports:
                plugin, at = Path(imports[-1][0]), imports[-1][1]
                return f"the plugin {plugin.stem} hung in its import ({plugin.name}:{at})"
    return None


def where_it_hangs(processes: Iterable[psutil.Process], folder: Path) -> Fault | None:
    """Return a fatal fault if a plugin hangs. Otherwise return just the user's line, if known."""
    stacks = _stacks(processes, folder / STACKS_FILE)
    if blame := next(filter(None, map(_blame_plugin, stacks)), None):
        return Fault("hung", blame)
    user_lines = (
        f"{Path(f).name}:{line}" for stack in stacks for f, line, _ in stack if is_user_file(f)
    )
    return Fault("hung", place, is_fatal=False) if (place := next(user_lines, None)) else None
