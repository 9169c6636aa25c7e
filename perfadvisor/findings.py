"""The contract of advice rules: what a rule is given, and what it returns."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

ActivityKind = Literal["kernel", "copy", "communication", "call", "operator", "range"]


@dataclass(frozen=True)
class Activity:
    """All events of one kind and name in one phase. A "call" is one to CUDA or HIP."""

    kind: ActivityKind
    name: str
    phase: str
    count: float
    #: For an operator, without the operators inside it.
    ms: float


@dataclass(eq=False)
class Profile:
    """One rank's figures. Times and counts are per step or, with no steps, of the whole trace."""

    device: Literal["cpu", "cuda"]
    step_ms: float
    rank: int = 0
    #: The host's time in each phase, and how much of that the GPU spent idle.
    phases_ms: dict[str, float] = field(default_factory=dict)
    idle_in_phase_ms: dict[str, float] = field(default_factory=dict)
    compute_ms: float = 0.0
    #: These three are what no other work hides.
    loader_wait_ms: float = 0.0
    copy_wait_ms: float = 0.0
    communication_wait_ms: float = 0.0
    #: The median time from a kernel's launch to its start.
    launch_lag_us: float | None = None
    #: The GPU's idle time outside the loader: between launches, and in long pauses.
    short_gaps_ms: float = 0.0
    long_gaps_ms: float = 0.0
    compile_ms: float = 0.0
    activities: Sequence[Activity] = ()
    #: Every rank that was traced, this one too; and how many the run had.
    ranks: Sequence[Profile] = field(default=(), repr=False)
    world_size: int = 1
    #: This rank's number, if the others wait for it.
    straggler: int | None = None
    #: What only a live run shows: "page_faults", "page_fault_ms", "host_reads".
    live: Mapping[str, Any] = field(default_factory=dict)

    def find(self, kind: ActivityKind, pattern: str = "", phase: str = "") -> list[Activity]:
        """Those whose name has the regular expression `pattern` in it, in any letter case."""
        matches = re.compile(pattern, re.IGNORECASE).search
        return [
            each
            for each in self.activities
            if each.kind == kind and phase in ("", each.phase) and matches(each.name)
        ]

    def ms(self, kind: ActivityKind, pattern: str = "", phase: str = "") -> float:
        return sum(each.ms for each in self.find(kind, pattern, phase))

    def count(self, kind: ActivityKind, pattern: str = "", phase: str = "") -> float:
        return sum(each.count for each in self.find(kind, pattern, phase))


@dataclass(frozen=True)
class Finding:
    id: str
    title: str
    #: In figures.
    evidence: str
    #: The most that fixing it could save of `Profile.step_ms`.
    saving_ms: float
    #: What to try, the likeliest first. Those that are on or cannot run are left out for you.
    optimizations: Sequence[str] = ()
    edit: str = ""
    #: Settings of the environment that fix it, where no plugin can.
    variables: Mapping[str, str] = field(default_factory=dict)
