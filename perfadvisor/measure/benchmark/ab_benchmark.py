"""Races two configurations, which take turns in random order, until the interval will do."""

import abc
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from perfadvisor.measure import stats
from perfadvisor.measure.benchmark import prefetch_bias
from perfadvisor.measure.benchmark.stopping import Action, TimeLeft, extension_seconds, next_action
from perfadvisor.measure.blocks import BlockSize, block_size_for
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.interference import BUSY_SHARE, Monitor
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.measure.timeouts import Timeouts
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import EPOCH_START, Status
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Figures, Round

#: A slow side takes fewer steps in a turn than a side that is this many times faster, once so
#: many turns have shown that.
UNEQUAL_BLOCKS, UNEQUAL_AFTER = 2.5, 3


@dataclass
class BenchmarkResult:
    rounds: list[Round]
    estimate: stats.Estimate
    reference: Figures
    candidate: Figures
    #: The candidate's weights went NaN or infinite while the reference's did not.
    diverged: bool = False
    seconds: float = 0.0
    #: For each side and each of its ranks, the seconds in each phase.
    phases_by_rank: list[list[dict[str, float]]] = field(default_factory=list)
    #: What the candidate's ranks last said of themselves.
    statuses: list[Status] = field(default_factory=list)
    #: The candidate's plugins, in the order that those statuses have them in.
    stack: list[PluginInfo] = field(default_factory=list)
    #: For each pair, the reference's milliseconds in each phase less the candidate's.
    phase_savings: list[dict[str, float]] = field(default_factory=list)

    @property
    def work_ratio(self) -> float | None:
        """Of a candidate's step to a reference's, if the race was by tokens or samples."""
        before = sum(each.reference_work or 0 for each in self.rounds)
        return sum(each.candidate_work or 0 for each in self.rounds) / before if before else None

    @property
    def seconds_to_settle(self) -> float:
        """How much longer it would have taken to settle an `unclear`."""
        return (stats.pairs_to_settle(self.estimate) / self.estimate.pairs - 1) * self.seconds


def _figures(timed_workers: Sequence[TimedWorker], starts: Sequence[float]) -> Figures:
    phases: dict[str, float] = defaultdict(float)
    step_seconds = 0.0
    for timed, start in zip(timed_workers, starts, strict=True):
        share = timed.per_step(start)
        step_seconds += (statistics.fmean(t.step_seconds for t in timed.blocks) + share) / len(
            timed_workers
        )
        for block in timed.blocks:
            for phase, seconds in block.phases.items():
                phases[phase] += (
                    1000 * seconds / block.steps / len(timed.blocks) / len(timed_workers)
                )
        if share:
            phases[EPOCH_START] += 1000 * share / len(timed_workers)
    blocks = [block for timed in timed_workers for block in timed.blocks]
    steps, scripts = (
        sum(block.steps for block in blocks),
        [timed.status.script for timed in timed_workers],
    )
    return Figures(
        step_ms=1000 * step_seconds,
        samples_per_second=sum(block.samples for block in blocks) / steps / step_seconds or None,
        tokens_per_second=sum(block.tokens for block in blocks) / steps / step_seconds or None,
        phases_ms=phases,
        peak_memory_bytes=max(s.memory_bytes for timed in timed_workers for s in timed.statuses),
        page_faults_per_step=sum(block.page_faults for block in blocks) / steps,
        warm_up_seconds=max(timed.warm_up_seconds for timed in timed_workers),
        start_seconds=min((e.start_seconds for e in scripts if e), default=None),
        epoch_start_ms=1000 * statistics.fmean(starts) or None,
        precision=timed_workers[0].status.precision,
    )


def _phase_savings(pair: Sequence[TimedWorker]) -> dict[str, float]:
    before, after = (_figures([timed], [0.0]).phases_ms or {} for timed in pair)
    return {name: ms - after.get(name, 0.0) for name, ms in before.items()}


