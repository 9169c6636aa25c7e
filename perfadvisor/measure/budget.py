"""The time that a whole command may take."""

import math
import time
from dataclasses import dataclass, field, replace

#: A budget may be overrun by this share, or by one start of the training.
GRACE = 0.1
#: For ending the workers, and saving and showing the result.
CLOSING_SECONDS = 1.0


@dataclass
class Budget:
    """Made once for a command. Each race gets a portion of it."""

    seconds: float
    #: A budget that the user gave is kept even if a rung then gets too few pairs for a verdict.
    strict: bool
    began: float = field(default_factory=lambda: time.monotonic())
    #: For a race: it gets more time if it is `unclear` at all, not only if it may hide a gain.
    is_thorough: bool = False
    #: For a race: the rung acts on enough of the step to have a large gain to hide.
    may_gain_much: bool = True
    #: For a race: the question is whether there is a gain, so it ends once that is beyond doubt.
    ends_when_clear: bool = False

    def spent(self) -> float:
        return time.monotonic() - self.began

    def left(self) -> float:
        return self.seconds - self.spent()

    def lacks(self, seconds: float) -> bool:
        """Only a budget that the user gave can be too short."""
        return self.strict and self.left() < seconds

    def unless_given(self, seconds: float) -> None:
        if not self.strict:
            self.seconds = seconds

    def portion(self, races: float = 1) -> "Budget":
        """For one of `races` that share what is left."""
        return Budget(self.left() / races, self.strict)

    def afresh(self) -> "Budget":
        return replace(self, began=time.monotonic())

    def deadline(self, start_seconds: float) -> float:
        """When even work that has begun is given up. The plan itself aims at `seconds`."""
        if not self.strict:
            return math.inf
        grace = max(GRACE * self.seconds, start_seconds)
        return self.began + self.seconds + max(0.0, grace - CLOSING_SECONDS)

    def advice(self, more_seconds: float) -> str:
        return f"{as_flag(max(self.seconds, self.spent()) + more_seconds)} would settle it"


def rounded_up(seconds: float) -> int:
    step: int = 10 ** max(1, math.floor(math.log10(seconds)) - 1)
    return math.ceil(seconds / step) * step


def as_flag(seconds: float) -> str:
    return f"about --budget {rounded_up(seconds)}"
