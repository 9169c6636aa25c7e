"""Keeps account of the live allocations, and of those that were alive at each activity's peak."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field

from perfadvisor.worker.memory.messages import START_UP, LiveTensors
from perfadvisor.worker.profiling.messages import Frame


@dataclass(eq=False)
class Allocation:
    size: int
    frame: Frame | None
    kind: str
    description: str
    #: The number of allocations up to this one, and the step that made it.
    number: int
    step: int


@dataclass
class Peak:
    bytes: int = 0
    phase: str = ""
    last: Allocation | None = None
    #: The allocations that were alive at the peak, and have been freed since.
    freed: list[Allocation] = field(default_factory=list)


class Ledger:
    """Each call takes constant time: the tensors at a peak are worked out only when asked for."""

    def __init__(self) -> None:
        self.live: dict[int, Allocation] = {}
        self.bytes = self._count = 0
        self.peaks: dict[str, Peak] = collections.defaultdict(Peak)
        #: What the training is doing now.
        self.activity, self.phase, self.step = START_UP, "", 0
        #: While this is a list, each allocation adds the phase and the bytes to it.
        self.curve: list[tuple[str, int]] | None = None
        self.latest: Allocation | None = None
        # Tensors are freed from any thread and from the garbage collector, at any moment.
        self._to_free: collections.deque[int] = collections.deque()

    def free_soon(self, key: int) -> None:
        self._to_free.append(key)

    def settle(self) -> None:
        """Remove the allocations that have been freed."""
        while self._to_free:
            if allocation := self.live.pop(self._to_free.popleft(), None):
                self.bytes -= allocation.size
                for peak in self.peaks.values():
                    if peak.last and allocation.number <= peak.last.number:
                        peak.freed.append(allocation)

    def allocate(self, key: int, size: int, frame: Frame | None, description: str = "") -> None:
        self.settle()
        self._count += 1
        is_computed = self.activity != START_UP and self.phase != "data"
        kind = "activations" if is_computed else "other"
        allocation = Allocation(size, frame, kind, description, self._count, self.step)
        self.live[key] = self.latest = allocation
        self.bytes += size
        if self.bytes > self.peaks[self.activity].bytes:
            self.peaks[self.activity] = Peak(self.bytes, self.phase, allocation)
        if self.curve is not None:
            self.curve.append((self.phase, self.bytes))

    def label(self, keys: Iterable[int], kind: str) -> None:
        for key in keys:
            if allocation := self.live.get(key):
                allocation.kind = kind

    def now(self) -> Peak:
        self.settle()
        return Peak(self.bytes, self.phase, self.latest)

    def alive_at(self, peak: Peak) -> list[LiveTensors]:
        """Return the tensors that were alive at this peak, by kind and line, the largest first."""
        last = peak.last.number if peak.last else 0
        alive = [each for each in (*self.live.values(), *peak.freed) if each.number <= last]
        groups: dict[object, LiveTensors] = {}
        for allocation in sorted(alive, key=lambda allocation: -allocation.size):
            kind, frame = allocation.kind, allocation.frame
            key = kind, frame and (frame.file, frame.line)
            if key not in groups:
                groups[key] = LiveTensors(kind, frame, largest=allocation.description)
            groups[key].bytes += allocation.size
            groups[key].count += 1
        return sorted(groups.values(), key=lambda group: -group.bytes)
