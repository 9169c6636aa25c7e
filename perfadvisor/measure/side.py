"""One side of a pair: a worker, its warm-up and its measured turns."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from perfadvisor.measure.cards import Card
from perfadvisor.measure.turns import EPOCH_START, Pace, Turn, take_turn
from perfadvisor.measure.worker import Reply, Worker

HANG_SECONDS = 60
SLOW_START_SECONDS = 1800
#: A rung this many times slower than the baseline is still waited for.
SLOWEST_RUNG = 40
#: Warm-up ends when a block is no longer this much faster than the one before.
SETTLED = 1.25
WARM_UP_BLOCK_SECONDS = 0.1
MAX_WARM_UP_BLOCKS = 8
#: fp16's loss scale is found, and CUDA graphs are captured, within about this many steps.
CUDA_WARM_UP_STEPS = 20


@dataclass
class Patience:
    """How long to wait for a worker before calling it hung, from what the baseline needed."""

    given: float | None = None
    start_seconds: float = 0.0
    step_seconds: float = 0.0

    def seconds(self, stack: Sequence[Card], steps: int = 1, starting: bool = False) -> float:
        if self.given is not None:
            return self.given + (self.start_seconds if starting else 0) + steps * self.step_seconds
        if not self.step_seconds or any(card.slow_start for card in stack):
            return SLOW_START_SECONDS
        expected = steps * self.step_seconds * SLOWEST_RUNG + starting * 5 * self.start_seconds
        return max(HANG_SECONDS, expected)


@dataclass
class Side:
    worker: Worker
    patience: Patience
    warm_up: list[Turn] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    statuses: list[Reply] = field(default_factory=list)

    def wait_until_ready(self) -> None:
        self.worker.wait_until_ready(self.patience.seconds(self.worker.stack, starting=True))
        self.refresh_status()

    def refresh_status(self) -> None:
        self.statuses = self.worker.ask("status", self.patience.seconds(self.worker.stack))

    @property
    def status(self) -> Reply:
        return self.statuses[0]

    def turn(self, pace: Pace, measured: bool = False) -> Turn:
        timeout = self.patience.seconds(self.worker.stack, pace.steps + pace.lead_in)
        # Cores differ in speed and a process tends to stay on one, which made identical workers
        # differ by several percent. So both sides start each round from the same core.
        seat = len(self.turns) // 2 if measured and self.status["device"] == "cpu" else None
        turn = take_turn(self.worker, pace, timeout, measured, seat=seat)
        (self.turns if measured else self.warm_up).append(turn)
        return turn

    def warm_up_once(self) -> None:
        steps = 1
        if self.warm_up:
            last = self.warm_up[-1]
            steps = max(1, round(WARM_UP_BLOCK_SECONDS / last.step_seconds))
            if steps > 1 or last.loader_share > 0.05:
                cycle = max(1, self.status["loader_workers"])
                steps = math.ceil(steps / cycle) * cycle
        self.turn(Pace(steps))

    @property
    def is_warm(self) -> bool:
        blocks = self.warm_up
        if len(blocks) < 2:
            return False
        steps = sum(block.steps for block in blocks)
        if self.status["device"] == "cuda" and steps < CUDA_WARM_UP_STEPS:
            return False
        before, last = blocks[-2].step_seconds, blocks[-1].step_seconds
        # Batches prefetched during start-up make the first steps too fast, not too slow.
        draining = last < 0.1 and steps < 3 * self.status["loader_workers"]
        return len(blocks) >= MAX_WARM_UP_BLOCKS or (before < last * SETTLED and not draining)

    @property
    def warm_up_seconds(self) -> float:
        """What the first steps took beyond steady ones."""
        steady = statistics.fmean(turn.step_seconds for turn in self.turns)
        blocks = sum(block.seconds - block.steps * steady for block in self.warm_up)
        first = self.status.get("first_step_seconds", steady) - steady
        return float(max(0.0, blocks + first))

    def epoch_starts(self) -> list[float]:
        """The loader's start-up in epochs after the first, which every process pays differently."""
        turns = self.warm_up[1:] + self.turns
        return [seconds for turn in turns for seconds in turn.aside.get(EPOCH_START, [])]
