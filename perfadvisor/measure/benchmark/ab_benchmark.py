"""The A/B benchmark: times a reference and a candidate in alternating blocks, in random order.

The reference is the stack that the candidate is compared with. Subclasses provide the workers,
`stats` computes the interval, and `stopping` decides when there are enough pairs.
"""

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

#: A stack that is this many times slower than the other gets blocks with fewer steps, once this
#: many blocks have shown it.
UNEQUAL_BLOCKS, UNEQUAL_AFTER = 2.5, 3


@dataclass
class BenchmarkResult:
    """The rounds of a benchmark, the speedup that they show, and each stack's figures."""

    rounds: list[Round]
    estimate: stats.Estimate
    reference: Figures
    candidate: Figures
    #: The candidate's weights went NaN or infinite while the reference's did not.
    diverged: bool = False
    seconds: float = 0.0
    #: For the reference and for the candidate: each rank's seconds in each phase.
    phases_by_rank: list[list[dict[str, float]]] = field(default_factory=list)
    #: The statuses of the candidate's ranks.
    statuses: list[Status] = field(default_factory=list)
    #: The candidate's plugins, in the order in which those statuses list them.
    stack: list[PluginInfo] = field(default_factory=list)
    #: For each pair, the milliseconds that the candidate saves in each phase of a step.
    phase_savings: list[dict[str, float]] = field(default_factory=list)

    @property
    def work_ratio(self) -> float | None:
        """The candidate's tokens or samples a step over the reference's, if those were compared."""
        before = sum(round_.reference_work or 0 for round_ in self.rounds)
        return (
            sum(round_.candidate_work or 0 for round_ in self.rounds) / before if before else None
        )

    @property
    def seconds_to_settle(self) -> float:
        """About how much longer the benchmark would have needed to get a clear verdict."""
        return (stats.pairs_to_settle(self.estimate) / self.estimate.pairs - 1) * self.seconds


def _figures(timed_workers: Sequence[TimedWorker], epoch_starts: Sequence[float]) -> Figures:
    """Average one stack's workers, each of which has its epoch start spread over its steps."""
    phases: dict[str, float] = defaultdict(float)
    step_seconds = 0.0
    for worker, start in zip(timed_workers, epoch_starts, strict=True):
        share = worker.per_step(start)
        step_seconds += (
            statistics.fmean(block.step_seconds for block in worker.blocks) + share
        ) / len(timed_workers)
        for block in worker.blocks:
            for phase, seconds in block.phases.items():
                phases[phase] += (
                    1000 * seconds / block.steps / len(worker.blocks) / len(timed_workers)
                )
        if share:
            phases[EPOCH_START] += 1000 * share / len(timed_workers)
    blocks = [block for worker in timed_workers for block in worker.blocks]
    steps = sum(block.steps for block in blocks)
    scripts = [worker.status.script for worker in timed_workers]
    return Figures(
        step_ms=1000 * step_seconds,
        samples_per_second=sum(block.samples for block in blocks) / steps / step_seconds or None,
        tokens_per_second=sum(block.tokens for block in blocks) / steps / step_seconds or None,
        phases_ms=phases,
        peak_memory_bytes=max(
            status.memory_bytes for worker in timed_workers for status in worker.statuses
        ),
        page_faults_per_step=sum(block.page_faults for block in blocks) / steps,
        warm_up_seconds=max(worker.warm_up_seconds for worker in timed_workers),
        start_seconds=min((script.start_seconds for script in scripts if script), default=None),
        epoch_start_ms=1000 * statistics.fmean(epoch_starts) or None,
        precision=timed_workers[0].status.precision,
    )


def _phase_savings(pair: Sequence[TimedWorker]) -> dict[str, float]:
    before, after = (_figures([worker], [0.0]).phases_ms or {} for worker in pair)
    return {name: ms - after.get(name, 0.0) for name, ms in before.items()}


def _phases_by_rank(timed_workers: Sequence[TimedWorker]) -> list[dict[str, float]]:
    sums: list[dict[str, float]] = [defaultdict(float) for _ in timed_workers[0].statuses]
    for block in (block for worker in timed_workers for block in worker.blocks):
        for total, phases in zip(sums, block.phases_by_rank, strict=True):
            for phase, seconds in phases.items():
                total[phase] += seconds
    return sums


