"""Serves the coordinator's requests between training steps.

A user's script owns its training loop, so the loop calls `between_steps` after each step. Every
request is therefore served by a generator, and each of its `yield`s lets one step run.
"""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import signal
import socket
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from perfadvisor import protocol
from perfadvisor.hooks import Edit
from perfadvisor.protocol import (
    Answer,
    BlockTiming,
    CheckReport,
    CheckSteps,
    Request,
    RunBlock,
    Status,
)
from perfadvisor.worker import limits, process
from perfadvisor.worker.checking.batch_norm import accurate_batch_norm
from perfadvisor.worker.checking.casts import watch_casts
from perfadvisor.worker.checking.check import Check
from perfadvisor.worker.checking.rounding import Rounding
from perfadvisor.worker.devices import device_of
from perfadvisor.worker.memory.follower import MemoryFollower
from perfadvisor.worker.memory.messages import FollowMemory
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.plugin import load
from perfadvisor.worker.profiling import answers
from perfadvisor.worker.profiling.padding import Tokens
from perfadvisor.worker.ranges import operator_ranges
from perfadvisor.worker.status import status
from perfadvisor.worker.switching import Switchboard, can_switch
from perfadvisor.worker.torch_compat import emptying_loader_queues, has_compiled
from perfadvisor.worker.tracing import Tracer


