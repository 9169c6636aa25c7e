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

_LONGEST_TMPDIR = 45
# Under a profiler, which adds a thread to every process, Python would warn of the keeper's fork.
_LEAST_ROOM = 2**22
_KEEPER = (sys.executable, "-I", "-S", "-Wignore", str(Path(__file__).with_name("keeper.py")))


def require_room(folder: Path | str, least: int) -> None:
    if (free := shutil.disk_usage(folder).free) < least:
        raise Failure(
            f"no space left in TMPDIR: {tempfile.gettempdir()} has {free >> 10:,} KiB free. "
            "Free some, or set TMPDIR to another folder."
        )


def entry_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", "perfadvisor.process.fork_server", module]


class Kept:
    """A process tree under a keeper, which sends its pid and at last the exit code."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._code: int | None = None
        #: 0 if the keeper never started.
        self.pid = self._read_number(0)

    def _read_number(self, if_gone: int) -> int:
        with contextlib.suppress(OSError, ValueError), self._control.makefile("rb", 0) as lines:
            return int(lines.readline())
        return if_gone

    def exit_code(self, wait_seconds: float | None = 0) -> int | None:
        """The command's exit code, negative for a signal, or None while it runs."""
        if self._code is None and select.select([self._control], [], [], wait_seconds)[0]:
            self._code = self._read_number(-signal.SIGKILL)
            self._control.close()
        return self._code

    def kill(self) -> None:
        """Returns when the whole tree is gone."""
        if self._code is None:
            self._control.shutdown(socket.SHUT_WR)
            self.exit_code(wait_seconds=None)


class Scratch:
    #: How long a template may take over its imports.
    fork_server_seconds: float | None = None

    def __init__(self, nodes: Nodes | None = None) -> None:
        #: The other nodes of the job, on which every worker has a part too.
        self.nodes = nodes

    def __enter__(self) -> Self:
        # Loader workers put sockets in here, and a socket's path is limited to 107 bytes.
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_TMPDIR else "/tmp"
        require_room(parent or tempfile.gettempdir(), _LEAST_ROOM)
        self.folder = Path(tempfile.mkdtemp(prefix="perfadvisor-", dir=parent)).resolve()
        # Every keeper holds this pipe too, so the folder goes only after its last writer.
        read_end, self._in_use = os.pipe()
        remover = subprocess.Popen(
            [*_KEEPER, "remove", str(self.folder)], stdin=read_end, start_new_session=True
        )
        os.close(read_end)
        self._numbers = itertools.count()
        self._trees: list[Kept] = []
        self._keepers = [remover]
        self._fork_servers: dict[str, tuple[Kept, socket.socket]] = {}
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
    ) -> Kept:
        control, theirs = socket.socketpair()
        with theirs:
            keeper = subprocess.Popen(
                [*_KEEPER, "run", *command],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env=variables,
                pass_fds=[self._in_use, *inherit],
                start_new_session=True,
            )
        self._keepers = [each for each in (*self._keepers, keeper) if each.poll() is None]
        self._trees.append(Kept(control))
        return self._trees[-1]

    def fork_server(
        self, command: Sequence[str], shared: Mapping[str, str], script_arguments: Sequence[str]
    ) -> str:
        """Starts one unless it is running, and returns its key.

        A script's command line is its own, so its template gets its arguments in a variable.
        """
        # A thread count or an allocator setting cannot be changed after the fork.
        key = f"template{hash((*command, *sorted(shared.items())))}"
        log = self.folder / f"{key}.log"
        if key not in self._fork_servers or self._fork_servers[key][0].exit_code() is not None:
            requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            variables = {**shared, "TMPDIR": str(self.folder)}
            if script_arguments:
                variables[FORK_SERVER_VARIABLE] = json.dumps([*script_arguments, theirs.fileno()])
            else:
                command = [*command, str(theirs.fileno())]
            with theirs, log.open("wb") as file:
                fork_server = self.start(command, variables, file, [theirs.fileno()])
            self._fork_servers[key] = fork_server, requests
        return key

    def end_fork_servers(self) -> None:
        for fork_server, _ in self._fork_servers.values():
            fork_server.kill()

    def fork(self, key: str, own: Mapping[str, str], output: int) -> Kept:
        """Like `start`, from a template."""
        control, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):
            descriptors = [theirs.fileno(), output]
            socket.send_fds(self._fork_servers[key][1], [json.dumps(own).encode()], descriptors)
        if not select.select([control], [], [], self.fork_server_seconds)[0]:
            self._fork_servers[key][0].kill()
        self._trees.append(Kept(control))
        if not self._trees[-1].pid:
            raise torch_failure((self.folder / f"{key}.log").read_text(errors="replace"))
        return self._trees[-1]


def torch_failure(output: str) -> Failure:
    last = (output.strip().splitlines() or ["no output"])[-1]
    return Failure(f"torch could not be loaded: {last}. Reinstall torch and torchvision.")
