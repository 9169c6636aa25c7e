"""The coordinator's handle on one worker: all the ranks of one configuration."""

import contextlib
import math
import selectors
import signal
import time
from collections.abc import Hashable, Sequence
from typing import Any, Self

from perfadvisor import protocol
from perfadvisor.process.launcher import Processes
from perfadvisor.process.ranks import Ranks
from perfadvisor.process.scratch import Scratch, require_room
from perfadvisor.process.target import Target
from perfadvisor.protocol import Fault, Gathered, Mode, Ready, Reply, Request
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.worker.faults import read_faults
from perfadvisor.worker.process import profiler_attached

_POLL_SECONDS = 0.25
_EXIT_WAIT_SECONDS = 5
#: With less free space than this, a failure is blamed on the full disk.
_MIN_FREE_BYTES = 2**18
_NOT_ONE_JOB = "its copies on the nodes do not form one process group. Start it as a single task"
_STILL_STARTING = (
    "it was still starting{at}, or it trains where perfadvisor cannot see a step: outside the "
    "main thread, or inside torch.compile"
)


class WorkerFailed(Exception):
    def __init__(
        self, fault: Fault, stack: Sequence[PluginInfo], output: str, remedy: str | None = None
    ) -> None:
        remedies = [
            fix
            for plugin in stack
            for symptom, fix in plugin.remedies.items()
            if symptom in fault.text
        ]
        if remedy:
            remedies.append(remedy)
        where = f"on {fault.node}: " if fault.node else ""
        super().__init__("; ".join([where + fault.text, *remedies]))
        self.fault, self.stack, self.output = fault, stack, output


def failure_of(processes: Processes, fault: Fault, stack: Sequence[PluginInfo]) -> WorkerFailed:
    # On a full disk, the worker could not even have written why it failed.
    require_room(processes.folder, _MIN_FREE_BYTES)
    output = processes.output()
    remedy = None if fault.kind == "finished" else processes.launch.remedy(fault.text, output)
    return WorkerFailed(fault, stack, output, remedy)


class OutOfTime(Exception):
    """The command's budget is spent. The worker that was being awaited can no longer be used."""


