"""Sets of time intervals."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]


@dataclass(frozen=True)
class Spans:
    """A set of intervals. They are sorted, and no two overlap or touch."""

    starts: Times
    ends: Times

    @staticmethod
    def covering(starts: Times, ends: Times) -> "Spans":
        """Return the union of intervals that may overlap and come in any order."""
        order = np.argsort(starts, kind="stable")
        order = order[ends[order] > starts[order]]
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        opens = np.flatnonzero(np.r_[True, starts[1:] > reach[:-1]][: len(starts)])
        return Spans(starts[opens], reach[np.r_[opens[1:] - 1, -1][: len(opens)]])

    @property
    def length(self) -> float:
        return float((self.ends - self.starts).sum())

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.covering(np.r_[self.starts, other.starts], np.r_[self.ends, other.ends])

    def __invert__(self) -> "Spans":
        starts, ends = np.r_[-np.inf, self.ends], np.r_[self.starts, np.inf]
        return Spans(starts[ends > starts], ends[ends > starts])

    def __and__(self, other: "Spans") -> "Spans":
        return ~(~self | ~other)

    def __sub__(self, other: "Spans") -> "Spans":
        return ~(~self | other)

    def contains(self, times: Times) -> NDArray[np.bool_]:
        return np.searchsorted(self.starts, times, "right") > np.searchsorted(
            self.ends, times, "right"
        )


NOTHING = Spans(np.empty(0), np.empty(0))
