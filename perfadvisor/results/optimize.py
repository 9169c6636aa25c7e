"""The result of `optimize`."""

from typing import Literal

from pydantic import BaseModel

from perfadvisor.results.base import Interval, Numerics, Verdict
from perfadvisor.results.timing import HandedOver, Round


class BeforeAndAfter(BaseModel):
    before: float | None = None
    after: float | None = None


class Change(BaseModel):
    name: str
    summary: str
    #: Of the gain, by the phases that it acts on. None if it is the only change.
    share: float | None = None


class OptimizeResult(HandedOver):
    kind: Literal["optimize"] = "optimize"
    #: False if it was interrupted, or ran out of time.
    complete: bool = False
    recommended: list[str] = []
    changes: list[Change] = []
    total_steps: int | None = None
    #: Of the whole run. Null where its length is unknown.
    run_seconds: BeforeAndAfter = BeforeAndAfter()
    step_ms: BeforeAndAfter = BeforeAndAfter()
    peak_memory_bytes: BeforeAndAfter = BeforeAndAfter()
    #: Of what is recommended: for the whole run or, where its length is unknown, for a step.
    speedup: Interval | None = None
    #: Of the steps in the last comparison, also if nothing is recommended; and its rounds.
    verdict: Verdict | None = None
    rounds: list[Round] = []
    numerics: Numerics | None = None
    #: Its batches differ, so its speedup is in samples or tokens a second.
    another_training: bool = False
    #: What the optimized program was run through, in words.
    went_through: list[str] = []
    #: By optimization: why it is not handed over.
    dropped: dict[str, str] = {}
    #: The step's FLOP/s over this device's rate for matrix products.
    flop_share: float | None = None
    #: What only the user can decide.
    decisions: list[str] = []