def _phases_by_rank(timed_workers: Sequence[TimedWorker]) -> list[dict[str, float]]:
    sums: list[dict[str, float]] = [defaultdict(float) for _ in timed_workers[0].statuses]
    for block in (block for timed in timed_workers for block in timed.blocks):
        for total, phases in zip(sums, block.phases_by_rank, strict=True):
            for phase, seconds in phases.items():
                total[phase] += seconds
    return sums


def block_sizes(
    pair: Sequence[TimedWorker], in_one_process: bool = False, rounds: Sequence[Round] = ()
) -> list[BlockSize]:
    """Both sides take as many steps, unless each of one's turns so far has been far slower.

    Where one step in many does far more, as a rollout does, shorter turns would mostly miss it.
    """
    seen = [[block.step_seconds for block in timed.warm_up[1:] or timed.warm_up] for timed in pair]
    times = [each[-1] for each in seen]
    if rounds:
        seen = [[r.reference_ms / 1000 for r in rounds], [r.candidate_ms / 1000 for r in rounds]]
        times = list(map(statistics.median, seen))
    slower = seen[times.index(max(times))]
    equal = len(slower) < UNEQUAL_AFTER or min(slower) < UNEQUAL_BLOCKS * min(times)
    sizes = []
    for timed, seconds in zip(pair, times, strict=True):
        loading = max(each.warm_up[-1].loader_share for each in (pair if equal else [timed]))
        status, step_seconds = timed.status, statistics.fmean(times) if equal else seconds
        size = block_size_for(
            status.device, step_seconds, status.loader_workers, loading, in_one_process
        )
        if timed.timeouts.empties_queues and status.loader_workers:
            size = prefetch_bias.from_an_empty_queue(timed, seconds)
        sizes.append(timed.shortened(size))
    most = max(size.steps for size in sizes)
    return [replace(p, steps=most) if equal and most % p.steps == 0 else p for p in sizes]


def is_hopeless(pair: Sequence[TimedWorker]) -> bool:
    """Far slower, and so slow that one more round would try the user's patience."""
    best = min(block.step_seconds for block in (*pair[1].blocks, pair[1].warm_up[-1]))
    return best > max(1.0, 5 * max(block.step_seconds for block in pair[0].blocks))


class PrefetchBias(Exception):
    """The rounds so far owe their gain to the loader's queue. Later ones will empty it first."""


