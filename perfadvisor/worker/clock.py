"""Measures the time of a block of steps, and how it divides among the phases."""

from __future__ import annotations

import contextlib
import functools
import mmap
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from perfadvisor.hooks import Training
from perfadvisor.protocol import OWN_WAIT, BlockTiming, Lap
from perfadvisor.worker.devices import device_of
from perfadvisor.worker.torch_compat import is_profiled

OTHER = "other"
_PAUSED = ""
_PROBE_BYTES = 2**22


@functools.cache
def _seconds_per_fault() -> float:
    with mmap.mmap(-1, _PROBE_BYTES, flags=mmap.MAP_PRIVATE) as fresh:
        faults, began = _usage().ru_minflt, time.perf_counter()
        fresh[:: mmap.PAGESIZE] = bytes(_PROBE_BYTES // mmap.PAGESIZE)
        fresh.close()  # freeing the pages is part of their cost
        return (time.perf_counter() - began) / max(1, _usage().ru_minflt - faults)


def _usage() -> Any:
    return resource.getrusage(resource.RUSAGE_SELF)


class PageFaults:
    def __init__(self) -> None:
        self._before = _usage()

    def so_far(self) -> tuple[int, float]:
        """Return the number of page faults so far, and an estimate of their seconds."""
        after = _usage()
        faults = after.ru_minflt - self._before.ru_minflt
        return faults, min(after.ru_stime - self._before.ru_stime, faults * _seconds_per_fault())


class Clock:
    """Measures wall time between two device synchronisations. Phase marks never synchronise."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self.phase = OTHER
        self._marks: list[tuple[str, Any]] | None = None
        self._pauses: list[tuple[str, float]] | None = None
        self._paused_since: tuple[str, float] | None = None
        #: For each finished step: the index of its last mark, and the number of pauses so far.
        self._laps: list[tuple[int, int]] = []
        self._started = 0.0
        self._faults = PageFaults()
        self._device = device_of(training.device)
        #: This is called after the phase changes, and after a pause begins, goes on or ends.
        self.on_change: Callable[[], None] | None = None

    def synchronize(self) -> None:
        device = device_of(self._training.device)
        is_traced = device.is_gpu and is_profiled()
        with torch.profiler.record_function(OWN_WAIT) if is_traced else contextlib.nullcontext():
            device.synchronize()

    def _mark(self, phase: str) -> None:
        if self._marks is not None and (event := self._device.record_event()) is not None:
            self._marks.append((phase, event))

    def switch(self, phase: str) -> str:
        """Charge the time from now on to `phase`, and return the phase before."""
        previous, self.phase = self.phase, phase
        if self._paused_since is None:
            self._mark(phase)
        if self.on_change:
            self.on_change()
        return previous

    @property
    def pause_kind(self) -> str:
        """The reason why the clock is paused, or "" if it is running."""
        since = self._paused_since
        return since[0] if since else ""

    def pause(self, kind: str) -> None:
        """Pause the clock for work that is not part of a steady step."""
        if self.pause_kind not in ("", kind):
            self.resume()
        if self._pauses is not None and self._paused_since is None:
            self.synchronize()
            self._mark(_PAUSED)
            self._paused_since = (kind, time.perf_counter())
        if self.on_change:
            self.on_change()

    def resume(self) -> None:
        if self._pauses is not None and self._paused_since is not None:
            self.synchronize()
            kind, since = self._paused_since
            self._pauses.append((kind, time.perf_counter() - since))
            self._paused_since = None
            self._mark(self.phase)
            if self.on_change:
                self.on_change()

    @contextlib.contextmanager
    def excluding_checks(self) -> Iterator[None]:
        """Leave perfadvisor's own work on a batch out of the step's time."""
        self.pause("checking")
        try:
            yield
        finally:
            self.resume()

    def bookmark(self, kind: str) -> Callable[[], None]:
        """Return a function that turns all time since the current pause began into a `kind` pause.

        Call this while the clock is paused. Otherwise the function does nothing.
        """
        marks, pauses, since = self._marks, self._pauses, self._paused_since
        counts = len(marks or ()), len(pauses or ())

        def go_back() -> None:
            if pauses is not None and since and pauses is self._pauses:
                del (marks or [])[counts[0] :], pauses[counts[1] :]
                self._paused_since = kind, since[1]

        return go_back

    def start(self, by_phase: bool) -> None:
        self._device = device_of(self._training.device)
        self._marks = [] if by_phase else None
        self._pauses, self._laps = [], []
        self._faults = PageFaults()
        self.synchronize()
        self._started = time.perf_counter()
        self._mark(self.phase)

    def lap(self) -> None:
        """Mark the end of a step, so that `stop` can report each step separately."""
        self._mark(self.phase)
        self._laps.append((len(self._marks or ()) - 1, len(self._pauses or ())))

    def stop(self) -> BlockTiming:
        self.resume()
        self._mark(_PAUSED)
        self.synchronize()
        seconds = time.perf_counter() - self._started
        marks, pauses = self._marks or [], self._pauses or []
        timing = BlockTiming(seconds, _sums(self._durations(marks)), pauses)
        timing.page_faults, timing.page_fault_seconds = self._faults.so_far()
        for (first, first_pause), (last, end_pause) in zip([(0, 0), *self._laps], self._laps):
            phases = _sums(self._durations(marks[first : last + 1]))
            timing.laps.append(Lap(phases, _sums(pauses[first_pause:end_pause])))
        self._marks = self._pauses = None
        return timing

    def _durations(self, marks: list[tuple[str, Any]]) -> Iterator[tuple[str, float]]:
        for (phase, begin), (_, end) in zip(marks, marks[1:]):
            if phase != _PAUSED:
                yield phase, self._device.seconds_between(begin, end)


def _sums(parts: Iterable[tuple[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for name, seconds in parts:
        sums[name] += seconds
    return sums
