"""Takes the agent's place in `perfadvisor run -- COMMAND`, where nobody takes turns."""

from __future__ import annotations

import contextlib
import json
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from perfadvisor.worker.agent import status
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.ranges import operator_ranges
from perfadvisor.worker.tracing import Tracer


class RealRun:
    def __init__(
        self,
        instructions: dict[str, Any],
        phases: Phases,
        facts: Callable[[], Any],
        folder: Path | None,
    ) -> None:
        self.samples = 0
        self._instructions, self._phases, self._facts = instructions, phases, facts
        self._file = folder and folder / f"summary-{phases.stack.training.rank}"
        self._steps = self._samples = 0
        self._began = self._latest = time.perf_counter()
        self._course = self._follow()
        # Unlike atexit, this also runs at the end of an mp.spawn rank.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def between_steps(self) -> None:
        self._steps += 1
        self._latest, self._samples = time.perf_counter(), self.samples
        next(self._course, None)

    def _follow(self) -> Generator[None, None, None]:
        ranges, warm_up = self._phases.ranges, self._instructions["warm_up"]
        self._warn_of_idle_plugins()
        self._write_summary()
        with ranges.around_steps("stack " + self._instructions["label"]):
            folder = self._instructions["trace_into"]
            tracer = Tracer(self._phases, folder) if folder else None
            for _ in range(warm_up - 1):
                yield
            self._steps, self.samples, self._began = 0, 0, time.perf_counter()
            with contextlib.ExitStack() as opened:
                if tracer:
                    opened.enter_context(tracer.record())
                opened.enter_context(ranges.around_steps("PROFILE"))
                if self._instructions["op_ranges"]:
                    opened.enter_context(operator_ranges(self._phases.clock.synchronize))
                for _ in range(self._instructions["steps"] or sys.maxsize):
                    yield
            while True:
                yield

    def _warn_of_idle_plugins(self) -> None:
        training = self._phases.stack.training
        for plugin in self._phases.stack.plugins if training.rank == 0 else ():
            if reason := plugin.why_unavailable(training):
                print(
                    f"perfadvisor: {plugin.card().name} may have no effect: {reason}",
                    file=sys.stderr,
                )

    def _finish(self) -> None:
        with contextlib.suppress(Exception):
            self._course.close()  # which saves a trace that the script's end cut short
        self._write_summary()

    def _write_summary(self) -> None:
        if self._file is None:
            return
        seconds = self._latest - self._began
        summary = {"steps": self._steps, "samples": self._samples, "seconds": seconds}
        with contextlib.suppress(Exception):  # our figures must never cost the user a training run
            partial = self._file.with_name(f"partial-{os.getpid()}")
            partial.write_text(json.dumps(status(self._phases.stack) | self._facts() | summary))
            partial.replace(self._file)