def block_sizes(
    pair: Sequence[TimedWorker], in_one_process: bool = False, rounds: Sequence[Round] = ()
) -> list[BlockSize]:
    """Return each worker's block size. They match unless one has been far slower in every block.

    Equal blocks are safer: if one step in many does far more work, as with a rollout, shorter
    blocks would mostly miss it.
    """
    step_times = [
        [block.step_seconds for block in worker.warm_up[1:] or worker.warm_up] for worker in pair
    ]
    typical = [history[-1] for history in step_times]
    if rounds:
        step_times = [
            [round_.reference_ms / 1000 for round_ in rounds],
            [round_.candidate_ms / 1000 for round_ in rounds],
        ]
        typical = list(map(statistics.median, step_times))
    slower = step_times[typical.index(max(typical))]
    same_steps = len(slower) < UNEQUAL_AFTER or min(slower) < UNEQUAL_BLOCKS * min(typical)
    sizes = []
    for worker, seconds in zip(pair, typical, strict=True):
        loading = max(
            other.warm_up[-1].loader_share for other in (pair if same_steps else [worker])
        )
        status, step_seconds = worker.status, statistics.fmean(typical) if same_steps else seconds
        size = block_size_for(
            status.device, step_seconds, status.loader_workers, loading, in_one_process
        )
        if worker.timeouts.empties_queues and status.loader_workers:
            size = prefetch_bias.from_an_empty_queue(worker, seconds)
        sizes.append(worker.shortened(size))
    max_steps = max(size.steps for size in sizes)
    return [
        replace(size, steps=max_steps) if same_steps and max_steps % size.steps == 0 else size
        for size in sizes
    ]


def is_hopeless(pair: Sequence[TimedWorker]) -> bool:
    """Whether the candidate is so slow that another round would only waste the user's time."""
    best = min(block.step_seconds for block in (*pair[1].blocks, pair[1].warm_up[-1]))
    return best > max(1.0, 5 * max(block.step_seconds for block in pair[0].blocks))


class PrefetchBias(Exception):
    """The gain so far is prefetch bias. The benchmark restarts, and empties the loader's queue."""


