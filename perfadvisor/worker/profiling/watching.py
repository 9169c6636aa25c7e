"""Times steps without a profiler, and samples where the script is between them."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader

from perfadvisor.protocol import encode
from perfadvisor.worker import process
from perfadvisor.worker.clock import OTHER, PageFaults
from perfadvisor.worker.devices import device_of
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.profiling import padding
from perfadvisor.worker.profiling.lines import describe, frames_of, is_followed
from perfadvisor.worker.profiling.messages import Padding, Sample, Watched
from perfadvisor.worker.torch_compat import MODULE_CALL

#: The interval is long, because each sample takes the GIL from the script.
_SAMPLE_SECONDS = 0.01
_OVERDUE_SECONDS = 0.5
_MAX_INPUTS = 32


class Watcher:
    """Observes steps. Create it at the end of a step, and call `lap` after each later one."""

    def __init__(self, phases: Phases, overdue_file: Path | None) -> None:
        self._phases, self._overdue_file = phases, overdue_file
        self._samples: dict[Any, Sample] = {}
        self._inputs: list[padding.Named] = []
        self._laps = self._synced_forwards = 0
        self._stopping = threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)
        self._sampler.start()
        self._faults = PageFaults()
        phases.on_forward = self._saw_forward
        phases.clock.start(by_phase=True)

    def _saw_forward(self, module: Any, args: Any, kwargs: Any) -> None:
        self._phases.stack.training.detects_anomalies |= torch.is_anomaly_enabled()
        if len(self._inputs) < _MAX_INPUTS:
            self._inputs.append(list(itertools.islice(padding.candidates("", (args, kwargs)), 8)))
        replicas: list[DistributedDataParallel] = self._phases.stack.training.replicas
        self._synced_forwards += any(
            replica.require_backward_grad_sync for replica in replicas[-1:]
        )

    def _keep_sampling(self) -> None:
        clock, main = self._phases.clock, threading.main_thread().ident or 0
        last = last_written = time.perf_counter()
        lap, outside = 0, 0.0
        while not self._stopping.wait(_SAMPLE_SECONDS):
            seconds, last = time.perf_counter() - last, time.perf_counter()
            if lap != self._laps:
                lap, outside = self._laps, 0.0
            if clock.phase != OTHER and not clock.pause_kind:
                continue
            places = [
                (frame.f_code, frame.f_lineno or 0)
                for frame in frames_of(sys._current_frames()[main])
            ]
            sample = self._sample(lap, clock.pause_kind, places)
            sample.seconds, outside = sample.seconds + seconds, outside + seconds
            if self._overdue_file and min(outside, last - last_written) > _OVERDUE_SECONDS:
                last_written = last
                # The file only helps to explain a timeout, and the next write tries again.
                with contextlib.suppress(OSError):
                    self._overdue_file.write_bytes(
                        encode(Sample(**{**vars(sample), "seconds": outside}))
                    )

    def _sample(self, lap: int, pause_kind: str, places: list[tuple[Any, int]]) -> Sample:
        in_torch = any(
            code is MODULE_CALL or code.co_filename == dataloader.__file__ for code, _ in places
        )
        from_user = itertools.dropwhile(
            lambda at: not process.is_user_file(at[0].co_filename), places
        )
        kept = [(code, line) for code, line in from_user if is_followed(code.co_filename)]
        key = (lap, pause_kind, in_torch, *((id(code), line) for code, line in kept))
        if key not in self._samples:
            self._samples[key] = Sample(
                lap, pause_kind, [describe(*at) for at in kept], in_torch, 0.0
            )
        return self._samples[key]

    def lap(self) -> None:
        self._phases.clock.lap()
        self._laps += 1

    def stop(self) -> Watched:
        laps, (faults, fault_seconds) = self._phases.clock.stop().laps, self._faults.so_far()
        self._stopping.set()
        self._sampler.join()
        self._phases.on_forward = None
        if self._overdue_file:
            self._overdue_file.unlink(missing_ok=True)
        total = Padding()
        for inputs in self._inputs:
            padding.add_padding(total, inputs)
        samples = [sample for sample in self._samples.values() if sample.lap < len(laps)]
        tail = [sample for sample in self._samples.values() if sample.lap == len(laps)]
        watched = Watched(laps, samples, faults, fault_seconds, total, self._synced_forwards, tail)
        watched.validates_with_gradients = self._phases.validates_with_gradients
        training = self._phases.stack.training
        device = device_of(training.device)
        watched.peak_bytes, watched.fallbacks = device.peak_bytes(), dict(training.stepped_aside)
        watched.cache_bytes = 0 if device.is_gpu else sum(training.cache_bytes.values())
        return watched
