"""The time budget of a command, and of each benchmark in it."""

import math
import time
from dataclasses import dataclass, field, replace

#: A budget may be overrun by this share, or by one start of the training if that is longer.
GRACE = 0.1
#: The time that is reserved for ending the workers, and for saving and showing the result.
CLOSING_SECONDS = 1.0


@dataclass
class Budget:
    """The seconds that a command may take. Each of its benchmarks gets a smaller `Budget`."""

    seconds: float
    #: The user gave this budget, so it is kept even if a rung gets too few pairs for a verdict.
    strict: bool
    began: float = field(default_factory=lambda: time.monotonic())
    #: Extend the benchmark if it is `unclear` at all, not only if it may hide a large gain.
    is_thorough: bool = False
    #: The benchmarked rung acts on enough of the step that a large gain is possible.
    may_gain_much: bool = True
    #: End the benchmark once it is beyond doubt whether there is a gain, whatever its size.
    ends_when_clear: bool = False

    def spent(self) -> float:
        return time.monotonic() - self.began

    def left(self) -> float:
        return self.seconds - self.spent()

    def lacks(self, seconds: float) -> bool:
        """Whether less than `seconds` is left. Only a strict budget can be too short."""
        return self.strict and self.left() < seconds

    def unless_given(self, seconds: float) -> None:
        """Set the budget to `seconds`, unless the user gave one."""
        if not self.strict:
            self.seconds = seconds

    def portion(self, benchmarks: float = 1) -> "Budget":
        """Return the budget for one of this many `benchmarks` that share the remaining time."""
        return Budget(self.left() / benchmarks, self.strict)

    def afresh(self) -> "Budget":
        """Return a copy whose clock starts now."""
        return replace(self, began=time.monotonic())

    def deadline(self, start_seconds: float) -> float:
        """Return the time at which running work is aborted. Planning aims at `seconds` instead."""
        if not self.strict:
            return math.inf
        grace = max(GRACE * self.seconds, start_seconds)
        return self.began + self.seconds + max(0.0, grace - CLOSING_SECONDS)

    def advice(self, more_seconds: float) -> str:
        return (
            f"{suggest_budget_flag(max(self.seconds, self.spent()) + more_seconds)} would settle it"
        )


def rounded_up(seconds: float) -> int:
    """Round up to two significant digits, and at least to a multiple of ten."""
    step: int = 10 ** max(1, math.floor(math.log10(seconds)) - 1)
    return math.ceil(seconds / step) * step


def suggest_budget_flag(seconds: float) -> str:
    return f"about --budget {rounded_up(seconds)}"
