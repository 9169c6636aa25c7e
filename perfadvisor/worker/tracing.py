"""Records a PyTorch profiler trace with our phases, plus facts that only a live run can show."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from perfadvisor.worker import process
from perfadvisor.worker.clock import PageFaults
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.torch_compat import has_compiled, is_profiled, record_operators

#: Each of these tensor methods makes the host wait until the GPU has caught up.
_HOST_READS = ["item", "tolist", "cpu", "nonzero"]
_HOST_READS += [f"__{name}__" for name in ("bool", "float", "int", "format", "repr")]


def _stop_recording_in_child() -> None:
    if _recording and is_profiled():  # or a loader worker's memory would grow without end
        record_operators(False)


_recording: set[Tracer] = set()
os.register_at_fork(after_in_child=_stop_recording_in_child)


class Tracer:
    def __init__(self, phases: Phases, folder: str, for_lines: bool = False) -> None:
        self._phases, self._training = phases, phases.stack.training
        self.file = Path(folder, f"rank{self._training.rank}.json")
        self._for_lines = for_lines
        self._reads: collections.Counter[tuple[str, int, str]] = collections.Counter()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        activities = [torch.profiler.ProfilerActivity.CPU]
        # CUPTI serves one profiler in a process, and Nsight Systems has it already.
        if self._training.device.type == "cuda" and not process.profiler_attached():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        self._profiler = torch.profiler.profile(activities=activities, profile_memory=for_lines)
        self._profiler.prepare_trace()  # this is slow, so let some steps run before `record`
        self._faults, self._first_step = PageFaults(), phases.ranges.steps

    def _counting_calls(self, owner: Any, name: str) -> Any:
        original = getattr(owner, name)

        def counted(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._phases.clock.phase != "data":
                caller = sys._getframe(1)
                is_on_device = owner is not torch.Tensor or args[0].device == self._training.device
                if is_on_device and process.is_user_file(caller.f_code.co_filename):
                    self._reads[caller.f_code.co_filename, caller.f_lineno, name.strip("_")] += 1
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, counted)

    def _faults_per_step(self) -> tuple[float, float]:
        """Return the page faults and their milliseconds per step, since the last call."""
        steps, (faults, seconds) = self._phases.ranges.steps, self._faults.so_far()
        taken, self._faults, self._first_step = steps - self._first_step, PageFaults(), steps
        return (faults / taken, 1000 * seconds / taken) if taken else (0.0, 0.0)

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            # Compiled code would notice the patches, and compile again.
            if not (has_compiled() or self._for_lines):
                for name in _HOST_READS:
                    patches.enter_context(self._counting_calls(torch.Tensor, name))
                patches.enter_context(self._counting_calls(torch.cuda, "synchronize"))
            self._phases.clock.synchronize()
            faults_before, first_step = self._faults_per_step(), self._first_step
            self._profiler.start_trace()
            _recording.add(self)
            try:
                with self._phases.ranges.shown_to_profiler():
                    yield
            finally:  # also when a script ends before the last step
                _recording.remove(self)
                record_operators(True)
                self._phases.clock.synchronize()
                # Both counts can be too high: earlier steps may still be warming up, and the
                # profiler's own buffers cause faults.
                faults = min(faults_before, self._faults_per_step())
                self._save(faults, max(1, self._first_step - first_step))

    def _save(self, faults: tuple[float, float], steps: int) -> None:
        reads = [(*place, count / steps) for place, count in self._reads.most_common(5)]
        facts = {
            "optimizations": [plugin.metadata().name for plugin in self._phases.stack.plugins],
            "is_on_gpu": self._training.device.type == "cuda",
            "page_faults": faults[0],
            "page_fault_ms": faults[1],
            "allocator_is_tuned": "MALLOC_TRIM_THRESHOLD_" in os.environ,
            "host_reads": {
                f"{Path(file).name}:{line} ({method})": count for file, line, method, count in reads
            },
            "host_read_places": reads,
        }
        self._profiler.add_metadata_json("perfadvisor", json.dumps(facts))
        self._profiler.stop_trace()
        self._profiler.export_chrome_trace(str(self.file))
