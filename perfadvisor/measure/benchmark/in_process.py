"""Benchmarks two stacks inside one running process, which switches between them for each block.

This needs no worker starts and only one copy of the model, and the variance between processes
cancels out.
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

#: A group has an even number of rounds, and lasts at least this long.
GROUP_SECONDS = 0.25
#: A script with fewer steps would spend most of them on warming both stacks up after each restart.
MIN_IN_PROCESS_STEPS = 200


class ReusableWorker:
    """Keeps one worker, frozen, from one in-process benchmark to the next."""

    def __init__(self, start: Callable[[Sequence[PluginInfo]], Worker], timeouts: Timeouts) -> None:
        self._start, self._timeouts = start, timeouts
        self.current: TimedWorker | None = None
        self._fixed: list[PluginInfo] = []
        #: The time from the fork, or the command's start, to the end of the first step.
        self.start_seconds = 0.0

    def open(self, fixed: Sequence[PluginInfo], seconds: float | None = None) -> TimedWorker:
        """Return the worker. It is started anew unless it was started with the `fixed` plugins."""
        if self.current is None or self._fixed != list(fixed):
            self.close()
            self.current, self._fixed = TimedWorker(self._start(fixed), self._timeouts), list(fixed)
            began = time.monotonic()
            try:
                self.current.wait_until_ready(seconds)
                if not self.current.steps_taken:
                    self.current.run_block(BlockSize(1))
            except BaseException:
                self.close()
                raise
            self.start_seconds = time.monotonic() - began
        return self.current

    def close(self) -> None:
        if self.current:
            self.current.worker.close()
        self.current = None


def _is_warm_enough(worker: TimedWorker) -> bool:
    """Whether one long CPU step has been run, which is enough if nothing compiles.

    Such a step has little to warm up, and every block after a switch has a lead-in anyway.
    """
    is_simple = worker.status.device == "cpu" and not worker.timeouts.may_compile(
        worker.stack or []
    )
    return is_simple and bool(worker.warm_up) and worker.warm_up[0].seconds > GROUP_SECONDS


class InProcessBenchmark(ABBenchmark):
    """An A/B benchmark in one process. A group of rounds takes the place of a pair of processes."""

    switches: ClassVar[bool] = True

    def __init__(
        self,
        reusable: ReusableWorker,
        fixed: list[PluginInfo],
        stacks: Sequence[list[PluginInfo]],
        timeouts: Timeouts,
        monitor: Monitor,
        on_estimate: Callable[[Estimate], None],
    ) -> None:
        """Both `stacks` begin with the `fixed` plugins. The rest of each can be switched."""
        self._reusable, self._fixed, self._stacks = reusable, fixed, stacks
        super().__init__(timeouts, monitor, on_estimate)
        self._warm: list[TimedWorker] = []
        self._group_steps = 0

    def outcome(self, budget: Budget) -> BenchmarkResult | None:
        """Run the benchmark, or return None if it has to be done in fresh processes.

        That is so after any failure, since only separate processes show which stack caused it.
        """
        try:
            outcome = self.run(budget)
            if self._is_finite():
                return outcome
        except (WorkerFailed, _TooShort):
            pass
        self._reusable.close()
        return None

    def _is_finite(self) -> bool:
        """Whether the weights are finite. Both stacks share them, so either may be at fault."""
        worker = dataclasses.replace(self._warm[1])
        worker.refresh_status()
        return worker.status.finite

    def _summarize(
        self, estimate: Estimate, starts: list[list[float]], began: float
    ) -> BenchmarkResult:
        if not self._warm:  # the script ended, and there was no time to start it again
            raise OutOfTime
        references, candidates = zip(*self._pairs, strict=True)
        blocks = [block for worker in candidates for block in worker.blocks]
        self._check_prefetch_bias(dataclasses.replace(self._warm[1], blocks=blocks), references)
        return super()._summarize(estimate, starts, began)

    def _epoch_starts(self, pair: Sequence[TimedWorker]) -> list[float]:
        return [self._epoch_start] * 2

    def _warm_up(self) -> None:
        if self.timeouts.step_limit < MIN_IN_PROCESS_STEPS:
            raise _TooShort
        first = self._reusable.open(self._fixed)
        self._epoch_start = first.epoch_start(first=True) or 0.0
        blank = TimedWorker(
            first.worker, self.timeouts, statuses=first.statuses, fixed=len(self._fixed)
        )
        self._warm = [
            dataclasses.replace(blank, stack=stack, warm_up=[], one_offs=[])
            for stack in self._stacks
        ]
        for timed_worker in self._warm:
            timed_worker.switch(reset_peak=True)
            while not (timed_worker.is_warm or _is_warm_enough(timed_worker)):
                timed_worker.warm_up_once()
            timed_worker.refresh_status()

    def _next_pair(self) -> tuple[list[TimedWorker], list[bool]]:
        timed_worker = self._reusable.current
        needed_steps = max(MIN_IN_PROCESS_STEPS // 4, 2 * self._group_steps)
        if (
            timed_worker
            and timed_worker.worker.steps_taken + needed_steps > self.timeouts.step_limit
        ):
            self._reusable.close()
            self._warm = []
        try:
            if not self._warm:
                began = time.monotonic()
                self._warm_up()
                # Compiling is budgeted separately, so it extends the benchmark's deadline.
                if any(plugin.slow_start for plugin in self._stacks[1]):
                    compile_seconds = time.monotonic() - began
                    # The numerics check will compile again, and must still fit in the budget.
                    latest = self.timeouts.deadline - 1.5 * compile_seconds
                    self._deadline = min(self._deadline + compile_seconds, latest)
            return self._run_group()
        except WorkerFailed:  # the caller tries again if the script only reached its end
            self._reusable.close()
            self._warm = []
            raise

    def _run_group(self) -> tuple[list[TimedWorker], list[bool]]:
        began = time.monotonic()
        pair = [dataclasses.replace(timed_worker, blocks=[]) for timed_worker in self._warm]
        sizes = block_sizes(pair, in_one_process=True, rounds=self._rounds)
        orders: list[bool] = []
        with self.monitor.during([pair[0].worker]):
            while not orders or len(orders) % 2 or time.monotonic() < began + GROUP_SECONDS:
                self._run_round(pair, sizes, orders)
                if is_hopeless(pair):
                    break
        self._group_steps = sum(
            block.steps for timed_worker in pair for block in timed_worker.blocks
        )
        seconds = sum(block.seconds for timed_worker in pair for block in timed_worker.blocks)
        # The quickest group predicts the next one, since a slower one may have stalled.
        self._next_pair_seconds = min(seconds, self._next_pair_seconds or seconds)
        return pair, orders


class _TooShort(Exception):
    """The script has too few steps for an in-process benchmark."""
