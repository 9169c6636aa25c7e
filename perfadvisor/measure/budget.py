"""The time that a whole command may take."""

import math
import time
from dataclasses import dataclass, field

from perfadvisor.measure import stats
from perfadvisor.measure.race import Outcome


@dataclass
class Budget:
    seconds: float
    #: A budget that the user gave is kept even if a rung then gets too few pairs for a verdict.
    strict: bool
    began: float = field(default_factory=time.monotonic)

    def left(self) -> float:
        return self.seconds - (time.monotonic() - self.began)

    def that_would_settle(self, outcome: Outcome, races: float) -> int:
        """The --budget under which every race gets the time that this one needs."""
        more = stats.pairs_to_settle(outcome.estimate) / outcome.estimate.pairs - 1
        seconds = max(self.seconds, time.monotonic() - self.began) + races * more * outcome.seconds
        step = 10 ** max(1, math.floor(math.log10(seconds)) - 1)
        return int(math.ceil(seconds / step) * step)
