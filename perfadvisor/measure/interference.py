"""Notices what else is using the machine, and whether two workers fit in it."""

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
BUSY_SHARE = 0.07  # of our cores; an idle desktop stays well under it
# A rung may need more than the baseline, and a GPU context is not in torch's count.
MEMORY_MARGIN = 1.15
CUDA_CONTEXT_BYTES = 600 * 2**20
# From nvml.h. The software power cap (0x4) is left out: most GPUs sit at it under full load.
_THROTTLING = {0x8: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "its power supply"}


def _machine_cpu_seconds() -> float:
    cores = os.sched_getaffinity(0)
    times = [each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
    return float(sum(each.user + each.nice + each.system + each.steal for each in times))


def _others_cpu_seconds(workers: Sequence[Worker]) -> float:
    ours = time.process_time() + sum(worker.processes.cpu_seconds() for worker in workers)
    return _machine_cpu_seconds() - ours


def _handle(uuid: str) -> Any:
    """torch gives a bare UUID, and NVML wants to be told whether that is a slice's."""
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(uuid.replace("GPU-", "MIG-", 1))


class Monitor:
    def __init__(self) -> None:
        self.gpu_uuids: set[str] = set()
        self._seconds = self._others_seconds = self._next_reading = 0.0
        self._gpu_processes = 0
        self._throttled: set[str] = set()

    @contextlib.contextmanager
    def _gpus(self) -> Iterator[list[Any]]:
        """NVML's handles of the GPUs in use. NVML may be absent, or refuse any question."""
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
        # None of our workers is alive now. That is surer than pids, which a container renumbers.
        with self._gpus() as gpus:
            for gpu in gpus:
                others = len(pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))
                self._gpu_processes = max(self._gpu_processes, others)

    @contextlib.contextmanager
    def during(self, workers: Sequence[Worker]) -> Iterator[None]:
        began, others = time.monotonic(), _others_cpu_seconds(workers)
        yield
        # Other nodes on this machine are ours too, and their time is not known here.
        is_shared = any((parts := w.processes.parts) and not parts.nodes.are_apart for w in workers)
        if not (is_shared or any(worker.processes.has_ended() for worker in workers)):
            self._seconds += time.monotonic() - began
            self._others_seconds += _others_cpu_seconds(workers) - others
        self.after_block()

    def after_block(self) -> None:
        """At once, before an idle GPU recovers; but seldom, since asking takes time."""
        if not self.gpu_uuids or time.monotonic() < self._next_reading:
            return
        self._next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
        with self._gpus() as gpus:
            for gpu in gpus:
                reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
                self._throttled |= {cause for bit, cause in _THROTTLING.items() if reasons & bit}

    def mark(self) -> tuple[float, float]:
        return self._seconds, self._others_seconds

    def busy_share(self, since: tuple[float, float] = (0.0, 0.0)) -> float:
        """Of our cores, what other processes took while we were timing."""
        seconds, others = self._seconds - since[0], self._others_seconds - since[1]
        return others / max(seconds, 1.0) / len(os.sched_getaffinity(0))

    def warnings(self) -> list[str]:
        found = []
        if (share := self.busy_share()) > BUSY_SHARE:
            found.append(
                f"The machine was busy: other processes took {share:.0%} of its CPU time, which "
                "widens the intervals and slows both sides. Stop them, or raise --budget."
            )
        if self._gpu_processes:
            found.append(
                f"The GPU was shared with {self._gpu_processes} other process(es), so its times "
                "are not its own. Find them with nvidia-smi, or set CUDA_VISIBLE_DEVICES."
            )
        if self._throttled:
            found.append(
                f"The GPU's clocks were throttled by {' and '.join(sorted(self._throttled))}. "
                "Let it cool, or lock its clocks with nvidia-smi -lgc."
            )
        return found


def second_worker_fits(statuses: Sequence[Status]) -> bool:
    """Asked while one worker is alive, with its ranks' statuses."""
    margin = 2 * MEMORY_MARGIN - 1
    idle: collections.Counter[str] = collections.Counter()
    reserved: collections.Counter[str] = collections.Counter()
    for each in statuses:
        idle[each.machine] += round(margin * each.resident_bytes)
        if each.gpu:
            reserved[each.gpu.uuid] += round(margin * each.gpu.reserved_bytes) + CUDA_CONTEXT_BYTES
    return all(
        idle[each.machine] <= each.free_bytes
        and (each.gpu is None or reserved[each.gpu.uuid] <= each.gpu.free_bytes)
        for each in statuses
    )
