"""The seconds of a whole run, before and after a change. Pure functions."""

import math
from dataclasses import dataclass

from perfadvisor.measure.stats import MAX_PROCESS_GAP
from perfadvisor.results.base import Interval


@dataclass(frozen=True)
class RunTime:
    steps: int
    #: From the command's start to its first step's end.
    start_seconds: float
    #: With its share of each epoch's start.
    step_seconds: float
    #: Validation, saving, and all that follows the last step.
    other_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return self.start_seconds + (self.steps - 1) * self.step_seconds + self.other_seconds

    def changed(self, step_speedup: float, extra_seconds: float) -> float:
        """The seconds with faster steps, for a cost that comes once."""
        saved = (self.steps - 1) * self.step_seconds * (1 - 1 / step_speedup)
        return self.seconds - saved + extra_seconds

    def speedup(self, of_a_step: Interval, extra_seconds: float) -> Interval:
        ends = {name: self.seconds / self.changed(each, extra_seconds) for name, each in of_a_step}
        return Interval(**ends)


def extra_between_steps(before: float, after: float) -> float:
    """Each was timed once. So a gain there is never counted, and a loss only beyond the noise."""
    return max(0.0, after - before * math.exp(MAX_PROCESS_GAP))
