"""The result of `search`, which has the keys of both `optimize` and `ladder`."""

from typing import Literal

from pydantic import BaseModel

from perfadvisor.results.base import Interval, Verdict
from perfadvisor.results.optimize import OptimizeResult
from perfadvisor.results.timing import LadderResult


class Trial(BaseModel):
    """Two stacks that a search compared. Only results of earlier releases store the outcome."""

    stage: Literal["climb", "retry", "pair", "prune"] = "climb"
    reference: list[str]
    candidate: list[str]
    verdict: Verdict = "unclear"
    speedup: Interval | None = None


class BatchSize(BaseModel):
    """A rough timing at another batch size, of the recommended stack or else the baseline."""

    batch_size: int
    samples_per_second: float | None = None
    peak_memory_bytes: int | None = None
    failure: str | None = None


class SearchResult(LadderResult, OptimizeResult):
    kind: Literal["search"] = "search"  # type: ignore[assignment]
    trials: list[Trial] = []
    batch_sizes: list[BatchSize] = []
    config_file: str | None = None

    @property
    def has_an_answer(self) -> bool:
        """False for a result of an earlier release, which has only its rungs."""
        return self.step_ms.before is not None
