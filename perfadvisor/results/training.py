"""The results of `train`, `check-resume` and `scale`."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from perfadvisor.protocol import Sendable
from perfadvisor.results.base import Interval, Positive, Result
from perfadvisor.results.timing import Round


class Epoch(BaseModel, Sendable):
    """One epoch, counted from 1. A loss is null if it was not finite or not measured."""

    epoch: int
    steps: int
    lr: float
    train_loss: float | None
    train_top1: float
    valid_loss: float | None
    valid_top1: float | None
    valid_samples: int | None
    #: The seconds since the training began.
    seconds: float


class Reached(BaseModel):
    top1: float
    steps: int
    seconds: float


class TrainResult(Result):
    kind: Literal["train"] = "train"
    complete: bool
    steps: int
    steps_per_epoch: Annotated[int, Field(gt=0)]
    weights_sha256: str
    parameters: int
    valid_top1: float | None
    valid_loss: float | None
    valid_samples: int | None
    seconds: float
    step_ms: Positive | None
    samples_per_second: float | None
    target_accuracy: float | None
    target_reached: Reached | None
    best: Reached | None
    best_models: list[str]
    epochs: list[Epoch]


class Crash(BaseModel):
    step: int
    resumed_at: int


class Divergence(BaseModel):
    step: int
    rank: int
    what: str
    unbroken: str
    resumed: str


class ResumeResult(Result):
    kind: Literal["check-resume"] = "check-resume"
    identical: bool
    steps: int
    crashes: list[Crash]
    first_difference: Divergence | None
    weights_sha256: str
    resumed_weights_sha256: str


ScalingKind = Literal["weak", "strong"]


class Scaling(BaseModel):
    kind: ScalingKind
    ranks: int
    batch_size: int
    is_scaling_result: bool
    note: str | None = None
    step_ms: float | None = None
    samples_per_second: float | None = None
    #: The speedup in throughput over the smallest number of ranks.
    speedup: Interval | None = None
    #: The speedup as a share of the ideal speedup.
    efficiency: Interval | None = None
    all_reduce_share: float | None = None
    slowest_rank: int | None = None
    #: How much longer the slowest rank's own work takes than that of a typical other rank.
    slowest_rank_excess: float | None = None
    rounds: list[Round] = []


class ScaleResult(Result):
    kind: Literal["scale"] = "scale"
    rows: list[Scaling]
