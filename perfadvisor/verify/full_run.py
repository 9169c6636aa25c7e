"""Runs a training from start to end, and collects its losses in the coordinator."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perfadvisor.measure.timeouts import SLOW_START_SECONDS
from perfadvisor.process.launcher import Processes
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import WorkerFailed, failure_of
from perfadvisor.protocol import (
    CURVE_FILE,
    HEARTBEAT_FILE,
    CurvePart,
    Fault,
    Mode,
    Proof,
    Status,
    decode,
)
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.worker.faults import read_faults

_POLL_SECONDS = 0.05


@dataclass
class FullRun:
    seconds: float = 0.0
    #: The first rank's losses. NaN stays NaN, and a step with no loss has None.
    losses: list[float | None] = field(default_factory=list)
    fallbacks: list[tuple[int, str, str]] = field(default_factory=list)
    statuses: dict[int, Status] = field(default_factory=dict)
    failure: WorkerFailed | None = None
    #: The number of steps that finished.
    steps: int = 0

    def add(self, part: CurvePart) -> None:
        self.losses += part.losses if part.rank == 0 else []
        self.fallbacks += part.fallbacks
        self.steps = len(self.losses)
        if part.status:
            self.statuses[part.rank] = part.status


def _read_new_parts(folder: Path, offsets: dict[Path, int], run: FullRun) -> None:
    for path in folder.glob(f"{CURVE_FILE}-*"):
        with path.open("rb") as file:
            file.seek(offsets.get(path, 0))
            for line in (line for line in file if line.endswith(b"\n")):
                run.add(decode(line, CurvePart))
                offsets[path] = offsets.get(path, 0) + len(line)


def _heartbeat(folder: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError):  # the worker has not written it yet
        return (folder / HEARTBEAT_FILE).read_bytes()
    return b""


def _fault_at_the_end(processes: Processes, steps: int) -> Fault | None:
    # A wrapper such as `python train.py | tee log` exits with 0 after a crash.
    if any(processes.exit_codes()) or any(f.is_fatal for f in read_faults(processes.folder)):
        return processes.fault()
    explain = processes.launch.why_no_step
    return explain(processes.folder, None) if explain and not steps else None


def run_whole(
    scratch: Scratch,
    target: Target,
    stack: Sequence[PluginInfo],
    proof: Proof,
    timeout: float | None,
    on_step: Callable[[int], None],
) -> FullRun:
    """Run the target until it ends, or until `proof.steps` are done."""
    run = FullRun()
    fault: Fault | None = None
    silence = 0.0
    offsets: dict[Path, int] = {}
    sign_of_life: object = None
    began = time.monotonic()
    mode = Mode(proof=proof)
    with contextlib.closing(Processes(scratch, target, stack, mode)) as processes:
        while not fault:
            codes = processes.exit_codes()
            _read_new_parts(processes.folder, offsets, run)
            run.seconds = time.monotonic() - began
            on_step(run.steps)
            if run.steps >= (proof.steps or math.inf):
                run.losses, run.steps = run.losses[: proof.steps], proof.steps or 0
                run.fallbacks = [fallback for fallback in run.fallbacks if fallback[0] < run.steps]
                return run
            if any(codes) or None not in codes:
                fault = _fault_at_the_end(processes, run.steps)
                break
            time.sleep(_POLL_SECONDS)
            fault = processes.write_limit_fault()
            latest = run.steps, _heartbeat(processes.folder)
            # Counted in polls, so that time spent suspended (Ctrl-Z) is not taken for a hang.
            silence = silence + _POLL_SECONDS if latest == sign_of_life else 0.0
            sign_of_life = latest
            if silence > (timeout or SLOW_START_SECONDS):
                fault = Fault("hung", f"hung (waited {silence:.0f} s; --timeout raises this limit)")
        run.steps = max(run.steps, int((_heartbeat(processes.folder).split() or [b"0"])[0]))
        # A script that ends with os._exit does not write its last losses.
        run.losses += [None] * (run.steps - len(run.losses))
        if fault and fault.kind in ("error", "exited"):
            fault.steps = run.steps
        run.failure = failure_of(processes, fault, stack) if fault else None
    return run
