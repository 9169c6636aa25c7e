"""Follows one rank's memory from its start, and keeps a report on it up to date in a file."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import statistics
import time
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from perfadvisor.hooks import Training
from perfadvisor.protocol import encode
from perfadvisor.worker import process
from perfadvisor.worker.devices import device_of
from perfadvisor.worker.memory.leaks import Census, Suspect
from perfadvisor.worker.memory.ledger import Ledger, Peak
from perfadvisor.worker.memory.messages import (
    REPORT_FILES,
    START_UP,
    TRAINING,
    MemoryReport,
    SeenGrowth,
)
from perfadvisor.worker.memory.sources import HistorySource, OperatorSource, running_line
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.settings import batch_size_of

#: The report is written again when the tensors have grown by this share, or after these seconds.
_REWRITE_GROWTH, _REWRITE_SECONDS = 1.04, 0.5
#: An activity with fewer tensors sets the peak if the system's figure rose by this share in it.
_SYSTEM_RISE = 1.15
MAX_STEPS, MAX_EPOCHS, MAX_SUSPECTS = 3000, 5, 2
_SECOND_EPOCH_SECONDS = 5.0
#: A leak is watched for this long, or until it has taken this share of the free memory.
LEAK_SECONDS, LEAK_SHARE = 4.0, 0.25
#: From this many steps on, the system's own figure shows a leak's rate.
_STEPS_FOR_A_RATE = 20
#: The host's heap has settled once its peak rose by less than this factor in this many steps.
_SETTLED_RISE, _SETTLED_STEPS = 1.01, 8
_MAX_GROUPS, _MAX_CURVE_POINTS = 200, 400
_ASKED = re.compile(r"(?i)(?:tried to|unable to) allocate ([\d.]+) ([KMG]?)i?B")
Steps = Generator[None, None, None]


def _thinned(curve: list[tuple[str, int]]) -> list[tuple[str, int]]:
    """Keep the highest of each run of points, so that the peak stays in."""
    size = len(curve) // _MAX_CURVE_POINTS + 1
    runs = (curve[start : start + size] for start in range(0, len(curve), size))
    return [max(run, key=lambda point: point[1]) for run in runs]


class MemoryFollower:
    def __init__(self, training: Training, folder: Path, follows_tensors: bool) -> None:
        """Without `follows_tensors`, it reports only the system's figures, and slows nothing."""
        self.report = MemoryReport()
        self._training, self._folder, self._follows_tensors = training, folder, follows_tensors
        self._phases: Phases | None = None
        self._ledger, self._process = Ledger(), os.getpid()
        self._operators = OperatorSource(self._ledger, self._write_if_grown)
        self._operators.on_error = self.note_error
        self._source: OperatorSource | HistorySource = self._operators
        self._written_bytes, self._written_at = 2**24, 0.0
        self._system_peak, self._raised_by = 0, START_UP
        self._failed: Peak | None = None
        self._census: Census | None = None
        self._place = training.device
        self._is_writing = self._has_begun = False
        if follows_tensors:
            self._source.resume()

    def attach(self, phases: Phases) -> None:
        """Follow the training's phases. Its clock must be running for pauses to show."""
        self._phases = phases
        phases.clock.on_change = self._on_change

    def _use_the_allocators_history(self) -> None:
        device = device_of(self._training.device)
        is_due = self._source is self._operators and device.is_gpu and self._follows_tensors
        if is_due and (current := device.start_history()) is not None:
            self._operators.pause()
            self._ledger = Ledger()
            self._source = HistorySource(self._ledger, device, current)

    def _on_change(self) -> None:
        """Close the account of what the training was doing, now that it does something else."""
        assert self._phases is not None
        self._use_the_allocators_history()
        self._source.update()
        ledger, clock = self._ledger, self._phases.clock
        self._has_begun |= clock.phase == "forward"
        usual = TRAINING if self._has_begun else START_UP
        activity = clock.pause_kind if clock.pause_kind in ("validation", "saving") else usual
        self.report.has_validated |= activity == "validation"
        if self._census:
            self._census.release_unused()
        if ledger.phase in ("backward", "optimizer") and self._follows_tensors:
            self._label()
        if activity != ledger.activity:
            self._note_system_peak()
            ledger.peaks[activity].bytes = max(ledger.peaks[activity].bytes, 1)
        ledger.activity, ledger.phase = activity, clock.phase
        if time.monotonic() > self._written_at + _REWRITE_SECONDS:
            self.write()

    def _note_system_peak(self) -> None:
        if self._place != self._training.device:  # the figures so far are the host's
            self._place, self._system_peak = self._training.device, 0
            self.report.loader_worker_bytes = 0
        peak = device_of(self._training.device).peak_bytes()
        if peak > _SYSTEM_RISE * self._system_peak:
            self._raised_by = self._ledger.activity
        self._system_peak = max(self._system_peak, peak)

    def _label(self) -> None:
        training = self._training
        weights = [weight for model in training.models for weight in model.parameters()]
        states = (state for optimizer in training.optimizers for state in optimizer.state.values())
        kinds: dict[str, Iterable[Any]] = {
            "weights": [*weights, *(b for model in training.models for b in model.buffers())],
            "gradients": (weight.grad for weight in weights if weight.is_leaf),
            "optimizer": (v for state in states if isinstance(state, dict) for v in state.values()),
        }
        for kind, values in kinds.items():
            tensors = (value for value in values if isinstance(value, Tensor))
            self._ledger.label(self._source.keys_of(tensors), kind)

    def note_error(self, error: BaseException) -> None:
        """If the error is a failed allocation, report what is alive now as the peak."""
        if self.report.asked_bytes:
            return
        if not (asked := _ASKED.search(str(error))):
            with contextlib.suppress(Exception):  # a GPU that has failed answers nothing more
                self.write()
            return
        # The model may have failed on its way to the GPU.
        if isinstance(error, torch.cuda.OutOfMemoryError) and torch.cuda.is_initialized():
            if self._training.device.type != "cuda":
                self._training.device = torch.device("cuda", torch.cuda.current_device())
            self._use_the_allocators_history()
        self._source.update()
        self._failed = self._ledger.now()
        self.report.asked_bytes = round(float(asked[1]) * 1024 ** " KMG".index(asked[2] or " "))
        self.write()
        self.report.frame = running_line(error) or self.report.frame
        self._save()

    def _write_if_grown(self) -> None:
        if self._ledger.bytes > _REWRITE_GROWTH * self._written_bytes:
            self._written_bytes = self._ledger.bytes
            self.write()

    def write(self) -> None:
        if self._is_writing or os.getpid() != self._process:
            return
        self._is_writing = True
        try:
            self._fill_in()
            self._save()
        finally:
            self._is_writing, self._written_at = False, time.monotonic()

    def _fill_in(self) -> None:
        report, ledger, training = self.report, self._ledger, self._training
        device = device_of(training.device)
        self._note_system_peak()
        report.is_gpu, report.peak_bytes = device.is_gpu, self._system_peak
        report.limit_bytes = device.used_bytes() + device.free_bytes(
            process.local_ranks(training.ranks)
        )
        report.reserved_bytes, report.steps = device.peak_reserved_bytes(), ledger.step
        report.pooled_bytes = device.pooled_bytes()
        if not device.is_gpu:
            report.loader_worker_bytes = max(
                report.loader_worker_bytes, process.loader_worker_bytes()
            )
        for loader in training.loaders[:1]:
            report.batch_size = batch_size_of(loader)
        if self._phases:
            report.validates_with_gradients = self._phases.validates_with_gradients
        if report.asked_bytes and report.tensors and self._failed is None:
            return
        if self._follows_tensors:
            self._label()
        report.tensor_bytes = {name: peak.bytes for name, peak in ledger.peaks.items()}
        fullest = max(ledger.peaks, key=report.tensor_bytes.__getitem__, default=START_UP)
        # Memory outside tensors, such as a checkpoint's buffers, may set the peak elsewhere.
        is_elsewhere = self._raised_by != START_UP or self._has_only_started_high()
        report.activity = self._raised_by if is_elsewhere and not device.is_gpu else fullest
        if self._failed:
            report.activity = ledger.activity
        peak, self._failed = self._failed or ledger.peaks[report.activity], None
        report.phase, report.frame = peak.phase, peak.last.frame if peak.last else None
        report.tensors = ledger.alive_at(peak)[:_MAX_GROUPS]

    def _has_only_started_high(self) -> bool:
        """Whether the system's peak is far above what is in use since the training began."""
        used = device_of(self._training.device).used_bytes()
        return self._system_peak > _SYSTEM_RISE * (used + self._ledger.peaks[TRAINING].bytes)

    def _save(self) -> None:
        file = self._folder / REPORT_FILES.replace("*", str(self._process))
        partial = file.with_name(f"partial-{self._process}")
        partial.write_bytes(encode(self.report))
        partial.replace(file)

    def _step(self) -> Generator[None, None, float]:
        """Let one step run, and return its seconds without any pause."""
        assert self._phases is not None
        self._ledger.step += 1
        self.report.asked_bytes = None  # the script has recovered from any failed allocation
        self._phases.clock.start(by_phase=False)
        yield
        timing = self._phases.clock.stop()
        self._source.update()
        return timing.seconds - sum(seconds for _, seconds in timing.pauses)

    def _steps_for(
        self, seconds: float, most: int, limit: int = 2**62
    ) -> Generator[None, None, list[float]]:
        """Let at least one step run, and return the time of each. `limit` is in bytes of memory."""
        device, times = device_of(self._training.device), list[float]()
        while not times or (
            self._all_ranks(sum(times) + times[-1] < seconds and device.used_bytes() < limit)
            and len(times) < most
        ):
            times.append((yield from self._step()))
        return times

    def _all_ranks(self, wish: bool) -> bool:
        """Whether every rank has this wish. They must all take the same number of steps."""
        if self._training.ranks == 1:
            return wish
        votes = torch.tensor(int(wish), device=self._training.device)
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN)
        return bool(votes)

    def follow(self, seconds: float, settling_seconds: float) -> Steps:
        """Serve `FollowMemory`. The first step is over, and the second has the largest batch."""
        self._ledger.step = max(1, self._ledger.step)
        try:
            suspect = yield from self._follow_steps(seconds)
            yield from self._let_the_heap_settle(0 if suspect else settling_seconds)
            yield from self._end_epochs(seconds, suspect)
        finally:  # also when the script ends
            with contextlib.suppress(Exception):  # a GPU that has failed answers nothing more
                self._source.update()
                self.write()
            self._source.pause()

    def _follow_steps(self, seconds: float) -> Generator[None, None, Suspect | None]:
        self._ledger.curve = curve = list[tuple[str, int]]()
        yield from self._step()
        self._ledger.curve, self.report.step_curve = None, _thinned(curve)
        self._source.pause()
        census = self._census = Census() if self._follows_tensors else None
        times = yield from self._steps_for(seconds, MAX_STEPS if census is None else 24)
        self.report.step_seconds = statistics.fmean(times)
        suspects = census.suspects(len(times))[:MAX_SUSPECTS] if census else []
        census = self._census = leak = None
        while not self._all_ranks(not suspects):
            found = yield from self._watch_leak(suspects.pop(0) if suspects else None, len(times))
            if found:
                leak, suspects = found, []
        return leak

    def _watch_leak(
        self, suspect: Suspect | None, period: int
    ) -> Generator[None, None, Suspect | None]:
        """Find the line that makes the suspect grow, and see whether it levels off."""
        device, followed = device_of(self._training.device), self._ledger.step + 1
        self._source.resume()
        yield from self._step()
        self._source.pause()
        with suspect.finding_the_line() if suspect else contextlib.nullcontext():
            for _ in range(period):
                yield from self._step()
                if self._all_ranks(not suspect or suspect.frame is not None):
                    break
        before, sizes, steps = device.used_bytes(), [suspect.size() if suspect else 0], 0
        room = min(2**30, int(LEAK_SHARE * device.free_bytes()))
        for share, reach in ((0.75, 0.75), (0.25, 1.0)):
            times = yield from self._steps_for(
                share * LEAK_SECONDS, int(share * MAX_STEPS), before + int(reach * room)
            )
            steps += len(times)
            sizes.append(suspect.size() if suspect else 0)
        if not suspect or not suspect.frame or suspect.is_bounded():
            return None
        kept = sum(each.size for each in self._ledger.live.values() if each.step == followed)
        # Only the system's figure shows all that a graph keeps. It is too noisy for anything less.
        is_needed = suspect.has_graphs and steps >= _STEPS_FOR_A_RATE
        rate = (device.used_bytes() - before) / steps if is_needed else 0
        if sizes[0] < sizes[1] < sizes[2]:
            rate = max(rate, kept, suspect.bytes_per_step)
            # Where there is a loader, an epoch's end will show whether this is so.
            is_reset = suspect.is_reset_in_a_loop()
            self.report.growth = SeenGrowth(suspect.frame, rate, suspect.has_graphs, is_reset)
            return suspect
        return None

    def _end_epochs(self, seconds: float, suspect: Suspect | None) -> Steps:
        assert self._phases is not None
        if self._training.host != "script" or not self._training.loaders:
            return
        began = time.monotonic()
        for epoch in range(MAX_EPOCHS):
            # The second time shows the heap as it is when no tensor is being followed.
            allowed = _SECOND_EPOCH_SECONDS if epoch == 1 and self._follows_tensors else seconds
            if epoch and not self._all_ranks(time.monotonic() < began + allowed):
                break
            if self._follows_tensors and not epoch:
                self._source.resume()
            size = suspect.size() if suspect else 0
            self._phases.ends_epoch = True
            for _ in range(3):
                yield from self._step()
                if not self._phases.ends_epoch:
                    break
            # A loader's wrapper may be a batch ahead, so that its own end comes a step later.
            if not epoch and not self._all_ranks(self.report.has_validated):
                yield from self._step()
            self._source.pause()
            if not epoch and not self._all_ranks(not suspect):
                after_epoch = suspect.size() if suspect else 0
                yield from self._steps_for(LEAK_SECONDS / 8, 24)
                if suspect and self.report.growth:
                    self.report.growth.ends_with_epoch = not size <= after_epoch < suspect.size()

    def _let_the_heap_settle(self, seconds: float) -> Steps:
        """Step on while the peak rises. Freed tensors leave gaps in the heap, most of all early."""
        device, ends = device_of(self._training.device), time.monotonic() + seconds
        peaks = collections.deque([device.peak_bytes()], _SETTLED_STEPS + 1)
        while self._all_ranks(
            not device.is_gpu
            and time.monotonic() < ends
            and (len(peaks) <= _SETTLED_STEPS or peaks[-1] > _SETTLED_RISE * peaks[0])
        ):
            yield from self._step()
            peaks.append(device.peak_bytes())
