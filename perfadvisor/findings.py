"""The contract of advice rules: a rule is given a `Profile`, and returns `Finding`s."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

ActivityKind = Literal["kernel", "copy", "communication", "call", "operator", "range"]


@dataclass(frozen=True)
class Activity:
    """The total of all trace events that share a kind, a name and a phase."""

    #: This says what the events are. A "call" is a call to the CUDA or HIP API.
    kind: ActivityKind
    #: The events have this name in the trace.
    name: str
    #: The events belong to this phase of the step.
    phase: str
    #: There are this many events per step.
    count: float
    #: The events take this many milliseconds per step. An operator's time excludes the operators
    #: that it calls.
    ms: float


@dataclass(frozen=True)
class Where:
    """A line of Python source. `str()` formats it as the user sees it."""

    #: This is the path of the source file or notebook.
    file: str
    #: This is the line number. In a notebook, it counts from the start of the cell.
    line: int
    #: This is the notebook cell, counted from 1 among all cells, or a running notebook's `In [N]`.
    cell: int | None = None
    #: The line belongs to the function of this name.
    function: str = ""
    #: This is the source text of the line.
    text: str = ""

    @property
    def is_library(self) -> bool:
        """Whether the line is in an installed package, and not in the user's own code."""
        return "-packages/" in self.file

    def __str__(self) -> str:
        file = self.file.rpartition("-packages/")[2]
        if self.cell is None:
            return f"{file}:{self.line}"
        return f"{file}, cell {self.cell}, line {self.line}"


@dataclass(frozen=True)
class Cost:
    """The time per step of one operator or kernel, called through one Python stack."""

    #: This is the Python stack, outermost first. It leaves out torch's lines and those that enclose
    #: the whole training.
    stack: tuple[Where, ...]
    #: This line does the work. It may be in a library.
    line: Where
    #: This is the nearest line of the user's own code that leads to `line`.
    where: Where
    #: This names the innermost module. Repeated blocks share a name, such as `blocks.*.attention`.
    module: str
    #: This is the class of that module, if `line` does no more than call it.
    layer: str
    #: This is the phase of the step. Work in "backward" is charged to the forward line that caused
    #: it, and work that belongs to no such line has the phase "autograd".
    phase: str
    #: This names the operator or kernel. It is empty for time spent in Python itself.
    operator: str
    #: It is called this many times per step.
    calls: float
    #: It takes this many milliseconds on the host.
    host_ms: float
    #: It takes this many milliseconds on the GPU.
    device_ms: float
    #: It adds this many milliseconds to the step. On a GPU, that is the time of its kernels plus
    #: the time for which the GPU idles while they are launched.
    ms: float
    #: This is True if it runs under activation checkpointing.
    is_checkpointed: bool = False


@dataclass(frozen=True)
class Outside:
    """Work that runs between steps from time to time, such as validation or saving."""

    #: This says what the work is. "periodic" is any recurring work that is none of the others.
    kind: Literal["validation", "saving", "periodic", "epoch_start"]
    #: The work takes this many seconds each time.
    seconds: float
    #: The work runs once in this many steps.
    every_steps: float
    #: The work was observed this many times.
    times_seen: int
    #: The work is attributed to this line, if one is known.
    where: Where | None = None
    #: These lines take most of the time. Each comes with its share of it.
    lines: tuple[tuple[Where, float], ...] = ()
    #: This is False if the work was still running when observation ended, so that it takes longer
    #: than `seconds`.
    is_finished: bool = True

    @property
    def ms_a_step(self) -> float:
        """The work's time in milliseconds, averaged over all steps."""
        return 1000 * self.seconds / self.every_steps