@dataclass
class ABBenchmark(abc.ABC):
    """Times pairs of workers until the stopping rule is met."""

    timeouts: Timeouts
    monitor: Monitor
    on_estimate: Callable[[stats.Estimate], None]
    #: Whether one process runs both stacks.
    switches: ClassVar[bool] = False

    def run(self, budget: Budget) -> BenchmarkResult:
        """Run the benchmark. It may overrun a budget that is not strict, to get enough pairs."""
        try:
            return self._run(budget)
        except PrefetchBias:
            return self._run(budget if budget.strict else budget.afresh())

    def _run(self, budget: Budget) -> BenchmarkResult:
        began = time.monotonic()
        self._deadline = began + budget.left()
        self._has_checked_prefetch_bias = self.timeouts.empties_queues
        #: The least that one more pair would take.
        self._next_pair_seconds = 0.0
        self._pairs: list[list[TimedWorker]] = []
        self._rounds: list[Round] = []
        epoch_starts: list[list[float]] = []
        mark = self.monitor.mark()
        action, is_extended = Action.CONTINUE, False
        while action is Action.CONTINUE:
            try:
                pair, orders = self._next_pair()
            except WorkerFailed as failure:
                if self.timeouts.learn_step_limit(failure):
                    continue
                raise
            except OutOfTime:
                if self._pairs:
                    break
                raise
            epoch_starts.append(self._epoch_starts(pair))
            self._record(pair, orders, list(map(TimedWorker.per_step, pair, epoch_starts[-1])))
            estimate = stats.estimate(self._rounds, self.switches)
            # On a busy machine, one process of a pair can be slow for its whole life, which would
            # look like an obvious effect.
            if self.monitor.busy_share(mark) > 2 * BUSY_SHARE and not is_hopeless(pair):
                estimate = replace(estimate, is_obvious=False)
            self.on_estimate(estimate)
            time_left = TimeLeft(
                self._deadline - time.monotonic(), self._next_pair_seconds, is_extended
            )
            action = next_action(estimate, time_left, budget)
            if action is Action.EXTEND:
                self._deadline += extension_seconds(budget)
                action, is_extended = Action.CONTINUE, True
        if action is Action.STOP_AT_DEADLINE:
            final = stats.estimate(self._rounds, self.switches, is_final=True)
            estimate = replace(estimate, half_width=final.half_width)
        return self._summarize(estimate, epoch_starts, began)

    def _summarize(
        self, estimate: stats.Estimate, epoch_starts: list[list[float]], began: float
    ) -> BenchmarkResult:
        references, candidates = zip(*self._pairs, strict=True)
        return BenchmarkResult(
            self._rounds,
            estimate,
            _figures(references, [start[0] for start in epoch_starts]),
            _figures(candidates, [start[1] for start in epoch_starts]),
            diverged=any(r.status.finite and not c.status.finite for r, c in self._pairs),
            seconds=time.monotonic() - began,
            phases_by_rank=[_phases_by_rank(references), _phases_by_rank(candidates)],
            # In one process, only the first warm-up found every cache cold.
            statuses=candidates[0 if self.switches else -1].statuses,
            stack=candidates[-1].stack or candidates[-1].worker.stack,
            phase_savings=list(map(_phase_savings, self._pairs)),
        )

    @abc.abstractmethod
    def _next_pair(self) -> tuple[list[TimedWorker], list[bool]]:
        """Time one more pair.

        Returns its reference and candidate workers, and for each round whether the candidate went
        first.
        """

    def _check_prefetch_bias(
        self, candidate: TimedWorker, references: Sequence[TimedWorker]
    ) -> None:
        """Raise `PrefetchBias` if the candidate only looks faster because of the loader's queue.

        The test runs once in a benchmark, and needs the candidate's worker to be alive.
        """
        before = statistics.fmean(
            block.step_seconds for worker in references for block in worker.blocks
        )
        speedup = before / statistics.fmean(block.step_seconds for block in candidate.blocks)
        for worker, exponent in (
            (candidate, 1),
            *((reference, -1 / len(references)) for reference in references),
        ):
            speedup *= (
                statistics.fmean(work or 1 for work in self._work_per_step([worker])[0]) ** exponent
            )
        if self._has_checked_prefetch_bias or math.log(speedup) < stats.THRESHOLD:
            return
        if prefetch_bias.has_prefetch_bias(
            candidate, speedup, self._epoch_starts([candidate] * 2)[0]
        ):
            self.timeouts.empties_queues = True
            raise PrefetchBias
        self._has_checked_prefetch_bias = True

    def _epoch_starts(self, pair: Sequence[TimedWorker]) -> list[float]:
        """Return each loader's start-up time, from later epochs if both workers had any."""
        first = not all(worker.epoch_start(first=False) for worker in pair)
        return [worker.epoch_start(first) or 0.0 for worker in pair]

    def _work_per_step(self, pair: Sequence[TimedWorker]) -> list[list[float | None]]:
        """Return the tokens or samples a step in each worker's blocks, or None to compare steps."""
        return [[None] * len(worker.blocks) for worker in pair]

    def _record(self, pair: list[TimedWorker], orders: list[bool], shares: list[float]) -> None:
        """Store the pair's rounds. `shares` are each worker's epoch start per step."""
        blocks = zip(
            orders, pair[0].blocks, pair[1].blocks, *self._work_per_step(pair), strict=False
        )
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

    def _run_round(
        self, pair: Sequence[TimedWorker], sizes: Sequence[BlockSize], orders: list[bool]
    ) -> None:
        """Time one block of each worker. Append to `orders` whether the candidate went first."""
        # The order is random but balanced over every two rounds, so going first favours neither.
        orders.append(not orders[-1] if len(orders) % 2 else random.random() < 0.5)
        for index in (1, 0) if orders[-1] else (0, 1):
            pair[index].run_block(sizes[index], measured=True)
            self.monitor.after_block()
