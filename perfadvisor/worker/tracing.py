"""Records a PyTorch profiler trace with our phases in it, and what only a live run can show."""

from __future__ import annotations

import collections
import contextlib
import json
import mmap
import os
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from perfadvisor.worker import process
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.torch_compat import has_compiled

#: Each makes the host wait until the GPU has caught up.
_HOST_READS = ["item", "tolist", "cpu", "nonzero"]
_HOST_READS += [f"__{name}__" for name in ("bool", "float", "int", "format", "repr")]
_PROBE_BYTES = 2**22


def _seconds_per_fault() -> float:
    with mmap.mmap(-1, _PROBE_BYTES, flags=mmap.MAP_PRIVATE) as fresh:
        faults, began = _usage().ru_minflt, time.perf_counter()
        fresh[:: mmap.PAGESIZE] = bytes(_PROBE_BYTES // mmap.PAGESIZE)
        fresh.close()  # giving pages back is part of their cost
        return (time.perf_counter() - began) / max(1, _usage().ru_minflt - faults)


def _usage() -> Any:
    return resource.getrusage(resource.RUSAGE_SELF)


class Tracer:
    def __init__(self, phases: Phases, folder: str) -> None:
        self._phases, self._training = phases, phases.stack.training
        self._file = Path(folder, f"rank{self._training.rank}.json")
        self._reads: collections.Counter[str] = collections.Counter()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        activities = [torch.profiler.ProfilerActivity.CPU]
        if self._training.device.type == "cuda":
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        self._profiler = torch.profiler.profile(activities=activities)
        self._profiler.prepare_trace()  # slow, so some steps should follow before `record`

    def _watching(self, owner: Any, name: str) -> Any:
        original = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._phases.clock.phase != "data":
                caller = sys._getframe(1)
                is_there = owner is not torch.Tensor or args[0].device == self._training.device
                if is_there and process.is_users_file(caller.f_code.co_filename):
                    where = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
                    self._reads[f"{where} ({name.strip('_')})"] += 1
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, watched)

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        ranges = self._phases.ranges
        with contextlib.ExitStack() as patches:
            if not has_compiled():  # compiled code would notice the patches, and compile again
                for name in _HOST_READS:
                    patches.enter_context(self._watching(torch.Tensor, name))
                patches.enter_context(self._watching(torch.cuda, "synchronize"))
            self._phases.clock.synchronize()
            self._profiler.start_trace()
            before, first_step = _usage(), ranges.steps
            try:
                with ranges.shown_to_profiler():
                    yield
            finally:  # also when a script ends before the last step
                self._phases.clock.synchronize()
                self._save(before, max(1, ranges.steps - first_step))

    def _save(self, before: Any, steps: int) -> None:
        after = _usage()
        faults = after.ru_minflt - before.ru_minflt
        seconds = min(after.ru_stime - before.ru_stime, faults * _seconds_per_fault())
        facts = {
            "optimizations": [plugin.card().name for plugin in self._phases.stack.plugins],
            "page_faults": faults / steps,
            "page_fault_ms": 1000 * seconds / steps,
            "allocator_is_tuned": "MALLOC_TRIM_THRESHOLD_" in os.environ,
            "host_reads": {where: count / steps for where, count in self._reads.most_common(5)},
        }
        self._profiler.add_metadata_json("perfadvisor", json.dumps(facts))
        self._profiler.stop_trace()
        self._profiler.export_chrome_trace(str(self._file))