class Agent:
    def __init__(
        self,
        instructions: protocol.Instructions,
        phases: Phases,
        complete: Callable[[Status], Status],
        check: Check | None,
        gather: Callable[[Any], list[Any]] | None = None,
        memory: MemoryFollower | None = None,
    ) -> None:
        """`complete` adds to a status the facts that only the training loop's owner knows."""
        self.samples, self.tokens = 0, Tokens()
        self._instructions = instructions
        self._phases = phases
        self._training = phases.stack.training
        self._complete = complete
        self._check = check
        self._gather = gather
        self._memory = memory
        self._has_stepped = self._training.host == "script"
        self._switchboard = Switchboard(phases.stack)
        self._requests = self._serve()
        if self._training.host == "script":
            # A script may end in the middle of a request, and torch crashes if its profiler is
            # stopped during Python's shutdown. Unlike atexit, this also runs in an mp.spawn rank.
            multiprocessing.util.Finalize(None, self._requests.close, exitpriority=0)

    def between_steps(self) -> None:
        next(self._requests)

    def _serve(self) -> Generator[None, None, None]:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        connection.connect(str(self._instructions.address))
        lines = connection.makefile("rb")
        reply: object = protocol.Ready(self._training.rank, self._training.ranks)
        while True:
            # Loader workers that prefetched during the wait would make the next block too fast.
            process.signal_children(signal.SIGSTOP)
            connection.sendall(
                protocol.encode(protocol.Gathered(self._gather(reply)) if self._gather else reply)
            )
            line = lines.readline()
            if not line:
                process.signal_children(signal.SIGCONT)
                # Exit at once: a script could catch an exception and go on to evaluate and save.
                process.leave(gently=self._training.host == "workload")
            try:
                reply = yield from self._answer(protocol.decode(line, Request))
            except Exception:
                process.signal_children(signal.SIGCONT)  # or Python's exit would wait for them
                raise

    def _answer(self, request: Request[Any]) -> Generator[None, None, object]:
        if isinstance(request, protocol.Switch):
            self._switchboard.set(request.plugins)
            if request.reset_peak:
                device_of(self._training.device).reset_peak()
            return True
        if isinstance(request, protocol.GetStatus):
            current = self._complete(status(self._phases.stack, self._has_stepped))
            return replace(current, node=self._instructions.node)
        process.signal_children(signal.SIGCONT)
        if isinstance(request, RunBlock):
            return (yield from self._run_block(request))
        if isinstance(request, CheckSteps):
            return (yield from self._check_steps(request))
        if isinstance(request, FollowMemory):
            return (yield from self._follow_memory(request))
        if isinstance(request, protocol.WatchCasts):
            return (yield from watch_casts(self._training))
        if isinstance(request, protocol.CountFlops):
            return (yield from limits.count_flops())
        if isinstance(request, protocol.MeasureMatmul):
            synchronize = self._phases.clock.synchronize
            return limits.matmul_rate(self._training, request.precision, synchronize)
        if isinstance(request, protocol.AskPlugin):
            return (yield from self._ask_plugin(request.plugin))
        return (yield from answers.answer(self._phases, request, process.own_folder()))

    def _run_block(self, block: RunBlock) -> Generator[None, None, BlockTiming]:
        clock, ranges = self._phases.clock, self._phases.ranges
        if block.core is not None:
            process.move_to_core(block.core + self._training.rank * self._training.cores)
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(ranges.around_steps("stack " + self._instructions.label))
            tracer = Tracer(self._phases, block.trace_into) if block.trace_into else None
            with emptying_loader_queues() if block.empties_queue else contextlib.nullcontext():
                for _ in range(block.lead_in):
                    yield
            if tracer:
                contexts.enter_context(tracer.record())
            if block.measured:
                contexts.enter_context(ranges.around_steps("PROFILE"))
            if block.measured and self._instructions.mode.profiling.op_ranges:
                contexts.enter_context(operator_ranges(clock.synchronize))
            self.samples = 0
            self.tokens.start(self._training)
            clock.start(block.by_phase)
            for _ in range(block.steps):
                yield
            self._has_stepped = True
            return replace(
                clock.stop(),
                samples=self.samples,
                tokens=self.tokens.stop(),
                padded_tokens=self.tokens.padded,
            )

    def _follow_memory(self, request: FollowMemory) -> Generator[None, None, bool]:
        if self._memory is None:  # the built-in workload has not taken a step yet
            self._memory = MemoryFollower(self._training, process.own_folder(), True)
            self._memory.attach(self._phases)
            yield
        yield from self._memory.follow(request.seconds, request.settling_seconds)
        return True

    def _ask_plugin(self, spec: protocol.PluginSpec) -> Generator[None, None, Answer]:
        training = self._training
        if isinstance(plugin := load(spec), str):
            return Answer(unavailable=plugin)
        reason = plugin.why_unavailable(training)
        if plugin.has_to_watch and training.host == "script" and not reason:
            self._phases.stack.watchers.append(plugin)
            yield
            reason = plugin.why_unavailable(training)
        if reason or not self._has_stepped:
            return Answer(unavailable=reason)
        edits = plugin.call("edits", training=training)
        return Answer(
            in_effect=bool(plugin.call("in_effect", training=training)),
            choices=[str(choice) for choice in plugin.call("choices", training=training) or ()],
            saving=float(plugin.call("saving", training=training) or 0),
            switches=can_switch(plugin, self._phases.stack),
            edits=None if edits is None else list(map(self._edit_fields, edits)),
            takes_over=bool({"step", "optimizer"} & set(plugin.hooks)),
        )

    def _edit_fields(self, edit: Edit) -> dict[str, str]:
        """Return the edit's fields, with its site in the user's own file and not in a copy."""
        file, _, line = edit.site.rpartition(":")
        real = os.path.realpath(file).removeprefix(self._instructions.copied_under)
        return vars(edit) | ({"site": f"{real}:{line}"} if file else {})

    def _check_steps(self, request: CheckSteps) -> Generator[None, None, CheckReport]:
        assert self._check is not None
        stack, passes = self._phases.stack, (self._phases.forward, self._phases.backward)
        rounding = Rounding(request.bits, lambda: any(phase.is_open for phase in passes))
        # Rounding cannot intercept the operators inside compiled code.
        is_rounding = request.bits and not has_compiled()
        with rounding if is_rounding else contextlib.nullcontext(), accurate_batch_norm():
            report = yield from self._check.steps(request)
        effects = [plugin.call("in_effect", training=self._training) for plugin in stack.asked]
        report.in_effect = [None if effect is None else bool(effect) for effect in effects]
        report.details = status(stack).details
        return report
