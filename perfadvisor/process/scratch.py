"""A command's temporary folder and child processes, none of which outlive it."""

import contextlib
import itertools
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

from perfadvisor.errors import Failure
from perfadvisor.process.nodes import Nodes
from perfadvisor.protocol import FORK_SERVER_VARIABLE

_MAX_TMPDIR_LENGTH = 45
_MIN_FREE_BYTES = 2**22
# -Wignore: a profiler adds a thread to every process, so Python would warn when the keeper forks.
_KEEPER = (sys.executable, "-I", "-S", "-Wignore", str(Path(__file__).with_name("keeper.py")))


def require_room(folder: Path | str, min_bytes: int) -> None:
    """Raise `Failure` if the folder's disk has fewer than `min_bytes` free."""
    if (free := shutil.disk_usage(folder).free) < min_bytes:
        raise Failure(
            f"no space left in TMPDIR: {tempfile.gettempdir()} has {free >> 10:,} KiB free. "
            "Free some, or set TMPDIR to another folder."
        )


def entry_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", "perfadvisor.process.fork_server", module]


class ProcessTree:
    """A process tree under a keeper, which reports its own pid first and the exit code last."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._code: int | None = None
        #: The keeper's pid, or 0 if it never started.
        self.pid = self._read_number(0)

    def _read_number(self, default: int) -> int:
        with contextlib.suppress(OSError, ValueError), self._control.makefile("rb", 0) as lines:
            return int(lines.readline())
        return default

    def exit_code(self, wait_seconds: float | None = 0) -> int | None:
        """Return the command's exit code (negative for a signal), or None while it runs."""
        if self._code is None and select.select([self._control], [], [], wait_seconds)[0]:
            self._code = self._read_number(-signal.SIGKILL)
            self._control.close()
        return self._code

    def kill(self) -> None:
        """Kill the whole tree, and wait until it is gone."""
        if self._code is None:
            self._control.shutdown(socket.SHUT_WR)
            self.exit_code(wait_seconds=None)


class Scratch:
    #: How long a fork server may take to finish its imports.
    fork_server_seconds: float | None = None

    def __init__(self, nodes: Nodes | None = None) -> None:
        #: The other nodes of the job, each of which runs a part of every worker.
        self.nodes = nodes

    def __enter__(self) -> Self:
        # Loader workers put sockets in here, and a socket's path is limited to 107 bytes.
        parent = None if len(tempfile.gettempdir()) <= _MAX_TMPDIR_LENGTH else "/tmp"
        require_room(parent or tempfile.gettempdir(), _MIN_FREE_BYTES)
        self.folder = Path(tempfile.mkdtemp(prefix="perfadvisor-", dir=parent)).resolve()
        # Every keeper holds this pipe too, so the folder is removed only after all have ended.
        read_end, self._in_use = os.pipe()
        remover = subprocess.Popen(
            [*_KEEPER, "remove", str(self.folder)], stdin=read_end, start_new_session=True
        )
        os.close(read_end)
        self._numbers = itertools.count()
        self._trees: list[ProcessTree] = []
        self._keepers = [remover]
        self._fork_servers: dict[str, tuple[ProcessTree, socket.socket]] = {}
        return self

    def __exit__(self, *error: object) -> None:
        for tree in reversed(self._trees):
            tree.kill()
        for _, requests in self._fork_servers.values():
            requests.close()
        os.close(self._in_use)
        for keeper in self._keepers:
            keeper.wait()

    def new_folder(self) -> Path:
        folder = self.folder / str(next(self._numbers))
        folder.mkdir()
        return folder

    def start(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        output: IO[bytes] | int,
        inherit: Sequence[int] = (),
    ) -> ProcessTree:
        control, keeper_end = socket.socketpair()
        with keeper_end:
            keeper = subprocess.Popen(
                [*_KEEPER, "run", *command],
                stdin=keeper_end.fileno(),
                stdout=output,
                stderr=output,
                env=variables,
                pass_fds=[self._in_use, *inherit],
                start_new_session=True,
            )
        self._keepers = [process for process in (*self._keepers, keeper) if process.poll() is None]
        self._trees.append(ProcessTree(control))
        return self._trees[-1]

    def fork_server(
        self, command: Sequence[str], shared: Mapping[str, str], script_arguments: Sequence[str]
    ) -> str:
        """Start a fork server unless a matching one is running, and return its key.

        A script's command line must stay unchanged, so its fork server gets its arguments in an
        environment variable.
        """
        # A thread count or an allocator setting cannot be changed after the fork.
        key = f"fork-server{hash((*command, *sorted(shared.items())))}"
        log = self.folder / f"{key}.log"
        if key not in self._fork_servers or self._fork_servers[key][0].exit_code() is not None:
            requests, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            variables = {**shared, "TMPDIR": str(self.folder)}
            if script_arguments:
                variables[FORK_SERVER_VARIABLE] = json.dumps(
                    [*script_arguments, server_end.fileno()]
                )
            else:
                command = [*command, str(server_end.fileno())]
            with server_end, log.open("wb") as file:
                fork_server = self.start(command, variables, file, [server_end.fileno()])
            self._fork_servers[key] = fork_server, requests
        return key

    def end_fork_servers(self) -> None:
        for fork_server, _ in self._fork_servers.values():
            fork_server.kill()

    def fork(self, key: str, variables: Mapping[str, str], output: int) -> ProcessTree:
        """Start a process tree as `start` does, but by forking it from the fork server `key`."""
        control, keeper_end = socket.socketpair()
        # If the fork server has died, no pid arrives, and the failure is raised below.
        with keeper_end, contextlib.suppress(OSError):
            descriptors = [keeper_end.fileno(), output]
            socket.send_fds(
                self._fork_servers[key][1], [json.dumps(variables).encode()], descriptors
            )
        if not select.select([control], [], [], self.fork_server_seconds)[0]:
            self._fork_servers[key][0].kill()
        self._trees.append(ProcessTree(control))
        if not self._trees[-1].pid:
            raise torch_failure((self.folder / f"{key}.log").read_text(errors="replace"))
        return self._trees[-1]


def torch_failure(output: str) -> Failure:
    last = (output.strip().splitlines() or ["no output"])[-1]
    return Failure(f"torch could not be loaded: {last}. Reinstall torch and torchvision.")
