"""The time that a whole command may take."""

import math
import time
from dataclasses import dataclass, field


@dataclass
class Budget:
    """Made once for a command. Each race gets a portion of it."""

    seconds: float
    #: A budget that the user gave is kept even if a rung then gets too few pairs for a verdict.
    strict: bool
    began: float = field(default_factory=lambda: time.monotonic())

    def spent(self) -> float:
        return time.monotonic() - self.began

    def left(self) -> float:
        return self.seconds - self.spent()

    def unless_given(self, seconds: float) -> None:
        if not self.strict:
            self.seconds = seconds

    def portion(self, races: float = 1, reserved: float = 0) -> "Budget":
        """For one of `races` that share what is left, less the `reserved` seconds."""
        return Budget((self.left() - reserved) / races, self.strict)

    def advice(self, more_seconds: float) -> str:
        seconds = max(self.seconds, self.spent()) + more_seconds
        step = 10 ** max(1, math.floor(math.log10(seconds)) - 1)
        return f"about --budget {math.ceil(seconds / step) * step} would settle it"
