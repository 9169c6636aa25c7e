"""The coordinator's handle on one worker: all the ranks of one configuration."""

import contextlib
import math
import os
import secrets
import select
import signal
import socket
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from perfadvisor import protocol
from perfadvisor.process.launcher import Processes
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.protocol import Fault, Gathered, Mode, Ready, Reply, Request
from perfadvisor.results.cards import Card
from perfadvisor.worker.faults import read_faults
from perfadvisor.worker.process import profiler_attached

_POLL_SECONDS = 0.25
_LAST_WORDS_SECONDS = 5


class WorkerFailed(Exception):
    def __init__(self, fault: Fault, stack: Sequence[Card], output: str) -> None:
        remedies = [fix for c in stack for sign, fix in c.remedies.items() if sign in fault.text]
        super().__init__("; ".join([fault.text, *remedies]))
        self.fault, self.stack, self.output = fault, stack, output


class OutOfTime(Exception):
    """The command's budget is spent. The worker that was being waited for is of no more use."""


@dataclass
class _Rank:
    connection: socket.socket
    pid: int
    received: bytes = b""
    reply: Any = None


class Worker:
    def __init__(
        self,
        scratch: Scratch,
        target: Target,
        stack: Sequence[Card],
        mode: Mode,
        deadline: float = math.inf,
    ) -> None:
        #: What is on now, with any that were switched on.
        self.stack = list(stack)
        self.steps_taken, self.deadline = target.steps_before_ready, deadline
        self._ranks: list[_Rank] = []
        # An abstract socket has no file to leave behind, and no port.
        address = f"perfadvisor-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + address)
        self._listener.listen(socket.SOMAXCONN)
        self.processes = Processes(scratch, target, stack, mode, address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(at_once=kind is not None)

    def wait_until_ready(self, seconds: float) -> None:
        self._collect(seconds, accepting=True)
        self._ranks.sort(key=lambda rank: rank.reply.rank if isinstance(rank.reply, Ready) else 0)

    def ask(self, request: Request[Reply], seconds: float) -> list[Reply]:
        """Thaw the ranks, and return each one's reply. They freeze again as they answer."""
        for rank in self._ranks:
            rank.reply = None
            with contextlib.suppress(OSError):  # a dead rank is noticed while collecting
                rank.connection.sendall(protocol.encode(request))
        self._signal(signal.SIGCONT, self._ranks)
        return self._collect(seconds, accepting=False)

    def close(self, at_once: bool = False) -> None:
        self._listener.close()
        for rank in self._ranks:
            rank.connection.close()
        if not at_once and profiler_attached():
            # A profiler saves a process's last events only if it exits by itself.
            self._signal(signal.SIGCONT, self._ranks)
            self.processes.has_ended(all, wait_seconds=60)
        self._ranks = []
        self.processes.close()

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

    def _collect(self, seconds: float, accepting: bool) -> list[Any]:
        waited, heartbeat = 0.0, b""
        while True:
            replies = [rank.reply for rank in self._ranks if rank.reply is not None]
            if replies and isinstance(replies[0], Gathered):
                return replies[0].replies
            expected = replies[0].ranks if accepting and replies else len(self._ranks)
            if replies and len(replies) >= expected:
                # Not sooner: a rank that is done may still be serving its peers' all-reduce.
                self._signal(signal.SIGSTOP, self._ranks)
                return replies
            if time.monotonic() > self.deadline:
                raise OutOfTime
            sockets = [rank.connection for rank in self._ranks]
            sockets += [self._listener] if accepting else []
            began = time.monotonic()
            ready = select.select(sockets, [], [], _POLL_SECONDS)[0]
            # Capped, so that time spent suspended (Ctrl-Z) is not taken for a hang.
            waited += min(time.monotonic() - began, 4 * _POLL_SECONDS)
            if self._listener in ready:
                self._accept()
            for rank in self._ranks:
                if rank.connection in ready:
                    self._receive(rank)
            if not ready and (self.processes.has_ended() or self._a_rank_is_gone()):
                raise self._failure()
            if not ready and heartbeat != (latest := self._heartbeat()):
                waited, heartbeat = 0.0, latest
            if fault := self._why_no_step(has_given_up=False):
                raise self._failed(fault)
            if waited > seconds:
                fault = self._why_no_step(has_given_up=True) or Fault("hung", "hung")
                fault.text += f" (waited {seconds:.0f} s; --timeout raises this limit)"
                raise self._failed([*read_faults(self.processes.folder), fault][0])

    def _why_no_step(self, has_given_up: bool) -> Fault | None:
        explain, trees = self.processes.launch.why_no_step, self.processes.trees
        if explain is None or self._ranks:
            return None
        return explain(self.processes.folder, None if has_given_up else trees[None].pid)

    def _heartbeat(self) -> bytes:
        """A script's count of its steps, then a number that changes while it is alive."""
        with contextlib.suppress(OSError):
            return (self.processes.folder / protocol.HEARTBEAT_FILE).read_bytes()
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
            rank.reply, rank.received = protocol.decode(rank.received, object), b""

    def _failed(self, fault: Fault) -> WorkerFailed:
        return WorkerFailed(fault, self.stack, self.processes.output())

    def _failure(self) -> WorkerFailed:
        processes, explain = self.processes, self.processes.launch.why_no_step
        # A script's launcher takes a while to end.
        processes.has_ended(wait_seconds=_LAST_WORDS_SECONDS * (5 if explain else 1))
        if explain and (certain := explain(processes.folder, processes.trees[None].pid)):
            return self._failed(certain)
        # A wrapper such as `python train.py | tee log` exits with 0 after a crash.
        has_crashed = any(fault.is_fatal for fault in read_faults(processes.folder))
        if not explain or has_crashed or processes.exit_codes() != [0]:
            return self._failed(processes.fault())
        steps = int((self._heartbeat().split() or [b"0"])[0])
        finished = Fault("finished", f"it ended after {steps} steps", steps=steps)
        return self._failed((not steps and explain(processes.folder, None)) or finished)
