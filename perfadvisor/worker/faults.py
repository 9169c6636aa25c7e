"""Why a worker failed: gives each error its kind, and leaves it for the coordinator to find.

torch says what went wrong only in words, so this is the one place that reads them.
"""

from __future__ import annotations

import contextlib
import os
import platform
import re
import signal
import sys
import time
import traceback
from pathlib import Path

from perfadvisor.protocol import FOLDER_VARIABLE, Fault, decode, encode
from perfadvisor.worker import notebook
from perfadvisor.worker.process import is_user_file

#: What perfadvisor itself needs, and so what a plugin may take for granted.
OUR_PYTHON, OUR_TORCH = (3, 11), (2, 11)
# The last two are a GPU in exclusive-process mode, and a port.
_NO_ROOM = (
    "out of memory|memoryerror|allocate memory|alloc_failed|busy or unavailable|already in use"
)
_NOT_IN_TORCH = r"^(AttributeError: module|ImportError: .* from|ModuleNotFoundError: .*) 'torch"
_SIGNALS: dict[int, str] = {
    signal.SIGKILL: "SIGKILL, which is how the system ends a process when memory runs out",
    signal.SIGSEGV: "SIGSEGV (segmentation fault)",
    signal.SIGBUS: "SIGBUS (bus error: is /dev/shm full?)",
}


def describe_error(error: BaseException) -> str:
    """One line: the error, and the user's line nearest to it."""
    if "exited unexpectedly" in str(error) and "killed by signal" in str(error.__cause__):
        return describe_error(error.__cause__ or error)  # only the cause names the signal
    lines = str(error).strip().splitlines() or [""]
    # A child process's error arrives as a whole traceback, with the cause at its end.
    message = lines[-1] if lines[0].startswith(("Caught ", "-- Process ")) else lines[0]
    text = f"{type(error).__name__}: {message[:400]}".rstrip(": ")
    stack = [*traceback.extract_stack(), *traceback.extract_tb(error.__traceback__)]
    frames = [frame for frame in stack if is_user_file(frame.filename)]
    return f"{text} ({_place(frames[-1].filename, frames[-1].lineno or 0)})" if frames else text


def _place(filename: str, line: int) -> str:
    if filename.endswith(notebook.SUFFIX):
        with contextlib.suppress(OSError, ValueError):
            cell = notebook.cell_at(notebook.read_cells(Path(filename)), line)
            return f"{Path(filename).name}, cell {cell.number}, line {line - cell.offset}"
    return f"{Path(filename).name}:{line}"


def why_too_new(error: BaseException) -> str | None:
    """For a plugin's error in an environment that is older than ours."""
    version = sys.modules["torch"].__version__
    if sys.version_info >= OUR_PYTHON and version >= OUR_TORCH:
        return None
    older = f"torch {version} and Python {platform.python_version()}"
    return f"it cannot run on the script's {older}: {describe_error(error)}"


def _is_in_a_hook(error: BaseException) -> bool:
    names = (frame.name for frame in traceback.extract_tb(error.__traceback__))
    return any(name.startswith("perfadvisor_") for name in names)


def fault_of(error: BaseException) -> Fault:
    text = describe_error(error)
    from_gloo = isinstance(error, RuntimeError) and re.search(
        "gloo/transport|pair closure", str(error)
    )
    if from_gloo or type(error).__name__ in ("DistNetworkError", "DistStoreError"):
        said = re.sub(r"^\[[^\]]*\] ", "", str(error).strip()).split(". ")[0].splitlines()[0]
        return Fault("lost_peer", f"lost contact with another rank ({said[:200]})")
    if re.match(_NOT_IN_TORCH, text) and _is_in_a_hook(error) and (reason := why_too_new(error)):
        return Fault("needs_newer", reason)
    return Fault("out_of_memory" if re.search(_NO_ROOM, text.lower()) else "error", text)


def exit_fault(subject: str, code: int) -> Fault:
    """A negative `code` is a signal."""
    if code >= 0:
        return Fault("exited", f"{subject} exited with code {code}")
    names = {known.value: known.name for known in signal.Signals} | _SIGNALS
    text = f"{subject} was killed by {names.get(-code, f'signal {-code}')}"
    return Fault("out_of_memory" if -code == signal.SIGKILL else "exited", text)


def leave_fault(fault: Fault, folder: Path | None = None) -> None:
    with contextlib.suppress(OSError, KeyError):
        folder = folder or Path(os.environ[FOLDER_VARIABLE])
        name = f"{time.time_ns():020}-{os.getpid()}"  # by a clock that nodes have in common
        (folder / name).write_bytes(encode(fault))
        (folder / name).replace(folder / f"fault-{name}")


def read_faults(folder: Path) -> list[Fault]:
    """The cause first: the earliest, but for those that are known to be a cause or an effect."""
    faults = [decode(file.read_bytes(), Fault) for file in sorted(folder.glob("fault-*"))]
    return sorted(faults, key=lambda each: {"unsupported": -1, "lost_peer": 1}.get(each.kind, 0))
