"""Cleans up when the coordinator's pipe closes, however the coordinator ended.

    keeper.py run COMMAND...   runs COMMAND, then kills every descendant
    keeper.py remove FOLDER    removes FOLDER

Killing a process group is not enough: torchrun gives each rank its own, and a frozen process
notices nothing. As a subreaper, the keeper inherits every orphan. Standard library only.
"""

import contextlib
import ctypes
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 60


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _kill_descendants() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            for child in _children():
                with contextlib.suppress(OSError):
                    os.kill(child, signal.SIGKILL)
            os.wait()


def _run(command: list[str]) -> int:
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Any signal wakes the loop below: SIGCHLD to look at the command, the others to clean up.
    wake_read, wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake_write)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    try:
        while child.poll() is None:
            ready = select.select([sys.stdin, wake_read], [], [], _POLL_SECONDS)[0]
            if sys.stdin in ready or (ready and set(os.read(wake_read, 64)) != {signal.SIGCHLD}):
                return 0
        return child.returncode if child.returncode >= 0 else 128 - child.returncode
    finally:
        _kill_descendants()


def _remove(folder: str) -> int:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    shutil.rmtree(folder, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(_run(sys.argv[2:]) if sys.argv[1] == "run" else _remove(sys.argv[2]))