class Worker:
    def __init__(
        self,
        scratch: Scratch,
        target: Target,
        stack: Sequence[PluginInfo],
        mode: Mode,
        deadline: float = math.inf,
    ) -> None:
        #: The optimizations that are on now, including those that were switched on later.
        self.stack = list(stack)
        self.steps_taken, self.deadline = target.steps_before_ready, deadline
        #: The connections in rank order, and the latest reply of each.
        self._order: list[Hashable] = []
        self._replies: dict[Hashable, Any] = {}
        self._has_lost_a_rank = False
        self._next_check = time.monotonic() + _POLL_SECONDS
        self._selector = selectors.DefaultSelector()
        self._ranks = Ranks(scratch.new_folder(), self._selector, self._on_line)
        self.processes = Processes(scratch, target, stack, mode, self._ranks.address)
        self._remote = self.processes.parts
        if self._remote:
            self._remote.on_line = self._on_line
            nodes = self._remote.nodes
            self._selector.register(nodes.fileno(), selectors.EVENT_READ, nodes.listen)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(at_once=kind is not None)

    def wait_until_ready(self, seconds: float) -> None:
        self._collect(seconds)
        ranks = {
            key: reply.rank if isinstance(reply, Ready) else 0
            for key, reply in self._replies.items()
        }
        self._order = sorted(ranks, key=ranks.__getitem__)
        is_script = self.processes.launch.why_no_step is not None
        if is_script and self._remote and len({*ranks.values()}) <= len(self._remote.nodes.links):
            raise self._failed(Fault("error", _NOT_ONE_JOB))

    def ask(self, request: Request[Reply], seconds: float) -> list[Reply]:
        """Resume the ranks, send the request, and return their replies. They then freeze again."""
        self._replies.clear()
        line = protocol.encode(request)
        if self._remote:
            self._remote.tell("ask", request=line.decode())
        self._ranks.send(line)
        self._collect(seconds)
        if isinstance(first := next(iter(self._replies.values())), Gathered):
            return first.replies
        return [self._replies[key] for key in self._order]

    def close(self, at_once: bool = False) -> None:
        self._ranks.close()
        if not at_once and profiler_attached():
            # A profiler saves a process's last events only if it exits by itself.
            self._ranks.signal(signal.SIGCONT)
            self.processes.has_ended(all, wait_seconds=60)
        self._selector.close()
        self.processes.close()

    def _on_line(self, connection: Hashable, line: bytes) -> None:
        """Store a rank's reply. An empty line means that its connection has closed."""
        if line:
            self._replies[connection] = protocol.decode(line, object)
        self._has_lost_a_rank |= not line

    @property
    def _has_answered(self) -> bool:
        return bool(self._order or self._replies)

    def _all_have_replied(self) -> bool:
        first = next(iter(self._replies.values()), None)
        expected = first.ranks if isinstance(first, Ready) else len(self._order)
        return isinstance(first, Gathered) or len(self._replies) >= max(1, expected)

    def _collect(self, seconds: float) -> None:
        """Wait for every rank's reply. Raise if there is no sign of life for `seconds`."""
        waited, heartbeat = 0.0, b""
        while not self._all_have_replied():
            if self._has_lost_a_rank:
                raise self._diagnose_exit()
            began = time.monotonic()
            if began > self.deadline:
                raise OutOfTime
            for key, _ in self._selector.select(_POLL_SECONDS):
                key.data()
            # This is capped, so that time spent suspended (Ctrl-Z) does not count as a hang.
            waited += min(time.monotonic() - began, 4 * _POLL_SECONDS)
            if time.monotonic() < self._next_check:
                continue
            self._next_check = time.monotonic() + _POLL_SECONDS
            if fault := self.processes.write_limit_fault():
                raise self._failed(fault)
            if self._all_have_replied():
                continue
            self._check_for_faults()
            if heartbeat != (latest := self._heartbeat()):
                waited, heartbeat = 0.0, latest
            if waited > seconds:
                raise self._hung(seconds)
        if not isinstance(next(iter(self._replies.values())), Gathered):
            # No rank is frozen sooner, since one that has replied may still serve an all-reduce.
            self._ranks.signal(signal.SIGSTOP)
            if self._remote:
                self._remote.tell("freeze")

    def _check_for_faults(self) -> None:
        if self.processes.has_ended() or self._ranks.has_dead_rank():
            raise self._diagnose_exit()
        explain, trees = self.processes.launch.why_no_step, self.processes.trees
        if not explain or self._has_answered:
            return
        if fault := explain(self.processes.folder, trees[None].pid):
            raise self._failed(fault)

    def _hung(self, seconds: float) -> WorkerFailed:
        processes, location = self.processes, self.processes.where_it_hangs()
        at = f" at {location.text}" if location else ""
        fault = Fault("hung", f"hung{at}")
        if location and location.is_fatal:
            fault = location
        elif processes.launch.why_no_step and not self._has_answered:
            fault = Fault("no_step", _STILL_STARTING.format(at=at))
        fault.text += f" (waited {seconds:.0f} s; --timeout raises this limit)"
        return self._failed([*read_faults(processes.folder), fault][0])

    def _heartbeat(self) -> bytes:
        """Return a script's heartbeat: its step count, then a number that changes as it runs."""
        with contextlib.suppress(OSError):  # the worker may not have written it yet
            return (self.processes.folder / protocol.HEARTBEAT_FILE).read_bytes()
        return b""

    def _failed(self, fault: Fault) -> WorkerFailed:
        return failure_of(self.processes, fault, self.stack)

    def _diagnose_exit(self) -> WorkerFailed:
        """Work out why the worker ended or lost a rank."""
        processes, explain = self.processes, self.processes.launch.why_no_step
        # A script's launcher takes a while to end.
        wait_seconds = _EXIT_WAIT_SECONDS * (5 if explain else 1)
        if processes.has_ended(wait_seconds=wait_seconds) and not any(processes.exit_codes()):
            processes.has_ended(all, wait_seconds if self._remote else 0)
        if explain and (certain := explain(processes.folder, processes.trees[None].pid)):
            return self._failed(certain)
        # A wrapper such as `python train.py | tee log` exits with 0 after a crash.
        has_crashed = any(fault.is_fatal for fault in read_faults(processes.folder))
        steps = int((self._heartbeat().split() or [b"0"])[0])
        if not explain or has_crashed or set(processes.exit_codes()) != {0}:
            fault = processes.fault()
            fault.steps = steps if fault.kind in ("error", "exited") else 0
            return self._failed(fault)
        finished = Fault("finished", f"it ended after {steps} steps", steps=steps)
        return self._failed((not steps and explain(processes.folder, None)) or finished)
