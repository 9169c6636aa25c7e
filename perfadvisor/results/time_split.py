"""How a training's time is split between its steps and the work between them."""

from pydantic import BaseModel

from perfadvisor.findings import Outside
from perfadvisor.results.base import Positive


class TimeSplit(BaseModel):
    """From steps watched with no profiler. Start-up is left out."""

    steps_watched: int
    seconds_watched: float
    step_ms: Positive
    steps_percent: float
    outside: list[Outside]
    #: What may be missing from it.
    unseen: str

    def speedup(self, of_a_step: float) -> float:
        share = self.steps_percent / 100
        return 1 / (1 - share + share / of_a_step)
