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
    #: Its share of the gain, estimated from the phases that it acts on. Null for a sole change.
    share: float | None = None


class Offer(BaseModel):
    """A measured change that makes another training, and so is not recommended."""

    name: str
    summary: str
    #: What it changes about the training.
    changes: str
    #: Tokens or samples a second against the original, together with what is recommended.
    speedup: Interval | None = None
    peak_memory_bytes: int | None = None
    #: The command to run in place of `optimized_command`, after applying any patch.
    command: list[str]


class OptimizeResult(HandedOver):
    kind: Literal["optimize"] = "optimize"
    #: False if the command was interrupted or ran out of time.
    complete: bool = False
    recommended: list[str] = []
    changes: list[Change] = []
    total_steps: int | None = None
    #: The duration of the whole run. The values are null if its length is unknown.
    run_seconds: BeforeAndAfter = BeforeAndAfter()
    step_ms: BeforeAndAfter = BeforeAndAfter()
    peak_memory_bytes: BeforeAndAfter = BeforeAndAfter()
    #: The recommendation's speedup: of the whole run if its length is known, otherwise of a step.
    speedup: Interval | None = None
    #: The verdict on step time in the last comparison, even if nothing is recommended.
    verdict: Verdict | None = None
    rounds: list[Round] = []
    numerics: Numerics | None = None
    #: Whether the batches differ from the baseline's. The speedup is then in samples or tokens/s.
    another_training: bool = False
    #: The events that the optimized program was run through, such as validation, in words.
    went_through: list[str] = []
    #: The reason why each dropped optimization is not handed over.
    dropped: dict[str, str] = {}
    #: The step's FLOP/s as a share of this device's matrix multiplication rate.
    flop_share: float | None = None
    #: The decisions that only the user can make.
    decisions: list[str] = []
    offers: list[Offer] = []
    #: The limit that the original did not fit in: `--max-memory`, or 90% of the device.
    memory_limit_bytes: int | None = None
    #: If nothing fits that limit, the lowest limit that would do, if any setup ran at all.
    least_memory_bytes: int | None = None
