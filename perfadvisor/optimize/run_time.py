"""Computes the length of a whole run, before and after a change. All functions are pure."""

import math
from dataclasses import dataclass

from perfadvisor.measure.stats import MAX_PROCESS_GAP
from perfadvisor.results.base import Interval


@dataclass(frozen=True)
class RunTime:
    steps: int
    #: The time from the command's start to the end of its first step.
    start_seconds: float
    #: The time of a step, with its share of each epoch's start.
    step_seconds: float
    #: The total time of validation, saving, and whatever follows the last step.
    other_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return self.start_seconds + (self.steps - 1) * self.step_seconds + self.other_seconds

    def changed(self, step_speedup: float, extra_seconds: float) -> float:
        """Return the run's seconds with faster steps and a one-off cost of `extra_seconds`."""
        saved = (self.steps - 1) * self.step_seconds * (1 - 1 / step_speedup)
        return self.seconds - saved + extra_seconds

    def speedup(self, step_speedup: Interval, extra_seconds: float) -> Interval:
        ends = {
            name: self.seconds / self.changed(value, extra_seconds) for name, value in step_speedup
        }
        return Interval(**ends)

    def clocked_speedup(self, before: float, after: float) -> Interval:
        """Return the speedup if all that follows the start, timed once, took `after` for `before`.

        The interval allows for the variance between processes.
        """
        gap = math.exp(MAX_PROCESS_GAP)
        ends = {"value": after, "low": after * gap, "high": after / gap}
        start = self.start_seconds
        return Interval(**{name: (start + before) / (start + end) for name, end in ends.items()})


def extra_beyond_noise(before: float, after: float) -> float:
    """Return how much longer `after` is than `before`, beyond the variance between processes.

    Each was timed only once, so a gain is never counted.
    """
    return max(0.0, after - before * math.exp(MAX_PROCESS_GAP))
