"""Races two stacks inside one running process, which switches between them from turn to turn.

That needs no start and one copy of the model, and the process's luck is the same on both sides.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import ClassVar

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.interference import Monitor
from perfadvisor.measure.race import Outcome, Race, is_hopeless, paces_of
from perfadvisor.measure.side import Side, Timeouts
from perfadvisor.measure.stats import Estimate
from perfadvisor.measure.turns import Pace
from perfadvisor.process.worker import OutOfTime, Worker, WorkerFailed
from perfadvisor.results.cards import Card

#: A block is an even number of rounds, and lasts at least this long.
BLOCK_SECONDS = 0.25
#: In a shorter script, most of the steps would go on warming both sides up again.
FEWEST_STEPS = 200


class Resident:
    """The one worker that stays, frozen, from one such race to the next."""

    def __init__(self, start: Callable[[Sequence[Card]], Worker], timeouts: Timeouts) -> None:
        self._start, self._timeouts = start, timeouts
        self.side: Side | None = None
        self._fixed: list[Card] = []
        #: From the fork, or the command's start, to the end of the first step.
        self.start_seconds = 0.0

    def open(self, fixed: Sequence[Card], seconds: float | None = None) -> Side:
        if self.side is None or self._fixed != list(fixed):
            self.close()
            self.side, self._fixed = Side(self._start(fixed), self._timeouts), list(fixed)
            began = time.monotonic()
            try:
                self.side.wait_until_ready(seconds)
                if not self.side.steps_taken:
                    self.side.turn(Pace(1))
            except BaseException:
                self.close()
                raise
            self.start_seconds = time.monotonic() - began
        return self.side

    def close(self) -> None:
        if self.side:
            self.side.worker.close()
        self.side = None


def _is_warm_enough(side: Side) -> bool:
    """A long step on a CPU has little to warm, and each turn after a switch has a lead-in."""
    is_simple = side.status.device == "cpu" and not side.timeouts.may_compile(side.stack or [])
    return is_simple and bool(side.warm_up) and side.warm_up[0].seconds > BLOCK_SECONDS


class Screen(Race):
    switches: ClassVar[bool] = True
    dear_seconds: ClassVar[float] = 1.5

    def __init__(
        self,
        resident: Resident,
        fixed: list[Card],
        stacks: Sequence[list[Card]],
        timeouts: Timeouts,
        monitor: Monitor,
        on_estimate: Callable[[Estimate], None],
    ) -> None:
        """Both `stacks` start with the `fixed` plugins; the rest of each can be switched."""
        self._resident, self._fixed, self._stacks = resident, fixed, stacks
        super().__init__(timeouts, monitor, on_estimate)
        self._warm: list[Side] = []
        self._block_steps = 0

    def outcome(self, budget: Budget) -> Outcome | None:
        """None if only fresh processes can tell: they also find out whose fault a failure is."""
        try:
            outcome = self.run(budget)
            if self._is_finite():
                return outcome
        except (WorkerFailed, _TooShort):
            pass
        self._resident.close()
        return None

    def _is_finite(self) -> bool:
        """The sides share their weights, so there is no telling which of them broke those."""
        side = dataclasses.replace(self._warm[1])
        side.refresh_status()
        return side.status.finite

    def sum_up(self, found: Estimate, starts: list[list[float]], began: float) -> Outcome:
        if not self._warm:  # it ended, and there was no time to start it again
            raise OutOfTime
        references, candidates = zip(*self._pairs, strict=True)
        turns = [turn for side in candidates for turn in side.turns]
        self._try_loader(dataclasses.replace(self._warm[1], turns=turns), references)
        return super().sum_up(found, starts, began)

    def _epoch_starts(self, pair: Sequence[Side]) -> list[float]:
        return [self._epoch_start] * 2

    def _warm_up(self) -> None:
        if self.timeouts.step_limit < FEWEST_STEPS:
            raise _TooShort
        first = self._resident.open(self._fixed)
        self._epoch_start = first.epoch_start(first=True) or 0.0
        blank = Side(first.worker, self.timeouts, statuses=first.statuses, fixed=len(self._fixed))
        self._warm = [
            dataclasses.replace(blank, stack=s, warm_up=[], one_offs=[]) for s in self._stacks
        ]
        for side in self._warm:
            side.switch(forget_peak=True)
            while not (side.is_warm or _is_warm_enough(side)):
                side.warm_up_once()
            side.refresh_status()

    def _next_pair(self) -> tuple[list[Side], list[bool]]:
        side = self._resident.side
        needed = max(FEWEST_STEPS // 4, 2 * self._block_steps)
        if side and side.worker.steps_taken + needed > self.timeouts.step_limit:
            self._resident.close()
            self._warm = []
        try:
            if not self._warm:
                began = time.monotonic()
                self._warm_up()
                if any(card.slow_start for card in self._stacks[1]):  # which is planned apart
                    compiling = time.monotonic() - began
                    # Its check will compile again, and must still fit in the command's budget.
                    latest = self.timeouts.deadline - 1.5 * compiling
                    self._deadline = min(self._deadline + compiling, latest)
            return self._block()
        except WorkerFailed:  # if the script only came to its end, it is started again
            self._resident.close()
            self._warm = []
            raise

    def _block(self) -> tuple[list[Side], list[bool]]:
        began = time.monotonic()
        pair = [dataclasses.replace(side, turns=[]) for side in self._warm]
        paces = paces_of(pair, in_one_process=True, rounds=self._rounds)
        orders: list[bool] = []
        with self.monitor.during([pair[0].worker]):
            while not orders or len(orders) % 2 or time.monotonic() < began + BLOCK_SECONDS:
                self._play_round(pair, paces, orders)
                if is_hopeless(pair):
                    break
        self._block_steps = sum(turn.steps for side in pair for turn in side.turns)
        seconds = sum(turn.seconds for side in pair for turn in side.turns)
        self._least_seconds = min(seconds, self._least_seconds or seconds)  # not that of a stall
        return pair, orders


class _TooShort(Exception):
    pass
