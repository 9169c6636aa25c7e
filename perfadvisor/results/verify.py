"""The result of `verify`."""

from typing import Literal

from pydantic import BaseModel

from perfadvisor.results.base import Interval, Result, Verdict


class Curves(BaseModel):
    """The first rank's training loss, averaged over each window of steps."""

    #: The first step of each window.
    steps: list[int]
    baseline: list[float]
    candidate: list[float]
    reruns: list[list[float]]
    #: How far the candidate may be from the baseline in each window.
    tolerance: list[float]


class VerifyResult(Result):
    kind: Literal["verify"] = "verify"
    verdict: Literal["same", "differs", "unclear", "failed"]
    reason: str | None = None
    #: The first step that differs or fails, counted from 0.
    first_step: int | None = None
    #: The number of steps that the baseline took.
    steps: int
    #: The speedup in the whole run's wall time, measured from the start of its process.
    speedup: Interval | None = None
    speed_verdict: Verdict | None = None
    #: The duration of the baseline's run, and of each of its reruns.
    baseline_seconds: list[float] = []
    candidate_seconds: float | None = None
    curves: Curves | None = None
    log: str | None = None