@dataclass(eq=False)
class Profile:
    """The measurements of one rank, which an advice rule examines.

    Times are in milliseconds unless a name says otherwise. Times and counts are per step, or for
    the whole trace if it has no steps.
    """

    #: The training ran on this type of device.
    device: Literal["cpu", "cuda"]
    #: One step takes this long.
    step_ms: float
    #: The measurements are of this rank.
    rank: int = 0
    #: This maps each phase to the time that the host spends in it.
    phases_ms: dict[str, float] = field(default_factory=dict)
    #: This maps each phase to the part of that time in which the GPU is idle.
    idle_in_phase_ms: dict[str, float] = field(default_factory=dict)
    #: The device computes for this long.
    compute_ms: float = 0.0
    #: The step waits this long for the data loader, with no other work overlapping the wait.
    loader_wait_ms: float = 0.0
    #: The step waits this long for copies to and from the GPU, with no other work overlapping the
    #: wait.
    copy_wait_ms: float = 0.0
    #: The step waits this long for communication, with no compute overlapping the wait.
    communication_wait_ms: float = 0.0
    #: This is the median time from a kernel's launch to its start, in microseconds.
    launch_lag_us: float | None = None
    #: The GPU idles this long in short gaps between launches, not counting waits for the loader.
    short_gaps_ms: float = 0.0
    #: The GPU idles this long in long pauses, not counting waits for the loader.
    long_gaps_ms: float = 0.0
    #: The host spends this long compiling.
    compile_ms: float = 0.0
    #: These are the totals of the trace's events. `find`, `ms` and `count` search them.
    activities: Sequence[Activity] = ()
    #: These are the profiles of all ranks that were traced, including this one.
    ranks: Sequence[Profile] = field(default=(), repr=False)
    #: The run had this many ranks, traced or not.
    world_size: int = 1
    #: This is the number of this rank if the other ranks wait for it, and otherwise None.
    straggler: int | None = None
    #: This holds what only a live profile shows: "page_faults", "page_fault_ms" and "host_reads".
    #: Any other key is for the built-in rules, and may change.
    live: Mapping[str, Any] = field(default_factory=dict)
    #: This breaks the step's time down by source line. It is empty for a saved trace, as are
    #: `runs`, `loading`, `outside` and `sites`.
    costs: Sequence[Cost] = field(default=(), repr=False)
    #: This maps each source line to how often it runs in a step.
    runs: Mapping[Where, float] = field(default_factory=dict, repr=False)
    #: This breaks down the time to produce one batch, in whichever process that happens. Each
    #: `operator` is a transform or a call.
    loading: Sequence[Cost] = field(default=(), repr=False)
    #: This is the work between steps. It is not part of `step_ms`.
    outside: Sequence[Outside] = ()
    #: This maps "model", "optimizer", "loader", "forward" and "zero_grad" to the line of the script
    #: that creates or calls each.
    sites: Mapping[str, Where] = field(default_factory=dict)
    #: This maps each collective, such as "all-gather", to its time and to the part of that time
    #: which no compute overlaps.
    collectives: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    #: This names the machine of this rank, if the run has several.
    node: str = ""

    def find(self, kind: ActivityKind, pattern: str = "", phase: str = "") -> list[Activity]:
        """Return the activities of this kind whose name matches `pattern`.

        `pattern` is a regular expression, which may match anywhere in the name and ignores case. If
        `phase` is given, only activities in that phase are returned.
        """
        matches = re.compile(pattern, re.IGNORECASE).search
        return [
            activity
            for activity in self.activities
            if activity.kind == kind and phase in ("", activity.phase) and matches(activity.name)
        ]

    def ms(self, kind: ActivityKind, pattern: str = "", phase: str = "") -> float:
        """Return the total time of the activities that `find` returns for these arguments."""
        return sum(activity.ms for activity in self.find(kind, pattern, phase))

    def count(self, kind: ActivityKind, pattern: str = "", phase: str = "") -> float:
        """Return the total count of the activities that `find` returns for these arguments."""
        return sum(activity.count for activity in self.find(kind, pattern, phase))


@dataclass(frozen=True)
class Finding:
    """A performance problem that an advice rule has found, and how to fix it."""

    #: This short, stable name identifies the finding in results, such as "relu_copies".
    id: str
    #: The user sees this as the heading of the finding.
    title: str
    #: This states the measured figures that support the finding.
    evidence: str
    #: A fix could save at most this many milliseconds of `Profile.step_ms`.
    saving_ms: float
    #: These optimizations may fix it, the most promising first. perfadvisor leaves out those that
    #: are already on or cannot run.
    optimizations: Sequence[str] = ()
    #: This tells the user what to change in the script by hand.
    edit: str = ""
    #: These environment variables fix it, where no plugin can.
    variables: Mapping[str, str] = field(default_factory=dict)
    #: The finding is about this line.
    where: Where | None = None
    #: A fix would probably save this many milliseconds. Give it if it is less than `saving_ms`,
    #: since findings are ranked by it.
    likely_ms: float | None = None
    #: Set this if the saving is in `Profile.outside`, averaged over the steps.
    is_outside_step: bool = False
    #: Set this if the problem costs nothing in this run but would on a GPU. It is then only
    #: mentioned.
    only_on_gpu: bool = False
    #: A fix would lower the peak memory by about this many bytes. A finding that saves much of the
    #: peak is listed first, even if it saves no time.
    memory_bytes: int | None = None