@dataclass
class ABBenchmark(abc.ABC):
    timeouts: Timeouts
    monitor: Monitor
    on_estimate: Callable[[stats.Estimate], None]
    switches: ClassVar[bool] = False

    def run(self, budget: Budget) -> BenchmarkResult:
        """Unless the budget is strict, it takes longer if three pairs need that."""
        try:
            return self._run(budget)
        except PrefetchBias:
            return self._run(budget if budget.strict else budget.afresh())

    def _run(self, budget: Budget) -> BenchmarkResult:
        began = time.monotonic()
        self._deadline = began + budget.left()
        self._has_tried_loader = self.timeouts.empties_queues
        #: What one more pair would take.
        self._least_seconds = 0.0
        self._pairs: list[list[TimedWorker]] = []
        self._rounds: list[Round] = []
        starts: list[list[float]] = []
        mark = self.monitor.mark()
        action, is_extended = Action.CONTINUE, False
        while action is Action.CONTINUE:
            try:
                pair, orders = self._next_pair()
            except WorkerFailed as failure:
                if self.timeouts.learn_length(failure):
                    continue
                raise
            except OutOfTime:
                if self._pairs:
                    break
                raise
            starts.append(self._epoch_starts(pair))
            self._record(pair, orders, list(map(TimedWorker.per_step, pair, starts[-1])))
            found = stats.estimate(self._rounds, self.switches)
            # Beside a hog, one process of a pair can stall for as long as it lives.
            if self.monitor.busy_share(mark) > 2 * BUSY_SHARE and not is_hopeless(pair):
                found = replace(found, is_obvious=False)
            self.on_estimate(found)
            time_left = TimeLeft(
                self._deadline - time.monotonic(), self._least_seconds, is_extended
            )
            action = next_action(found, time_left, budget)
            if action is Action.EXTEND:
                self._deadline += extension_seconds(budget)
                action, is_extended = Action.CONTINUE, True
        if action is Action.STOP_AT_DEADLINE:
            final = stats.estimate(self._rounds, self.switches, is_final=True)
            found = replace(found, half_width=final.half_width)
        return self.sum_up(found, starts, began)

    def sum_up(
        self, found: stats.Estimate, starts: list[list[float]], began: float
    ) -> BenchmarkResult:
        references, candidates = zip(*self._pairs, strict=True)
        return BenchmarkResult(
            self._rounds,
            found,
            _figures(references, [start[0] for start in starts]),
            _figures(candidates, [start[1] for start in starts]),
            diverged=any(r.status.finite and not c.status.finite for r, c in self._pairs),
            seconds=time.monotonic() - began,
            phases_by_rank=[_phases_by_rank(references), _phases_by_rank(candidates)],
            # Switched, the first warm-up is the one that found every cache cold.
            statuses=candidates[0 if self.switches else -1].statuses,
            stack=candidates[-1].stack or candidates[-1].worker.stack,
            phase_savings=list(map(_phase_savings, self._pairs)),
        )

    @abc.abstractmethod
    def _next_pair(self) -> tuple[list[TimedWorker], list[bool]]:
        """Its sides with their turns, and for each round whether the candidate went first."""

    def _try_loader(self, candidate: TimedWorker, references: Sequence[TimedWorker]) -> None:
        """Once in a race, when the candidate looks faster. Its worker must still be there."""
        before = statistics.fmean(t.step_seconds for timed in references for t in timed.blocks)
        speedup = before / statistics.fmean(block.step_seconds for block in candidate.blocks)
        for timed, sign in ((candidate, 1), *((each, -1 / len(references)) for each in references)):
            speedup *= statistics.fmean(work or 1 for work in self.work_of([timed])[0]) ** sign
        if self._has_tried_loader or math.log(speedup) < stats.THRESHOLD:
            return
        if prefetch_bias.has_prefetch_bias(
            candidate, speedup, self._epoch_starts([candidate] * 2)[0]
        ):
            self.timeouts.empties_queues = True
            raise PrefetchBias
        self._has_tried_loader = True

    def _epoch_starts(self, pair: Sequence[TimedWorker]) -> list[float]:
        """Each side's loader start-up: from later epochs if both had one, else the first's."""
        first = not all(timed.epoch_start(first=False) for timed in pair)
        return [timed.epoch_start(first) or 0.0 for timed in pair]

    def work_of(self, pair: Sequence[TimedWorker]) -> list[list[float | None]]:
        """For each side and turn, what a step's time is to be divided by."""
        return [[None] * len(timed.blocks) for timed in pair]

    def _record(self, pair: list[TimedWorker], orders: list[bool], shares: list[float]) -> None:
        blocks = zip(orders, pair[0].blocks, pair[1].blocks, *self.work_of(pair), strict=False)
        self._rounds += (
            Round(
                pair=len(self._pairs),
                candidate_first=candidate_first,
                reference_ms=1000 * (reference.step_seconds + shares[0]),
                candidate_ms=1000 * (candidate.step_seconds + shares[1]),
                reference_steps=reference.steps,
                candidate_steps=candidate.steps,
                reference_work=before,
                candidate_work=after,
            )
            for candidate_first, reference, candidate, before, after in blocks
        )
        self._pairs.append(pair)

    def _play_round(
        self, pair: Sequence[TimedWorker], sizes: Sequence[BlockSize], orders: list[bool]
    ) -> None:
        """Adds to `orders` whether the candidate went first."""
        # Random, but balanced in each two rounds, so that going first favours neither.
        orders.append(not orders[-1] if len(orders) % 2 else random.random() < 0.5)
        for index in (1, 0) if orders[-1] else (0, 1):
            pair[index].run_block(sizes[index], measured=True)
            self.monitor.after_block()
