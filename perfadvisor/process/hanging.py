"""Asks a silent worker's processes where they are."""

import contextlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from perfadvisor.protocol import STACKS_FILE, STACKS_SIGNAL, Fault
from perfadvisor.worker.process import has_signal, is_user_file

_MOST_ASKED, _ANSWER_SECONDS = 32, 0.5
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
#: Its file, line and function.
Frame = tuple[str, str, str]


def _stacks(processes: Iterable[psutil.Process], file: Path) -> list[list[Frame]]:
    """Each from its innermost frame outwards."""
    stacks: list[list[Frame]] = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            listens = has_signal(process.pid, b"SigCgt", STACKS_SIGNAL)
            if listens and process.status() != "stopped" and len(stacks) < _MOST_ASKED:
                before, until = file.stat().st_size, time.monotonic() + _ANSWER_SECONDS
                process.send_signal(STACKS_SIGNAL)
                while file.stat().st_size == before and time.monotonic() < until:
                    time.sleep(0.01)
                time.sleep(0.05)  # for the rest of its lines
                stacks.append(_FRAME.findall(file.read_bytes()[before:].decode(errors="replace")))
    return stacks


def _in_a_plugin(stack: list[Frame]) -> str | None:
    for place, (file, line, function) in enumerate(stack):
        if function.startswith("perfadvisor_"):
            return f"the plugin {Path(file).stem} hung in {function} ({Path(file).name}:{line})"
        if function == "_import" and file.endswith("worker/plugin.py"):
            files = [each for each in stack[:place] if each[2] == "<module>"]
            for own, at, _ in files[-1:]:
                return f"the plugin {Path(own).stem} hung in its import ({Path(own).name}:{at})"
    return None


def where_it_hangs(processes: Iterable[psutil.Process], folder: Path) -> Fault | None:
    """A plugin's doing is fatal. Of anything else, it says only the user's own line."""
    stacks = _stacks(processes, folder / STACKS_FILE)
    if blame := next(filter(None, map(_in_a_plugin, stacks)), None):
        return Fault("hung", blame)
    own = (f"{Path(f).name}:{line}" for stack in stacks for f, line, _ in stack if is_user_file(f))
    return Fault("hung", place, is_fatal=False) if (place := next(own, None)) else None
