"""The coordinator's handle on one worker: all the ranks of one configuration."""

import contextlib
import json
import os
import secrets
import select
import shutil
import signal
import socket
import struct
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from perfadvisor.measure.cards import Card, stack_label
from perfadvisor.measure.host import Host
from perfadvisor.measure.scratch import Scratch
from perfadvisor.worker.process import (
    CRASH_FILE,
    FOLDER_VARIABLE,
    HEARTBEAT_FILE,
    describe_exit,
    first_failure_note,
    profiler_attached,
)

# Left alone, identical processes take 250 to 3,300 page faults a step by the luck of their heaps,
# and differ by up to 18%.
PINNED_ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TOP_PAD_": "67108864",
}
_POLL_SECONDS = 0.25
_LAST_WORDS_SECONDS = 5
_LOG_TAIL_BYTES = 1 << 20
_NO_ROOM = (
    "memory runs out",
    "out of memory",
    "memoryerror",
    "allocate memory",
    "alloc_failed",
    "busy or unavailable",  # a GPU in exclusive-process mode
)

Reply = dict[str, Any]


class WorkerFailed(Exception):
    def __init__(self, cause: str, worker: "Worker", finished_after: int | None = None) -> None:
        remedies = [
            fix for card in worker.stack for sign, fix in card.remedies.items() if sign in cause
        ]
        self.cause = "; ".join([cause, *remedies])
        super().__init__(self.cause)
        self.stack = worker.stack
        self.output = worker.output()
        #: The steps of a script that came to its own end.
        self.finished_after = finished_after

    @property
    def lacks_room(self) -> bool:
        """It might have run, had it been the only worker."""
        return any(sign in self.cause.lower() for sign in _NO_ROOM)


@dataclass(frozen=True)
class Mode:
    checking: bool = False
    pin_allocator: bool = True
    #: The only worker of its command: it is started the usual way, and reports its losses.
    alone: bool = False
    sync_ranges: bool = False
    op_ranges: bool = False
    show_output: bool = False


@dataclass
class _Rank:
    connection: socket.socket
    pid: int
    received: bytes = b""
    reply: Reply | None = None


