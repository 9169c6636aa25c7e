"""One rank's events, in the same form whichever profiler recorded them."""

import collections
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfadvisor.advisor.spans import Spans

#: The size limit for a trace file, and also for its unpacked content.
MAX_BYTES = 2 * 2**30
EVENT = np.dtype(
    [
        ("kind", "i1"),
        ("name", "i4"),
        ("thread", "i4"),
        ("start", "f8"),  # microseconds
        ("length", "f8"),
        ("correlation", "i8"),  # joins a call to its GPU work, or an operator to its backward; or 0
    ]
)
Events = NDArray[np.void]
#: Matches communication kernels. NCCL and RCCL count anywhere in the name, and the other words only
#: before the template arguments and parameters.
_COLLECTIVE = (
    r"(?i)[nr]ccl|^[^<(]*(nvshmem|msccl|deep_?ep|::int(er|ra)node\w*::|all_?reduce|all_?gather"
    r"|reduce_?scatter|all_?(to|2)_?all|cross_device_reduce|userbuffers|multimem|sendrecv)"
)
Row = tuple[int, int, int, float, float, int]


class Kind(IntEnum):
    KERNEL = 0
    COPY = 1  # memsets too
    COMMUNICATION = 2
    CALL = 3
    OPERATOR = 4
    RANGE = 5


@dataclass
class Timeline:
    source: str
    events: Events
    names: list[str]
    rank: int | None = None
    world_size: int | None = None
    gpu: str | None = None
    #: The trace used an accelerator whose events are not read, such as MTIA or XPU.
    has_other_accelerator: bool = False
    #: The extra data that `perfadvisor run --trace` writes into a trace.
    live: dict[str, Any] = field(default_factory=dict)
    #: Each allocation's time, bytes, and whether it is on a GPU. They are only read on request.
    allocations: list[tuple[float, int, bool]] = field(default_factory=list)
    #: The first event's timestamp in the file. All times here are relative to it.
    origin: float = 0.0

    def matching(self, pattern: str) -> NDArray[np.bool_]:
        matches = re.compile(pattern).search
        by_name = np.fromiter((bool(matches(name)) for name in self.names), bool, len(self.names))
        return by_name.take(self.events["name"])

    def of(self, *kinds: Kind, named: str = "") -> Events:
        chosen = np.array([kind in kinds for kind in Kind]).take(self.events["kind"])
        return self.events.compress(chosen & self.matching(named) if named else chosen)

    def drop_calls_within(self, name: str) -> None:
        """Remove the calls of the GPU's runtime that lie in ranges with this name."""
        if name in self.names:
            inside = spans(self.of(Kind.RANGE, named=f"^{name}$")).contains(self.events["start"])
            self.events = self.events.compress(~(inside & (self.events["kind"] == Kind.CALL)))

    def on_device(self) -> Events:
        return self.of(Kind.KERNEL, Kind.COPY, Kind.COMMUNICATION)

    def on_host(self, named: str) -> Events:
        return self.of(Kind.OPERATOR, Kind.RANGE, named=named)

    def optimizations(self) -> list[str]:
        """Return the optimizations that were on. Under nsys, the `stack` range names them."""
        if self.live:
            return list(self.live.get("optimizations", ()))
        labels = (name.removeprefix("stack ") for name in self.names if name.startswith("stack "))
        return [re.sub("=.*", "", part) for label in labels for part in label.split("+")]


def ends(events: Events) -> NDArray[np.float64]:
    return np.asarray(events["start"] + events["length"])


def median(values: NDArray[np.float64]) -> float:
    """Return the upper median. np.median's imports take longer than reading a small trace."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def spans(events: Events) -> Spans:
    return Spans.covering(events["start"], ends(events))


def self_times(operators: Events) -> NDArray[np.float64]:
    """Return each operator's time without the operators inside it. They must be sorted by start."""
    exclusive = operators["length"].tolist()
    stacks: dict[int, list[tuple[float, int]]] = collections.defaultdict(list)
    rows = zip(
        operators["thread"].tolist(), operators["start"].tolist(), list(exclusive), strict=True
    )
    for index, (thread, start, length) in enumerate(rows):
        stack = stacks[thread]
        while stack and stack[-1][0] <= start + length / 2:
            stack.pop()
        if stack:
            exclusive[stack[-1][1]] -= length
        stack.append((start + length, index))
    return np.array(exclusive, float).clip(min=0)


class Builder:
    """Collects events in compact blocks, with each name and thread held once."""

    def __init__(self) -> None:
        self.names: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        self.threads: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
        self._blocks = [np.empty(0, EVENT)]

    def add(self, rows: Iterable[Row]) -> None:
        self._blocks.append(np.fromiter(rows, EVENT))

    def finish(self, source: str) -> Timeline:
        events, self._blocks = np.concatenate(self._blocks), []
        # The profiler gives an event that it lost a time of 0, or an absurd length.
        is_valid = (
            (events["length"] >= 0) & (events["length"] < 1e11) & (abs(events["start"]) < 1e19)
        )
        if len(events) and median(events["start"]) > 1e11:
            is_valid &= events["start"] > 0
        events = events.compress(is_valid)
        events = events.take(np.lexsort((-events["length"], events["start"])))
        events["start"] -= (origin := float(events["start"][:1].sum()))
        timeline = Timeline(source, events, list(self.names), origin=origin)
        is_collective = timeline.matching(_COLLECTIVE) & (events["kind"] == Kind.KERNEL)
        events["kind"][is_collective] = Kind.COMMUNICATION
        return timeline
