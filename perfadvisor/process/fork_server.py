"""Forks fresh workers from a process that has imported torch and done nothing else.

Importing torch takes longer than measuring a pair does, and an interval narrows with the number
of pairs. The fork server has no model, thread pool or plugin; each worker makes its own.

    python -m perfadvisor.process.fork_server MODULE [SOCKET]

Each worker runs MODULE's `main()`. Without a socket, this process is itself the only worker.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import random
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator

from perfadvisor.process.keeper import keep
from perfadvisor.worker.process import library_bytes


def _scramble_heap() -> None:
    """Randomize the heap, so that forks vary in memory layout as fresh processes would."""
    allocate = ctypes.CDLL(None).malloc
    for _ in range(random.randrange(200)):
        allocate(random.randrange(1, 1 << random.randrange(4, 19)))


def _become_worker(control: int, output: int, variables: dict[str, str]) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for source, target in ((control, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.close(control)
    os.environ.update(variables)
    tempfile.tempdir = None
    _scramble_heap()
    keep()


def fork_on_request(descriptor: int) -> None:
    """Fork once per request on the socket. This returns only in the forks, each under a keeper."""
    library_bytes()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=descriptor) as requests:
        while True:
            message, descriptors, _, _ = socket.recv_fds(requests, 1 << 16, 2)
            if not message:
                os._exit(0)
            if os.fork() == 0:
                break
            for received in descriptors:
                os.close(received)
    _become_worker(descriptors[0], descriptors[1], json.loads(message))


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause garbage collection during slow imports, and freeze the objects that they create."""
    gc.disable()  # garbage collection during torch's import takes a second and frees nothing
    yield
    gc.freeze()
    gc.enable()


if __name__ == "__main__":
    with importing():
        module = importlib.import_module(sys.argv[1])
    if sys.argv[2:]:
        fork_on_request(int(sys.argv[2]))
    module.main()
