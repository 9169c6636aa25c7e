"""Classifies a worker's errors, and writes them to files for the coordinator to read.

torch reports what went wrong only as text, so this is the one place that parses that text.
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

#: The versions that perfadvisor itself needs, and that a plugin may therefore assume.
OUR_PYTHON, OUR_TORCH = (3, 11), (2, 11)
#: cuDNN and cuBLAS report that they got no workspace in the last two ways.
_OUT_OF_MEMORY = re.compile(
    "(?i)out of memory|memoryerror|allocate memory|alloc(ation)?_failed|bad_alloc"
    "|unable to allocate|unable to find an engine|CUBLAS_STATUS_NOT_INITIALIZED"
)
#: These match a GPU in exclusive-process mode, and a port that is taken.
_BUSY = re.compile("(?i)busy or unavailable|already in use")
_NOT_IN_TORCH = r"^(AttributeError: module|ImportError: .* from|ModuleNotFoundError: .*) 'torch"
_SIGNALS: dict[int, str] = {
    signal.SIGKILL: "SIGKILL, which is how the system ends a process when memory runs out",
    signal.SIGSEGV: "SIGSEGV (segmentation fault)",
    signal.SIGBUS: "SIGBUS (bus error: is /dev/shm full?)",
}


def describe_error(error: BaseException) -> str:
    """Return one line with the error and the nearest line of the user's code."""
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
        with contextlib.suppress(OSError, ValueError):  # fall back to the plain line number
            cell = notebook.cell_at(notebook.read_cells(Path(filename)), line)
            return f"{Path(filename).name}, cell {cell.number}, line {line - cell.offset}"
    return f"{Path(filename).name}:{line}"


def why_too_new(error: BaseException) -> str | None:
    """Blame a plugin's error on the script's old Python or torch. Return None if both are new."""
    version = sys.modules["torch"].__version__
    if sys.version_info >= OUR_PYTHON and version >= OUR_TORCH:
        return None
    versions = f"torch {version} and Python {platform.python_version()}"
    return f"it cannot run on the script's {versions}: {describe_error(error)}"


def _is_in_a_hook(error: BaseException) -> bool:
    names = (frame.name for frame in traceback.extract_tb(error.__traceback__))
    return any(name.startswith("perfadvisor_") for name in names)


def fault_of(error: BaseException) -> Fault:
    text = describe_error(error)
    from_gloo = isinstance(error, RuntimeError) and re.search(
        "gloo/transport|pair closure", str(error)
    )
    if from_gloo or type(error).__name__ in ("DistNetworkError", "DistStoreError"):
        summary = re.sub(r"^\[[^\]]*\] ", "", str(error).strip()).split(". ")[0].splitlines()[0]
        return Fault("lost_peer", f"lost contact with another rank ({summary[:200]})")
    if re.match(_NOT_IN_TORCH, text) and _is_in_a_hook(error) and (reason := why_too_new(error)):
        return Fault("needs_newer", reason)
    # NCCL gives the cause only on a later line of its message.
    if _OUT_OF_MEMORY.search(f"{text} {error if 'NCCL' in str(error) else ''}"):
        return Fault("out_of_memory", text)
    return Fault("busy" if _BUSY.search(text) else "error", text)


def exit_fault(subject: str, code: int) -> Fault:
    """Return the fault for an exit code. A negative code is a signal."""
    if code >= 0:
        return Fault("exited", f"{subject} exited with code {code}")
    names = {known.value: known.name for known in signal.Signals} | _SIGNALS
    text = f"{subject} was killed by {names.get(-code, f'signal {-code}')}"
    return Fault("out_of_memory" if -code == signal.SIGKILL else "exited", text)


def write_fault(fault: Fault, folder: Path | None = None) -> None:
    """Write the fault into the worker's folder, where `read_faults` finds it."""
    # Outside a worker there is no folder. If the write fails, the coordinator still sees the exit
    # code, and an error raised here would hide the one that is being reported.
    with contextlib.suppress(OSError, KeyError):
        folder = folder or Path(os.environ[FOLDER_VARIABLE])
        name = f"{time.time_ns():020}-{os.getpid()}"  # wall time, which is comparable across nodes
        (folder / name).write_bytes(encode(fault))
        (folder / name).replace(folder / f"fault-{name}")


def read_faults(folder: Path) -> list[Fault]:
    """Return the faults, with the likely cause first.

    They are ordered by time, except for kinds that are known to be a cause or a consequence.
    """
    faults = [decode(file.read_bytes(), Fault) for file in sorted(folder.glob("fault-*"))]
    return sorted(faults, key=lambda fault: {"unsupported": -1, "lost_peer": 1}.get(fault.kind, 0))
