"""Cleans up when the coordinator's pipe closes, however the coordinator ended.

    keeper.py run COMMAND...   runs COMMAND, then kills every descendant
    keeper.py remove FOLDER    removes FOLDER

Killing a process group is not enough: torchrun gives each rank its own, and a frozen process
notices nothing. As a subreaper, the keeper inherits every orphan. This file uses only the standard
library.
"""

import contextlib
import ctypes
import fcntl
import os
import resource
import select
import shutil
import signal
import struct
import sys
import termios
from pathlib import Path

#: This variable holds the rows and columns of the command's terminal, if it should have one.
TERMINAL_VARIABLE = "PERFADVISOR_TERMINAL"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _children() -> list[int]:
    pids = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                pids.append(int(stat.parent.name))
    return pids


def _kill_descendants() -> None:
    with contextlib.suppress(ChildProcessError):  # os.wait() raises it when no child is left
        while True:
            for child in _children():
                with contextlib.suppress(OSError):
                    os.kill(child, signal.SIGKILL)
            os.wait()


def _supervise(child: int) -> int:
    """Wait for the child's end or an order to stop, kill all descendants, and return its code."""
    # Any signal wakes the loop below: SIGCHLD to check the child, and the others to clean up.
    wake_read, wake_write = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake_write)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        while (ended := os.waitpid(child, os.WNOHANG))[0] == 0:
            ready = select.select([0, wake_read], [], [])[0]
            if 0 in ready or set(os.read(wake_read, 64)) != {signal.SIGCHLD}:
                return 0
        code = os.waitstatus_to_exitcode(ended[1])
        # A shell in between reports signal N as 128 + N, which becomes -N again.
        return 128 - code if 128 < code < 160 else code
    finally:
        _kill_descendants()


def _terminal(size: str) -> int:
    """Open a pseudo-terminal of this size, on which every read returns end of input."""
    other_end, terminal = os.openpty()
    os.set_inheritable(other_end, True)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *map(int, size.split()), 0, 0))
    modes = termios.tcgetattr(terminal)
    modes[3] &= ~termios.ICANON
    modes[6][termios.VMIN] = modes[6][termios.VTIME] = 0
    termios.tcsetattr(terminal, termios.TCSANOW, modes)
    return terminal


def keep() -> None:
    """Fork, and return in the child. The parent becomes its keeper.

    The keeper kills all descendants when the child ends or the socket on standard input closes.
    """
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    child = -1
    try:
        os.write(0, b"%d\n" % os.getpid())
        if child := os.fork():
            os.write(0, b"%d\n" % _supervise(child))
    finally:
        if child:
            os._exit(0)
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):  # ask the kernel to kill a worker first if memory runs out
        Path("/proc/self/oom_score_adj").write_text("500")
    size = os.environ.get(TERMINAL_VARIABLE)
    os.dup2(_terminal(size) if size else os.open(os.devnull, os.O_RDONLY), 0)


def _execute(command: list[str]) -> None:
    keep()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


def remove_tree(folder: str) -> None:
    """Remove a folder, even if an overlay or a script left subfolders without permissions."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, folders, _ in os.walk(folder):
        for path in (Path(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _remove(folder: str) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    remove_tree(folder)


if __name__ == "__main__":
    if sys.argv[1] == "run":
        _execute(sys.argv[2:])
    else:
        _remove(sys.argv[2])
