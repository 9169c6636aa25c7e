"""A worker's life as a process: its instructions, its children, its memory and its death."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import multiprocessing
import os
import re
import signal
import sys
import sysconfig
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

#: Names the worker's folder, which holds its instructions and any notes on its failure.
FOLDER_VARIABLE = "PERFADVISOR_WORKER"
#: Why the clock was stopped. A script may do other work between the two halves of an epoch's start.
EPOCH_START, FIRST_BATCH = "epoch_start", "first_batch"
#: The phase in which a rank waits for the others.
WAITING = "all_reduce"
#: Made when a failure note is sure to be fatal; a script may catch the errors behind the others.
CRASH_FILE = "crashed"
HEARTBEAT_FILE = "heartbeat"
_PR_SET_PDEATHSIG = 1
_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARY_FOLDERS = tuple(
    f"{folder}/"
    for folder in (sysconfig.get_path("stdlib"), _PACKAGE, _PACKAGE.with_name("plugins"))
)


def read_instructions() -> dict[str, Any]:
    path = Path(os.environ[FOLDER_VARIABLE], "instructions.json")
    instructions: dict[str, Any] = json.loads(path.read_bytes())
    return instructions


def profiler_attached() -> bool:
    return "NVTX_INJECTION64_PATH" in os.environ


def die_with_parent(*_: object) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def signal_children(number: signal.Signals) -> None:
    for child in multiprocessing.active_children():
        with contextlib.suppress(ProcessLookupError):
            if child.pid:
                os.kill(child.pid, number)


def move_to_core(seat: int) -> None:
    """Move this thread to the given one of its cores, and leave it free to move again."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[seat % len(cores)]])
    os.sched_setaffinity(0, cores)


def peak_resident_bytes() -> int:
    # Not getrusage: its peak is inherited from the process that started this one.
    match = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
    return int(match[1]) * 1024 if match else 0


@functools.cache
def is_users_file(filename: str) -> bool:
    return not (
        filename.startswith("<")
        or "-packages/" in filename
        or not Path(filename).exists()  # generated code, or a compiled extension's source
        or filename.startswith(_LIBRARY_FOLDERS)
        or os.path.realpath(filename).startswith(_LIBRARY_FOLDERS)
    )


def describe_error(error: BaseException) -> str:
    """One line: the error, and the user's line nearest to it."""
    if "exited unexpectedly" in str(error) and "killed by signal" in str(error.__cause__):
        return describe_error(error.__cause__ or error)  # only the cause names the signal
    lines = str(error).strip().splitlines() or [""]
    # A child process's error arrives as a whole traceback, with the cause at its end.
    message = lines[-1] if lines[0].startswith(("Caught ", "-- Process ")) else lines[0]
    text = f"{type(error).__name__}: {message[:400]}".rstrip(": ")
    stack = [*traceback.extract_stack(), *traceback.extract_tb(error.__traceback__)]
    frames = [frame for frame in stack if is_users_file(frame.filename)]
    return f"{text} ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else text


def describe_lost_peer(error: BaseException) -> str | None:
    """For an error that only says that another rank is gone, or never came."""
    from_gloo = isinstance(error, RuntimeError) and re.search(
        "gloo/transport|pair closure", str(error)
    )
    if from_gloo or type(error).__name__ in ("DistNetworkError", "DistStoreError"):
        said = re.sub(r"^\[[^\]]*\] ", "", str(error).strip()).split(". ")[0].splitlines()[0]
        return f"lost contact with another rank ({said[:200]})"
    return None


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hints = {
        signal.SIGKILL: ", which is how the system ends a process when memory runs out",
        signal.SIGSEGV: " (segmentation fault)",
        signal.SIGBUS: " (bus error: is /dev/shm full?)",
    }
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}{hints.get(-code, '')}"  # type: ignore[call-overload]


def first_failure_note(folder: Path) -> str | None:
    notes = sorted(folder.glob("failure-*"))
    return notes[0].read_text(errors="replace") if notes else None


def leave(gently: bool = True) -> NoReturn:
    """End this process now. A profiler saves its last events in an exit handler, so it gets one."""
    if gently and profiler_attached():
        sys.exit(0)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(0)


def leave_failure_note(cause: str, first: bool = False, fatal: bool = True) -> None:
    """Notes sort by time: the earliest is the cause, and later ones are its effects."""
    order = 0 if first else time.monotonic_ns()
    with contextlib.suppress(OSError):
        note = Path(os.environ[FOLDER_VARIABLE], f"failure-{order:020}-{os.getpid()}")
        note.write_text(cause, errors="backslashreplace")
        if fatal:
            note.with_name(CRASH_FILE).touch()
