"""The result of `advise`."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from perfadvisor.findings import Where
from perfadvisor.results.base import Result
from perfadvisor.results.memory import Memory
from perfadvisor.results.time_split import TimeSplit


class Spread(BaseModel):
    count: int
    mean: float
    deviation: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self | None:
        if not values:
            return None
        mean, deviation = statistics.fmean(values), statistics.pstdev(values)
        return cls(
            count=len(values), mean=mean, deviation=deviation, low=min(values), high=max(values)
        )


class GpuFigures(BaseModel):
    """How the GPU spent its time. Percentages cover its first event to its last."""

    idle_percent: float
    compute_percent: float
    copy_percent: float
    communication_percent: float
    #: The share of the communication that overlaps with compute.
    overlap_percent: float | None
    kernels: int
    kernel_ms: float
    exposed_communication_ms: float

    @classmethod
    def over(cls, ranks: Sequence[Self]) -> Self | None:
        """Merge the ranks' figures: average the percentages, and sum the rest."""
        merged = {}
        for name in cls.model_fields:
            values = [value for rank in ranks if (value := getattr(rank, name)) is not None]
            combine = statistics.fmean if name.endswith("_percent") else sum
            merged[name] = combine(values) if values else None
        return cls.model_validate(merged) if ranks else None


class Top(BaseModel):
    name: str
    count: float
    ms: float
    percent: float


class Bar(BaseModel):
    lane: str
    name: str
    start_ms: float
    end_ms: float
    #: The share of the bar that was busy. It is below 1 where tiny gaps were merged into the bar.
    busy_share: float = 1


class Collective(BaseModel):
    name: str
    ms: float
    #: The time that does not overlap with compute.
    exposed_ms: float


class RankFigures(BaseModel):
    """One rank's figures. Times are per step, or for the whole trace if it has no steps."""

    rank: int
    source: str
    steps: int
    step_ms: Spread | None
    #: The length of the traced time that the figures come from.
    traced_ms: float
    #: The host's time in each phase. `gpu_phases_ms` has the time of each phase's kernels.
    phases_ms: dict[str, float]
    gpu_phases_ms: dict[str, float]
    gpu: GpuFigures | None
    compute_ms: float
    #: The time spent waiting for other ranks with nothing to compute.
    waiting_ms: float
    #: Null if no data loading was observed.
    loader_wait_percent: float | None
    launch_lag_us: float | None
    top_kernels: list[Top]
    top_operators: list[Top]
    one_step: list[Bar]
    collectives: list[Collective] = []
    #: The rank's node, if a live training ran on several.
    node: str | None = None


class Recommendation(BaseModel):
    id: str
    title: str
    evidence: str
    #: The most that a fix could save per step. The percentage is of the whole run, if known.
    saving_ms: float
    saving_percent: float
    max_speedup: float
    optimizations: list[str]
    edit: str | None
    command: str | None
    where: Where | None = None
    #: The estimate by which findings are ranked.
    likely_speedup: float | None = None
    #: The most that a step could speed up. Null if the finding is about time outside the step.
    max_step_speedup: float | None = None
    #: The memory that a fix would save, if the finding is about memory.
    memory_bytes: int | None = None


class Share(BaseModel):
    """The time per step of a line, a module or a part of the data loading."""

    name: str
    where: Where | None = None
    #: The host's time. `backward_ms` is the part of it that is in the backward pass.
    host_ms: float
    backward_ms: float
    gpu_ms: float
    percent: float


class Flame(BaseModel):
    """One box of the flame graph."""

    name: str
    kind: Literal["own", "library", "module", "operator"]
    depth: int
    start_ms: float
    ms: float


class AdviseResult(Result):
    kind: Literal["advise"] = "advise"
    #: False if the trace is too short, shows only start-up, or lacks the accelerator's kernels.
    diagnosed: bool
    steps: int
    step_ms: float | None
    phases_ms: dict[str, float]
    #: Null if no data loading was observed.
    loader_wait_percent: float | None
    gpu: GpuFigures | None
    straggler: int | None
    findings: list[Recommendation]
    #: The index in `ranks` of the rank that the findings and the step's figures describe.
    judged: Annotated[int, Field(ge=0)]
    #: This is empty if the script ran out of memory, since no step was then traced.
    ranks: list[RankFigures]
    #: Findings worth under 2%. `gpu_findings` has those that would matter only on a GPU.
    minor_findings: list[Recommendation] = []
    gpu_findings: list[Recommendation] = []
    #: The step time with the profiler on. This key and those below need a live training.
    profiled_step_ms: float | None = None
    lines: list[Share] = []
    modules: list[Share] = []
    #: The parts of the data loading. Their percentages are of the time to make one batch.
    loading: list[Share] = []
    flame: list[Flame] = []
    memory: Memory | None = None
    whole_run: TimeSplit | None = None
    #: The number of optimizer steps in the script's whole run, if known.
    total_steps: int | None = None

    @model_validator(mode="after")
    def _has_the_judged_rank(self) -> Self:
        if self.judged >= len(self.ranks) and (self.ranks or not self.memory):
            raise ValueError("judged is not a valid index into ranks")
        return self
