"""Takes the agent's place in a script's real run, where no coordinator asks for timed blocks."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable, Generator
from pathlib import Path

from perfadvisor.protocol import Instructions, RunSummary, Status, encode
from perfadvisor.worker.faults import describe_error
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.ranges import operator_ranges
from perfadvisor.worker.status import status
from perfadvisor.worker.tracing import Tracer


def _warn_not_saved(what: str, error: Exception) -> None:
    print(f"perfadvisor: {what} could not be saved: {describe_error(error)}", file=sys.stderr)


class RealRun:
    def __init__(
        self,
        instructions: Instructions,
        phases: Phases,
        complete: Callable[[Status], Status],
        folder: Path | None,
    ) -> None:
        self.samples = 0
        self._instructions, self._phases, self._complete = instructions, phases, complete
        self._file = folder and folder / f"summary-{phases.stack.training.rank}"
        self._steps = self._samples = 0
        self._began = self._latest = time.perf_counter()
        self._recorder = self._record()
        # Unlike atexit, this also runs at the end of an mp.spawn rank.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def between_steps(self) -> None:
        self._steps += 1
        self._latest, self._samples = time.perf_counter(), self.samples
        next(self._recorder, None)

    def _record(self) -> Generator[None, None, None]:
        """Mark and trace the requested steps. This generator is resumed after each step."""
        ranges, profiling = self._phases.ranges, self._instructions.mode.profiling
        self._warn_of_idle_plugins()
        self._write_summary()
        with ranges.around_steps("stack " + self._instructions.label):
            tracer = Tracer(self._phases, profiling.trace_into) if profiling.trace_into else None
            for _ in range(profiling.warm_up - 1):
                yield
            self._steps, self.samples, self._began = 0, 0, time.perf_counter()
            with contextlib.ExitStack() as contexts:
                if tracer:
                    contexts.enter_context(tracer.record())
                contexts.enter_context(ranges.around_steps("PROFILE"))
                if profiling.op_ranges:
                    contexts.enter_context(operator_ranges(self._phases.clock.synchronize))
                for _ in range(profiling.steps or sys.maxsize):
                    yield
            while True:
                yield

    def _warn_of_idle_plugins(self) -> None:
        training = self._phases.stack.training
        if training.rank != 0:
            return
        for plugin in self._phases.stack.plugins:
            if reason := plugin.why_unavailable(training):
                print(
                    f"perfadvisor: {plugin.metadata().name} may have no effect: {reason}",
                    file=sys.stderr,
                )

    def _finish(self) -> None:
        try:
            self._recorder.close()  # this saves a trace that the end of the script cut short
        except Exception as error:
            if self._instructions.mode.profiling.trace_into:  # otherwise nothing is lost
                _warn_not_saved("the trace", error)
        self._write_summary()

    def _write_summary(self) -> None:
        if self._file is None:
            return
        try:
            rank_status = self._complete(status(self._phases.stack))
            summary = RunSummary(
                rank_status, self._steps, self._samples, self._latest - self._began
            )
            partial = self._file.with_name(f"partial-{os.getpid()}")
            partial.write_bytes(encode(summary))
            partial.replace(self._file)
        except Exception as error:  # a missing summary must never stop the user's training
            _warn_not_saved("the summary of this run", error)
