"""Runs a training once to measure its memory: with its largest batch, validation and saving."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from perfadvisor.measure.timeouts import Timeouts
from perfadvisor.process.worker import OutOfTime, Worker, WorkerFailed
from perfadvisor.protocol import Mode, decode
from perfadvisor.worker.memory.messages import REPORT_FILES, FollowMemory, MemoryReport

#: The time for ordinary steps, and again for further epochs' ends.
STEPPING_SECONDS = 0.7
#: The same for a rough run, whose step time chooses between setups.
ROUGH_STEPPING_SECONDS = 2.5
#: The heap gets at most this share of a run's time to settle.
SETTLING_SHARE = 0.3
#: Batches are made smaller by these factors in turn, until a script that does not fit runs.
DIVISORS = (2, 4, 16, 64)


@dataclass
class MemoryRun:
    #: The report of the rank that ran out of memory, or else of the one that needs the most.
    report: MemoryReport
    failure: WorkerFailed | None = None
    #: False if the time ran out first, as in a long validation.
    is_complete: bool = True
    has_ended: bool = False
    copied_under: str = ""

    @property
    def is_out_of_memory(self) -> bool:
        return bool(self.failure and self.failure.fault.kind == "out_of_memory")

    @property
    def total_bytes(self) -> int:
        """The peak, with what a limit also counts: loader workers, or CUDA graphs' pools."""
        return self.report.peak_bytes + self.report.loader_worker_bytes + self.report.pooled_bytes


def follow_memory(
    start: Callable[[Mode], Worker],
    timeouts: Timeouts,
    mode: Mode,
    seconds: float,
    is_rough: bool = False,
) -> MemoryRun:
    """Run the training, for up to `seconds` after its first step and a few more steps' time.

    A rough run is quicker, and may find a lower peak, since the heap gets no time to settle.
    """
    settled = FollowMemory(STEPPING_SECONDS, SETTLING_SHARE * seconds)
    request = FollowMemory(ROUGH_STEPPING_SECONDS, 0) if is_rough else settled
    run = MemoryRun(MemoryReport())
    with start(mode) as worker:
        run.copied_under = worker.processes.launch.copied_under
        try:
            worker.wait_until_ready(timeouts.seconds(worker.stack, starting=True))
            worker.deadline = min(worker.deadline, time.monotonic() + seconds)
            worker.ask(request, timeouts.seconds(worker.stack, steps=4) + request.settling_seconds)
        except WorkerFailed as failure:
            run.has_ended = failure.fault.kind == "finished"
            run.failure = None if run.has_ended else failure
        except OutOfTime:
            if time.monotonic() > timeouts.deadline:
                raise
            run.is_complete = False
        reports = []
        for file in worker.processes.folder.glob(REPORT_FILES):
            with contextlib.suppress(OSError):  # without its report, the other ranks' still count
                reports.append(decode(file.read_bytes(), MemoryReport))
    run.report = max(
        reports,
        key=lambda report: (bool(report.asked_bytes), report.peak_bytes),
        default=run.report,
    )
    return run
