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
_LAST_WORDS_SECONDS = 5
_FULL_BYTES = 2**18
_NOT_ONE_JOB = "its copies on the nodes do not form one process group. Start it as a single task"
_STILL_STARTING = (
    "it was still starting{at}, or it trains where no step is seen: outside the main thread, or "
    "inside torch.compile"
)


class WorkerFailed(Exception):
    def __init__(
        self, fault: Fault, stack: Sequence[PluginInfo], output: str, remedy: str | None = None
    ) -> None:
        remedies = [fix for c in stack for sign, fix in c.remedies.items() if sign in fault.text]
        remedies += [remedy] if remedy else []
        where = f"on {fault.node}: " if fault.node else ""
        super().__init__("; ".join([where + fault.text, *remedies]))
        self.fault, self.stack, self.output = fault, stack, output


def failure_of(processes: Processes, fault: Fault, stack: Sequence[PluginInfo]) -> WorkerFailed:
    require_room(processes.folder, _FULL_BYTES)  # then it could not even say why it failed
    output = processes.output()
    remedy = None if fault.kind == "finished" else processes.launch.remedy(fault.text, output)
    return WorkerFailed(fault, stack, output, remedy)


class OutOfTime(Exception):
    """The command's budget is spent. The worker that was being waited for is of no more use."""


class Worker:
    def __init__(
        self,
        scratch: Scratch,
        target: Target,
        stack: Sequence[PluginInfo],
        mode: Mode,
        deadline: float = math.inf,
    ) -> None:
        #: What is on now, with any that were switched on.
        self.stack = list(stack)
        self.steps_taken, self.deadline = target.steps_before_ready, deadline
        #: The connections in the order of their ranks, and what each has replied.
        self._order: list[Hashable] = []
        self._replies: dict[Hashable, Any] = {}
        self._has_lost_a_rank, self._next_look = False, time.monotonic() + _POLL_SECONDS
        self._selector = selectors.DefaultSelector()
        self._ranks = Ranks(scratch.new_folder(), self._selector, self._take)
        self.processes = Processes(scratch, target, stack, mode, self._ranks.address)
        self._parts = self.processes.parts
        if self._parts:
            self._parts.on_line = self._take
            nodes = self._parts.nodes
            self._selector.register(nodes.fileno(), selectors.EVENT_READ, nodes.listen)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(at_once=kind is not None)

    def wait_until_ready(self, seconds: float) -> None:
        self._collect(seconds)
        ranks = {
            key: each.rank if isinstance(each, Ready) else 0 for key, each in self._replies.items()
        }
        self._order = sorted(ranks, key=ranks.__getitem__)
        is_script = self.processes.launch.why_no_step is not None
        if is_script and self._parts and len({*ranks.values()}) <= len(self._parts.nodes.links):
            raise self._failed(Fault("error", _NOT_ONE_JOB))

    def ask(self, request: Request[Reply], seconds: float) -> list[Reply]:
        """Thaw the ranks, and return each one's reply. They freeze again as they answer."""
        self._replies.clear()
        line = protocol.encode(request)
        if self._parts:
            self._parts.tell("ask", request=line.decode())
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

    def _take(self, connection: Hashable, line: bytes) -> None:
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
        waited, heartbeat = 0.0, b""
        while not self._all_have_replied():
            if self._has_lost_a_rank:
                raise self._failure()
            began = time.monotonic()
            if began > self.deadline:
                raise OutOfTime
            for key, _ in self._selector.select(_POLL_SECONDS):
                key.data()
            # Capped, so that time spent suspended (Ctrl-Z) is not taken for a hang.
            waited += min(time.monotonic() - began, 4 * _POLL_SECONDS)
            if time.monotonic() < self._next_look:
                continue
            self._next_look = time.monotonic() + _POLL_SECONDS
            if fault := self.processes.written_too_much():
                raise self._failed(fault)
            if self._all_have_replied():
                continue
            self._look_for_faults()
            if heartbeat != (latest := self._heartbeat()):
                waited, heartbeat = 0.0, latest
            if waited > seconds:
                raise self._hung(seconds)
        if not isinstance(next(iter(self._replies.values())), Gathered):
            # Not sooner: a rank that is done may still be serving its peers' all-reduce.
            self._ranks.signal(signal.SIGSTOP)
            if self._parts:
                self._parts.tell("freeze")

    def _look_for_faults(self) -> None:
        if self.processes.has_ended() or self._ranks.one_is_gone():
            raise self._failure()
        explain, trees = self.processes.launch.why_no_step, self.processes.trees
        if not explain or self._has_answered:
            return
        if fault := explain(self.processes.folder, trees[None].pid):
            raise self._failed(fault)

    def _hung(self, seconds: float) -> WorkerFailed:
        processes, found = self.processes, self.processes.where_it_hangs()
        at = f" at {found.text}" if found else ""
        fault = Fault("hung", f"hung{at}")
        if found and found.is_fatal:
            fault = found
        elif processes.launch.why_no_step and not self._has_answered:
            fault = Fault("no_step", _STILL_STARTING.format(at=at))
        fault.text += f" (waited {seconds:.0f} s; --timeout raises this limit)"
        return self._failed([*read_faults(processes.folder), fault][0])

    def _heartbeat(self) -> bytes:
        """A script's count of its steps, then a number that changes while it is alive."""
        with contextlib.suppress(OSError):
            return (self.processes.folder / protocol.HEARTBEAT_FILE).read_bytes()
        return b""

    def _failed(self, fault: Fault) -> WorkerFailed:
        return failure_of(self.processes, fault, self.stack)

    def _failure(self) -> WorkerFailed:
        processes, explain = self.processes, self.processes.launch.why_no_step
        # A script's launcher takes a while to end.
        patience = _LAST_WORDS_SECONDS * (5 if explain else 1)
        if processes.has_ended(wait_seconds=patience) and not any(processes.exit_codes()):
            processes.has_ended(all, patience if self._parts else 0)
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
