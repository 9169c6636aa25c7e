"""Detects other load on the machine, and tells whether two workers fit in its memory."""

import collections
import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
import pynvml

from perfadvisor.process.worker import Worker
from perfadvisor.protocol import Status

_SECONDS_BETWEEN_READINGS = 2
#: The machine is busy if others use this share of our cores. An idle desktop stays well below.
BUSY_SHARE = 0.07
#: A rung may need more memory than the baseline.
MEMORY_MARGIN = 1.15
#: torch's own count of GPU memory leaves out the CUDA context.
CUDA_CONTEXT_BYTES = 600 * 2**20
# The bits are from nvml.h. The software power cap (0x4) is left out, since most GPUs reach it under
# full load.
_THROTTLING = {0x8: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "its power supply"}


def _machine_cpu_seconds() -> float:
    cores = os.sched_getaffinity(0)
    times = [cpu for core, cpu in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
    return float(sum(cpu.user + cpu.nice + cpu.system + cpu.steal for cpu in times))


def _others_cpu_seconds(workers: Sequence[Worker]) -> float:
    ours = time.process_time() + sum(worker.processes.cpu_seconds() for worker in workers)
    return _machine_cpu_seconds() - ours


def _handle(uuid: str) -> Any:
    """torch does not say whether a UUID is a whole GPU's or a MIG slice's, so both are tried."""
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(uuid.replace("GPU-", "MIG-", 1))


class Monitor:
    """Tracks what can distort a timing: other processes on our CPUs or GPUs, and GPU throttling."""

    def __init__(self) -> None:
        self.gpu_uuids: set[str] = set()
        self._seconds = self._others_seconds = self._next_reading = 0.0
        self._gpu_processes = 0
        self._throttled: set[str] = set()

    @contextlib.contextmanager
    def _gpus(self) -> Iterator[list[Any]]:
        """Yield NVML's handles of the GPUs in use.

        NVML may be missing, or refuse any query. Its errors are ignored, also in the caller's
        block, since its readings only feed warnings.
        """
        handles: list[Any] = []
        with contextlib.ExitStack() as opened:
            opened.enter_context(contextlib.suppress(pynvml.NVMLError))
            with contextlib.suppress(pynvml.NVMLError):
                if self.gpu_uuids:
                    pynvml.nvmlInit()
                    opened.callback(pynvml.nvmlShutdown)
                    handles = [_handle(uuid) for uuid in self.gpu_uuids]
            yield handles

    def before_pair(self) -> None:
        """Count the other processes on our GPUs. Call it while none of our workers is alive."""
        # Telling our own processes by their pids would fail in a container, which renumbers them.
        with self._gpus() as gpus:
            for gpu in gpus:
                others = len(pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))
                self._gpu_processes = max(self._gpu_processes, others)

    @contextlib.contextmanager
    def during(self, workers: Sequence[Worker]) -> Iterator[None]:
        """Add up the CPU time that other processes take while these workers are being timed."""
        began, others = time.monotonic(), _others_cpu_seconds(workers)
        yield
        # Other nodes of the job may run on this machine. They are ours, but we cannot tell their
        # CPU time from that of strangers.
        has_local_nodes = any(
            (parts := worker.processes.parts) and not parts.nodes.are_separate_machines
            for worker in workers
        )
        if not (has_local_nodes or any(worker.processes.has_ended() for worker in workers)):
            self._seconds += time.monotonic() - began
            self._others_seconds += _others_cpu_seconds(workers) - others
        self.after_block()

    def after_block(self) -> None:
        """Check for GPU throttling right after a block, before the idle GPU recovers.

        The query takes time, so most calls skip it.
        """
        if not self.gpu_uuids or time.monotonic() < self._next_reading:
            return
        self._next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
        with self._gpus() as gpus:
            for gpu in gpus:
                reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)
                self._throttled |= {cause for bit, cause in _THROTTLING.items() if reasons & bit}

    def mark(self) -> tuple[float, float]:
        """Return the current counters, to pass to `busy_share` later."""
        return self._seconds, self._others_seconds

    def busy_share(self, since: tuple[float, float] = (0.0, 0.0)) -> float:
        """Return the share of our cores that other processes used while we were timing."""
        seconds, others = self._seconds - since[0], self._others_seconds - since[1]
        return others / max(seconds, 1.0) / len(os.sched_getaffinity(0))

    def warnings(self) -> list[str]:
        warnings = []
        if (share := self.busy_share()) > BUSY_SHARE:
            warnings.append(
                f"The machine was busy: other processes took {share:.0%} of its CPU time, which "
                "widens the intervals and slows every run. Stop them, or raise --budget."
            )
        if self._gpu_processes:
            warnings.append(
                f"The GPU was shared with {self._gpu_processes} other process(es), which distorts "
                "the times. Find them with nvidia-smi, or set CUDA_VISIBLE_DEVICES."
            )
        if self._throttled:
            warnings.append(
                f"The GPU's clocks were throttled by {' and '.join(sorted(self._throttled))}. "
                "Let it cool, or lock its clocks with nvidia-smi -lgc."
            )
        return warnings


def second_worker_fits(statuses: Sequence[Status]) -> bool:
    """Whether a second worker would fit in memory beside the running one with these `statuses`."""
    # The free memory must hold all of the second worker, and the growth of the first.
    margin = 2 * MEMORY_MARGIN - 1
    host_bytes: collections.Counter[str] = collections.Counter()
    gpu_bytes: collections.Counter[str] = collections.Counter()
    for rank in statuses:
        host_bytes[rank.machine] += round(margin * rank.resident_bytes)
        if rank.gpu:
            gpu_bytes[rank.gpu.uuid] += round(margin * rank.gpu.reserved_bytes) + CUDA_CONTEXT_BYTES
    return all(
        host_bytes[rank.machine] <= rank.free_bytes
        and (rank.gpu is None or gpu_bytes[rank.gpu.uuid] <= rank.gpu.free_bytes)
        for rank in statuses
    )
