"""The time of a turn, and its share in each phase."""

from __future__ import annotations

import resource
import time
from collections import defaultdict
from typing import Any

import torch

from perfadvisor.hooks import Training
from perfadvisor.protocol import Reading

OTHER = "other"
_ASIDE = ""


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Clock:
    """Wall time between two device synchronisations. Marks in between never synchronise."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self.phase = OTHER
        self._marks: list[tuple[str, Any]] | None = None
        self._aside: list[tuple[str, float]] | None = None
        self._aside_since: tuple[str, float] | None = None
        self._started = 0.0
        self._faults = 0

    def synchronize(self) -> None:
        if self._training.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(self._training.device)

    def _mark(self, phase: str) -> None:
        if self._marks is None:
            return
        if self._training.device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():  # a CUDA graph would swallow the event
                return
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._training.device))
            self._marks.append((phase, event))
        else:
            self._marks.append((phase, time.perf_counter()))

    def switch(self, phase: str) -> str:
        """Charge the time from now on to `phase`, and return the phase before."""
        previous, self.phase = self.phase, phase
        if self._aside_since is None:
            self._mark(phase)
        return previous

    def step_aside(self, kind: str) -> None:
        """Stop the clock for work that is no part of a steady step."""
        if self._aside is not None and self._aside_since is None:
            self.synchronize()
            self._mark(_ASIDE)
            self._aside_since = (kind, time.perf_counter())

    def step_back(self) -> None:
        if self._aside is not None and self._aside_since is not None:
            self.synchronize()
            kind, since = self._aside_since
            self._aside.append((kind, time.perf_counter() - since))
            self._aside_since = None
            self._mark(self.phase)

    def start(self, by_phase: bool) -> None:
        self._marks = [] if by_phase else None
        self._aside = []
        self._faults = _page_faults()
        self.synchronize()
        self._started = time.perf_counter()
        self._mark(self.phase)

    def stop(self) -> Reading:
        self.step_back()
        self._mark(_ASIDE)
        self.synchronize()
        seconds = time.perf_counter() - self._started
        phases: dict[str, float] = defaultdict(float)
        marks = self._marks or []
        for (phase, begin), (_, end) in zip(marks, marks[1:]):
            if phase != _ASIDE:
                on_host = isinstance(begin, float)
                phases[phase] += end - begin if on_host else begin.elapsed_time(end) / 1000
        reading = Reading(seconds, phases, self._aside or [], _page_faults() - self._faults)
        self._marks = self._aside = None
        return reading
