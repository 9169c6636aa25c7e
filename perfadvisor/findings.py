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


@dataclass(frozen=True)
class Where:
    """A line of Python. `str` gives it as the user is shown it."""

    file: str
    #: In a notebook, within its cell.
    line: int
    #: Counted from 1 among all cells or, in a running notebook, its `In [N]`.
    cell: int | None = None
    function: str = ""
    text: str = ""

    @property
    def is_library(self) -> bool:
        return "-packages/" in self.file

    def __str__(self) -> str:
        file = self.file.rpartition("-packages/")[2]
        if self.cell is None:
            return f"{file}:{self.line}"
        return f"{file}, cell {self.cell}, line {self.line}"


@dataclass(frozen=True)
class Cost:
    """What one operator or kernel, called in one way, takes of a step."""

    #: Outermost first, without torch's lines and those that are around the whole training.
    stack: tuple[Where, ...]
    #: The line that does the work, which may be a library's; and the user's own line above it.
    line: Where
    where: Where
    #: The innermost module. Repeated blocks share a name, such as `blocks.*.attention`.
    module: str
    #: That module's class, if `line` only calls it.
    layer: str
    #: "backward" is charged to the forward line. What belongs to none is "autograd".
    phase: str
    #: Empty for Python itself.
    operator: str
    calls: float
    host_ms: float
    device_ms: float
    #: What it adds to the step: on a GPU its kernels, and the idling while it launches them.
    ms: float
    is_checkpointed: bool = False


@dataclass(frozen=True)
class Outside:
    """Work that comes between some steps."""

    kind: Literal["validation", "saving", "periodic", "epoch_start"]
    #: Each time.
    seconds: float
    every_steps: float
    times_seen: int
    where: Where | None = None
    #: The lines that take most of it, with their shares.
    lines: tuple[tuple[Where, float], ...] = ()
    #: False if it was still going on when the time ran out, so that it takes longer.
    is_finished: bool = True

    @property
    def ms_a_step(self) -> float:
        return 1000 * self.seconds / self.every_steps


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
    #: What only a live run shows: "page_faults", "page_fault_ms", "host_reads". Any other key is
    #: for the built-in rules, and may change.
    live: Mapping[str, Any] = field(default_factory=dict)
    #: The rest is empty for a saved trace. The step by its lines, and how often each line runs.
    costs: Sequence[Cost] = field(default=(), repr=False)
    runs: Mapping[Where, float] = field(default_factory=dict, repr=False)
    #: What making a batch takes, wherever it is made. `operator` is the transform or the call.
    loading: Sequence[Cost] = field(default=(), repr=False)
    #: Not a part of `step_ms`.
    outside: Sequence[Outside] = ()
    #: Where the script has its "model", "optimizer", "loader", "forward" and "zero_grad".
    sites: Mapping[str, Where] = field(default_factory=dict)
    #: By collective, such as "all-gather": its time, and the part of that which no compute hides.
    collectives: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    #: The machine of this rank, where there are several.
    node: str = ""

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
    where: Where | None = None
    #: What a fix would probably save, if that is less than `saving_ms`. Findings are ranked by it.
    likely_ms: float | None = None
    #: The saving is of `Profile.outside`, spread over the steps.
    is_outside_step: bool = False
    #: It costs nothing here, and is only mentioned.
    only_on_gpu: bool = False
