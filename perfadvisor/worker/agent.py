"""Obeys the coordinator between steps.

The host owns the training loop, since a user's script does, and calls `between_steps` after each
step. So every command is a generator, and each of its `yield`s lets one step run.
"""

from __future__ import annotations

import contextlib
import json
import signal
import socket
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from perfadvisor.worker import environment, limits, process
from perfadvisor.worker.check import Check
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.plugin import Plugin, Stack
from perfadvisor.worker.ranges import operator_ranges
from perfadvisor.worker.settings import precision
from perfadvisor.worker.tensors import weights_are_finite
from perfadvisor.worker.tracing import Tracer

Reply = dict[str, Any]


class Agent:
    def __init__(
        self,
        instructions: dict[str, Any],
        phases: Phases,
        host_facts: Callable[[], Reply],
        check: Check | None,
        gather: Callable[[Reply], list[Reply]] | None = None,
    ) -> None:
        self.samples = 0
        self._instructions = instructions
        self._phases = phases
        self._training = phases.stack.training
        self._host_facts = host_facts
        self._check = check
        self._gather = gather
        self._has_stepped = self._training.host == "script"
        self._commands = self._serve()

    def between_steps(self) -> None:
        next(self._commands)

    def _serve(self) -> Iterator[None]:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        connection.connect("\0" + self._instructions["address"])
        commands = connection.makefile("rb")
        reply: Reply = {"rank": self._training.rank, "ranks": self._training.ranks}
        while True:
            # Loader workers that prefetched during the wait would make the next turn too fast.
            process.signal_children(signal.SIGSTOP)
            if self._gather:
                reply = {"of_all_ranks": self._gather(reply)}
            connection.sendall(json.dumps(reply).encode() + b"\n")
            line = commands.readline()
            process.signal_children(signal.SIGCONT)
            if not line:
                # A script would catch an exception, and go on to evaluate and save.
                process.leave(gently=self._training.host == "workload")
            command = json.loads(line)
            answer = getattr(self, "_" + command.pop("do"))(**command)
            reply = answer if isinstance(answer, dict) else (yield from answer)

    def _turn(
        self,
        steps: int,
        lead_in: int,
        measured: bool,
        by_phase: bool,
        seat: int | None,
        trace_into: str | None,
    ) -> Generator[None, None, Reply]:
        clock, ranges = self._phases.clock, self._phases.ranges
        if seat is not None:
            process.move_to_core(seat + self._training.rank * self._training.cores)
        with contextlib.ExitStack() as opened:
            opened.enter_context(ranges.around_steps("stack " + self._instructions["label"]))
            tracer = Tracer(self._phases, trace_into) if trace_into else None
            for _ in range(lead_in):
                yield
            if tracer:
                opened.enter_context(tracer.record())
            if measured:
                opened.enter_context(ranges.around_steps("PROFILE"))
            if measured and self._instructions["op_ranges"]:
                opened.enter_context(operator_ranges(clock.synchronize))
            self.samples = 0
            clock.start(by_phase)
            for _ in range(steps):
                yield
            self._has_stepped = True
            return {**clock.stop(), "samples": self.samples}

    def _survey(self, location: str, choice: str | None, settings: dict[str, Any]) -> Reply:
        """What a plugin that is not active makes of this training."""
        plugin = Plugin(location, choice, settings)
        if reason := plugin.why_unavailable(self._training):
            return {"unavailable": reason}
        if not self._has_stepped:
            return {}
        return {
            "in_effect": bool(plugin.call("in_effect", training=self._training)),
            "choices": [
                str(each) for each in plugin.call("choices", training=self._training) or ()
            ],
        }

    def _count_flops(self) -> Generator[None, None, Reply]:
        return {"flops": (yield from limits.count_flops())}

    def _matmul_rate(self, precision: str) -> Reply:
        synchronize = self._phases.clock.synchronize
        return {"rate": limits.matmul_rate(self._training, precision, synchronize)}

    def _status(self) -> Reply:
        return status(self._phases.stack, self._has_stepped) | self._host_facts()

    def _check_steps(self, folder: str, noise: float | None, record: bool, replay: bool) -> Any:
        assert self._check is not None
        reply = yield from self._check.steps(folder, noise, record, replay)
        answers = [p.call("in_effect", training=self._training) for p in self._phases.stack.asked]
        in_effect = [None if answer is None else bool(answer) for answer in answers]
        return {**reply, "in_effect": in_effect, "details": self._status()["details"]}


def status(stack: Stack, has_stepped: bool = True) -> Reply:
    training = stack.training
    device = training.device
    resident = process.peak_resident_bytes()
    details = [p.call("detail", training=training) if has_stepped else None for p in stack.asked]
    preempted = map(stack.preempted.get, stack.asked)
    return {
        "device": device.type,
        "gpu": environment.gpu(device),
        "software": environment.software(),
        "precision": precision(training),
        "setup_seconds": stack.setup_seconds,
        "threads": torch.get_num_threads(),
        "resident_bytes": resident,
        "memory_bytes": torch.cuda.max_memory_allocated(device)
        if device.type == "cuda"
        else resident,
        "finite": weights_are_finite(training),
        "parameters": sum(p.numel() for model in training.models for p in model.parameters()),
        "loader_workers": max((loader.num_workers for loader in training.loaders), default=0),
        "details": [detail and str(detail) for detail in details],
        "preempted": [each and [each[0].card().name, each[1]] for each in preempted],
    }