class Worker:
    def __init__(self, scratch: Scratch, host: Host, stack: Sequence[Card], mode: Mode) -> None:
        self.stack = list(stack)
        self.steps_before_ready = host.steps_before_ready
        self.folder = scratch.new_folder()
        self._ranks: list[_Rank] = []
        # An abstract socket has no file to leave behind, and no port.
        address = f"perfadvisor-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + address)
        self._listener.listen(socket.SOMAXCONN)
        launch = host.launch(self.folder, stack, mode.checking)
        self._why_no_step = launch.why_no_step
        instructions = {
            "address": address,
            "label": stack_label(stack),
            "plugins": [card.to_load() for card in stack],
            **vars(mode),
            **launch.instructions,
        }
        (self.folder / "instructions.json").write_text(json.dumps(instructions))
        variables = {
            # Shared, so that only the first worker of a stack compiles it in full.
            "TORCHINDUCTOR_CACHE_DIR": str(scratch.folder / "inductor"),
            **os.environ,
            **(PINNED_ALLOCATOR if mode.pin_allocator else {}),
            "PYTHONUNBUFFERED": "1",
            **launch.variables,
        }
        if variables.get("OMP_WAIT_POLICY", "").upper() == "ACTIVE":
            del variables["OMP_WAIT_POLICY"]  # idle threads would spin
        own = {FOLDER_VARIABLE: str(self.folder), "TMPDIR": str(self.folder)}
        with (self.folder / "log").open("wb") as log:
            if launch.template and not mode.alone:
                self.tree = scratch.fork(launch.template, variables, own, log)
            else:
                output = sys.stderr.fileno() if mode.show_output else log
                self.tree = scratch.start(launch.command, variables | own, output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(at_once=kind is not None)

    @property
    def pids(self) -> list[int]:
        return [rank.pid for rank in self._ranks]

    def output(self) -> str:
        with contextlib.suppress(OSError), (self.folder / "log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace")
        return ""

    def wait_until_ready(self, seconds: float) -> None:
        self._collect(seconds, accepting=True)
        self._ranks.sort(key=lambda rank: (rank.reply or {}).get("rank", 0))

    def ask(self, command: str, seconds: float, **arguments: Any) -> list[Reply]:
        """Thaw the ranks, and return each one's reply. They freeze again as they answer."""
        message = json.dumps({"do": command, **arguments}).encode() + b"\n"
        for rank in self._ranks:
            rank.reply = None
            with contextlib.suppress(OSError):  # a dead rank is noticed while collecting
                rank.connection.sendall(message)
        self._signal(signal.SIGCONT, self._ranks)
        return self._collect(seconds, accepting=False)

    def close(self, at_once: bool = False) -> None:
        self._listener.close()
        for rank in self._ranks:
            rank.connection.close()
        if not at_once and profiler_attached():
            # A profiler saves a process's last events only if it exits by itself.
            self._signal(signal.SIGCONT, self._ranks)
            self.tree.exit_code(wait_seconds=60)
        self._ranks = []
        self.tree.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _signal(self, number: signal.Signals, ranks: Sequence[_Rank]) -> None:
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.pid, number)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        pid, uid, _ = struct.unpack(
            "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        if uid == os.geteuid():
            self._ranks.append(_Rank(connection, pid))
        else:
            connection.close()

    def _collect(self, seconds: float, accepting: bool) -> list[Reply]:
        waited, heartbeat = 0.0, b""
        while True:
            replies = [rank.reply for rank in self._ranks if rank.reply is not None]
            if replies and "of_all_ranks" in replies[0]:  # the others have their own coordinators
                return list(replies[0]["of_all_ranks"])
            expected = replies[0]["ranks"] if accepting and replies else len(self._ranks)
            if replies and len(replies) >= expected:
                # Not sooner: a rank that is done may still be serving its peers' all-reduce.
                self._signal(signal.SIGSTOP, self._ranks)
                return replies
            sockets = [rank.connection for rank in self._ranks] + [self._listener] * accepting
            began = time.monotonic()
            ready = select.select(sockets, [], [], _POLL_SECONDS)[0]
            # Capped, so that time spent suspended (Ctrl-Z) is not taken for a hang.
            waited += min(time.monotonic() - began, 4 * _POLL_SECONDS)
            if self._listener in ready:
                self._accept()
            for rank in self._ranks:
                if rank.connection in ready:
                    self._receive(rank)
            if not ready and (self.tree.exit_code() is not None or self._a_rank_is_gone()):
                raise self._failure()
            if not ready and heartbeat != (latest := self._heartbeat()):
                waited, heartbeat = 0.0, latest
            explain = self._why_no_step if not self._ranks else None
            if explain and (cause := explain(self.folder, self.tree.pid)):
                raise WorkerFailed(cause, self)
            if waited > seconds:
                cause = (explain and explain(self.folder, None)) or "hung"
                cause += f" (waited {seconds:.0f} s; --timeout raises this limit)"
                raise WorkerFailed(first_failure_note(self.folder) or cause, self)

    def _heartbeat(self) -> bytes:
        """A script's count of its steps, then a number that changes while it is alive."""
        with contextlib.suppress(OSError):
            return (self.folder / HEARTBEAT_FILE).read_bytes()
        return b""

    def _a_rank_is_gone(self) -> bool:
        # Its socket can stay open in the loader workers that it forked.
        return any(not Path(f"/proc/{rank.pid}").exists() for rank in self._ranks)

    def _receive(self, rank: _Rank) -> None:
        try:
            data = rank.connection.recv(1 << 20)
        except OSError:
            data = b""
        if not data:
            raise self._failure()
        rank.received += data
        if rank.received.endswith(b"\n"):
            rank.reply, rank.received = json.loads(rank.received), b""

    def _failure(self) -> WorkerFailed:
        code = self.tree.exit_code(wait_seconds=_LAST_WORDS_SECONDS)
        if code is None and self._why_no_step:  # a script's launcher takes a while to end
            code = self.tree.exit_code(wait_seconds=4 * _LAST_WORDS_SECONDS)
        # A wrapper such as `python train.py | tee log` exits with 0 after a crash.
        if code == 0 and self._why_no_step and not (self.folder / CRASH_FILE).exists():
            steps = int((self._heartbeat().split() or [b"0"])[0])
            cause = (
                f"it ended after {steps} steps" if steps else self._why_no_step(self.folder, None)
            )
            return WorkerFailed(cause or "", self, finished_after=steps)
        how = "lost one of its ranks" if code is None else describe_exit(code)
        return WorkerFailed(first_failure_note(self.folder) or f"the process {how}", self)
