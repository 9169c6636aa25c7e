"""Races two stacks inside one running process, which switches between them from turn to turn.

That needs no start and one copy of the model, and the process's luck is the same on both sides.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import ClassVar

from perfadvisor.measure.benchmark.ab_benchmark import (
    ABBenchmark,
    BenchmarkResult,
    block_sizes,
    is_hopeless,
)
from perfadvisor.measure.blocks import BlockSize
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.interference import Monitor
from perfadvisor.measure.stats import Estimate
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.measure.timeouts import Timeouts
from perfadvisor.process.worker import OutOfTime, Worker, WorkerFailed
from perfadvisor.results.plugin_info import PluginInfo

#: A block is an even number of rounds, and lasts at least this long.
GROUP_SECONDS = 0.25
#: In a shorter script, most of the steps would go on warming both sides up again.
FEWEST_STEPS = 200


class ReusableWorker:
    """The one worker that stays, frozen, from one such race to the next."""

    def __init__(self, start: Callable[[Sequence[PluginInfo]], Worker], timeouts: Timeouts) -> None:
        self._start, self._timeouts = start, timeouts
        self.timed: TimedWorker | None = None
        self._fixed: list[PluginInfo] = []
        #: From the fork, or the command's start, to the end of the first step.
        self.start_seconds = 0.0

    def open(self, fixed: Sequence[PluginInfo], seconds: float | None = None) -> TimedWorker:
        if self.timed is None or self._fixed != list(fixed):
            self.close()
            self.timed, self._fixed = TimedWorker(self._start(fixed), self._timeouts), list(fixed)
            began = time.monotonic()
            try:
                self.timed.wait_until_ready(seconds)
                if not self.timed.steps_taken:
                    self.timed.run_block(BlockSize(1))
            except BaseException:
                self.close()
                raise
            self.start_seconds = time.monotonic() - began
        return self.timed

    def close(self) -> None:
        if self.timed:
            self.timed.worker.close()
        self.timed = None


def _is_warm_enough(timed: TimedWorker) -> bool:
    """A long step on a CPU has little to warm, and each turn after a switch has a lead-in."""
    is_simple = timed.status.device == "cpu" and not timed.timeouts.may_compile(timed.stack or [])
    return is_simple and bool(timed.warm_up) and timed.warm_up[0].seconds > GROUP_SECONDS


class InProcessBenchmark(ABBenchmark):
    switches: ClassVar[bool] = True

    def __init__(
        self,
        idle: ReusableWorker,
        fixed: list[PluginInfo],
        stacks: Sequence[list[PluginInfo]],
        timeouts: Timeouts,
        monitor: Monitor,
        on_estimate: Callable[[Estimate], None],
    ) -> None:
        """Both `stacks` start with the `fixed` plugins; the rest of each can be switched."""
        self._idle, self._fixed, self._stacks = idle, fixed, stacks
        super().__init__(timeouts, monitor, on_estimate)
        self._warm: list[TimedWorker] = []
        self._group_steps = 0

    def outcome(self, budget: Budget) -> BenchmarkResult | None:
        """None if only fresh processes can tell: they also find out whose fault a failure is."""
        try:
            outcome = self.run(budget)
            if self._is_finite():
                return outcome
        except (WorkerFailed, _TooShort):
            pass
        self._idle.close()
        return None

    def _is_finite(self) -> bool:
        """The sides share their weights, so there is no telling which of them broke those."""
        timed = dataclasses.replace(self._warm[1])
        timed.refresh_status()
        return timed.status.finite

    def sum_up(self, found: Estimate, starts: list[list[float]], began: float) -> BenchmarkResult:
        if not self._warm:  # it ended, and there was no time to start it again
            raise OutOfTime
        references, candidates = zip(*self._pairs, strict=True)
        blocks = [block for timed in candidates for block in timed.blocks]
        self._try_loader(dataclasses.replace(self._warm[1], blocks=blocks), references)
        return super().sum_up(found, starts, began)

    def _epoch_starts(self, pair: Sequence[TimedWorker]) -> list[float]:
        return [self._epoch_start] * 2

    def _warm_up(self) -> None:
        if self.timeouts.step_limit < FEWEST_STEPS:
            raise _TooShort
        first = self._idle.open(self._fixed)
        self._epoch_start = first.epoch_start(first=True) or 0.0
        blank = TimedWorker(
            first.worker, self.timeouts, statuses=first.statuses, fixed=len(self._fixed)
        )
        self._warm = [
            dataclasses.replace(blank, stack=s, warm_up=[], one_offs=[]) for s in self._stacks
        ]
        for timed in self._warm:
            timed.switch(forget_peak=True)
            while not (timed.is_warm or _is_warm_enough(timed)):
                timed.warm_up_once()
            timed.refresh_status()

    def _next_pair(self) -> tuple[list[TimedWorker], list[bool]]:
        timed = self._idle.timed
        needed = max(FEWEST_STEPS // 4, 2 * self._group_steps)
        if timed and timed.worker.steps_taken + needed > self.timeouts.step_limit:
            self._idle.close()
            self._warm = []
        try:
            if not self._warm:
                began = time.monotonic()
                self._warm_up()
                if any(plugin.slow_start for plugin in self._stacks[1]):  # which is planned apart
                    compiling = time.monotonic() - began
                    # Its check will compile again, and must still fit in the command's budget.
                    latest = self.timeouts.deadline - 1.5 * compiling
                    self._deadline = min(self._deadline + compiling, latest)
            return self._run_group()
        except WorkerFailed:  # if the script only came to its end, it is started again
            self._idle.close()
            self._warm = []
            raise

    def _run_group(self) -> tuple[list[TimedWorker], list[bool]]:
        began = time.monotonic()
        pair = [dataclasses.replace(timed, blocks=[]) for timed in self._warm]
        sizes = block_sizes(pair, in_one_process=True, rounds=self._rounds)
        orders: list[bool] = []
        with self.monitor.during([pair[0].worker]):
            while not orders or len(orders) % 2 or time.monotonic() < began + GROUP_SECONDS:
                self._play_round(pair, sizes, orders)
                if is_hopeless(pair):
                    break
        self._group_steps = sum(block.steps for timed in pair for block in timed.blocks)
        seconds = sum(block.seconds for timed in pair for block in timed.blocks)
        self._least_seconds = min(seconds, self._least_seconds or seconds)  # not that of a stall
        return pair, orders


class _TooShort(Exception):
    pass
