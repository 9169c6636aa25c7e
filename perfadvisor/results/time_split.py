"""How a training's time is split between its steps and the work between them."""

from pydantic import BaseModel

from perfadvisor.findings import Outside
from perfadvisor.results.base import Positive


class TimeSplit(BaseModel):
    """How a run's time is split, measured without a profiler. Start-up is left out."""

    steps_watched: int
    seconds_watched: float
    step_ms: Positive
    steps_percent: float
    outside: list[Outside]
    #: Says what the observation may have missed.
    unseen: str
    #: The training has epochs, and none ended. So its validation and saving may be missing.
    missed_epoch_end: bool = False

    def speedup(self, step_speedup: float) -> float:
        """Return the speedup of the whole run, given the speedup of a step."""
        share = self.steps_percent / 100
        return 1 / (1 - share + share / step_speedup)
