"""The result of `advise`."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from perfadvisor.findings import Where
from perfadvisor.results.base import Result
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
    """Percentages are of the time from the first GPU event to the last."""

    idle_percent: float
    compute_percent: float
    copy_percent: float
    communication_percent: float
    #: Of the communication, the share that runs beside compute.
    overlap_percent: float | None
    kernels: int
    kernel_ms: float
    exposed_communication_ms: float

    @classmethod
    def over(cls, ranks: Sequence[Self]) -> Self | None:
        """The mean of each percentage, and the sum of the rest."""
        merged = {}
        for name in cls.model_fields:
            values = [value for each in ranks if (value := getattr(each, name)) is not None]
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
    #: Below 1 where gaps too narrow to draw were closed.
    busy_share: float = 1


class Collective(BaseModel):
    name: str
    ms: float
    #: The part that no compute hides.
    exposed_ms: float


class RankFigures(BaseModel):
    """Times are per step or, with no steps, of the whole trace."""

    rank: int
    source: str
    steps: int
    step_ms: Spread | None
    #: The time that the figures are taken from.
    traced_ms: float
    #: The host's time in each phase, and that of the kernels which each phase launched.
    phases_ms: dict[str, float]
    gpu_phases_ms: dict[str, float]
    gpu: GpuFigures | None
    compute_ms: float
    #: For other ranks, with nothing to compute meanwhile.
    waiting_ms: float
    #: None where no loading was observed.
    loader_wait_percent: float | None
    launch_lag_us: float | None
    top_kernels: list[Top]
    top_operators: list[Top]
    one_step: list[Bar]
    collectives: list[Collective] = []
    #: Where a live training ran on several.
    node: str | None = None


class Recommendation(BaseModel):
    id: str
    title: str
    evidence: str
    #: The most that fixing it could gain: for each step, and of the whole run if that is known.
    saving_ms: float
    saving_percent: float
    max_speedup: float
    optimizations: list[str]
    edit: str | None
    command: str | None
    where: Where | None = None
    #: What findings are ranked by.
    likely_speedup: float | None = None
    #: Null for time outside the step.
    max_step_speedup: float | None = None


class Share(BaseModel):
    """What a line, a module or a part of the loading takes, for each step."""

    name: str
    where: Where | None = None
    #: The host's time, and how much of that is in the backward pass.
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


class Memory(BaseModel):
    """Bytes on the training's device, for one rank."""

    weights: int
    gradients: int
    optimizer: int
    #: The most that a forward pass adds.
    activations: int | None


class AdviseResult(Result):
    kind: Literal["advise"] = "advise"
    #: False for a trace that is too short, is start-up only, or lacks its accelerator's kernels.
    diagnosed: bool
    steps: int
    step_ms: float | None
    phases_ms: dict[str, float]
    #: None where no loading was observed.
    loader_wait_percent: float | None
    gpu: GpuFigures | None
    straggler: int | None
    findings: list[Recommendation]
    #: The entry of `ranks` that the findings and the step's figures are of.
    judged: Annotated[int, Field(ge=0)]
    ranks: list[RankFigures]
    #: Findings worth under 2%, and those that would matter only on a GPU.
    minor_findings: list[Recommendation] = []
    gpu_findings: list[Recommendation] = []
    #: The rest is only of a live training. The step under the profiler; `step_ms` is without it.
    profiled_step_ms: float | None = None
    lines: list[Share] = []
    modules: list[Share] = []
    #: Its percentages are of the time that a batch takes to make.
    loading: list[Share] = []
    flame: list[Flame] = []
    memory: Memory | None = None
    whole_run: TimeSplit | None = None
    #: A script's optimizer steps in its whole run, if they are known.
    total_steps: int | None = None

    @model_validator(mode="after")
    def _has_the_judged_rank(self) -> Self:
        if self.judged >= len(self.ranks):
            raise ValueError("judged is no entry of ranks")
        return self
