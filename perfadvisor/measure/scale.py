"""Throughput against the number of ranks: each count is raced against the smallest."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.cards import Card
from perfadvisor.measure.interference import Watch
from perfadvisor.measure.race import Outcome, Race
from perfadvisor.measure.scratch import Scratch
from perfadvisor.measure.side import Patience
from perfadvisor.measure.worker import Mode, Worker, WorkerFailed
from perfadvisor.report.base import Interval
from perfadvisor.report.results import Figures
from perfadvisor.report.train_results import Scaling, ScalingKind
from perfadvisor.worker.process import WAITING
from perfadvisor.workload.host import WorkloadHost

SECONDS_PER_RACE = 30
_ONE = Interval(value=1, low=1, high=1)


def _times(interval: Interval, factor: float) -> Interval:
    return Interval(**{name: value * factor for name, value in interval})


def _row(kind: ScalingKind, host: WorkloadHost, figures: Figures | None = None) -> Scaling:
    placement = host.placement
    shares = placement.ranks > 1 and placement.backend != "nccl"
    shared = "a GPU" if placement.gpus else "the CPU's cores"
    return Scaling(
        kind=kind,
        ranks=placement.ranks,
        batch_size=host.config.batch_size,
        is_scaling_result=not shares,
        note=f"not a scaling result: the ranks share {shared}" if shares else None,
        step_ms=figures.step_ms if figures else None,
        samples_per_second=figures.samples_per_second if figures else None,
    )


def describe_waiting(row: Scaling, by_rank: Sequence[dict[str, float]]) -> None:
    """The slowest rank is the one with the most work of its own; the others wait for it."""
    if len(by_rank) < 2:
        return
    totals = [sum(phases.values()) for phases in by_rank]
    waits = [phases.get(WAITING, 0.0) for phases in by_rank]
    own = [total - wait for total, wait in zip(totals, waits, strict=True)]
    row.all_reduce_share = sum(waits) / sum(totals)
    row.slowest_rank = own.index(max(own))
    row.slowest_rank_excess = max(own) / statistics.median(sorted(own)[:-1]) - 1


@dataclasses.dataclass
class Scale:
    scratch: Scratch
    cards: Sequence[Card]
    budget: Budget
    timeout: float | None
    on_activity: Callable[[str], None]
    on_pair: Callable[[int], None]
    watch: Watch = dataclasses.field(default_factory=Watch)

    def _race(self, first: WorkloadHost, other: WorkloadHost, seconds: float) -> Outcome:
        def race(one_at_a_time: bool) -> Outcome:
            return Race(
                lambda: Worker(self.scratch, first, self.cards, Mode()),
                lambda: Worker(self.scratch, other, self.cards, Mode()),
                Patience(self.timeout, slow_start=any(card.slow_start for card in self.cards)),
                self.watch,
                one_at_a_time,
                on_pair=self.on_pair,
            ).run(seconds, self.budget.strict)

        try:
            return race(one_at_a_time=False)
        except WorkerFailed as failure:
            if not failure.lacks_room:
                raise
        return race(one_at_a_time=True)

    def measure(
        self, first: WorkloadHost, others: Sequence[tuple[ScalingKind, WorkloadHost]]
    ) -> tuple[list[Scaling], Outcome]:
        """Also returns one of the races, for what it saw of the machine."""
        if not self.budget.strict:
            self.budget.seconds = SECONDS_PER_RACE * len(others)
        rows: list[Scaling] = []
        outcomes: list[Outcome] = []
        for done, (kind, host) in enumerate(others):
            ranks = host.placement.ranks
            self.on_activity(f"{kind} scaling, {ranks} ranks")
            try:
                outcome = self._race(first, host, self.budget.left() / (len(others) - done))
            except WorkerFailed as failure:
                if not outcomes:
                    raise
                rows.append(_row(kind, host).model_copy(update={"note": f"failed: {failure}"}))
                continue
            outcomes.append(outcome)
            if all(row.kind != kind or not row.speedup for row in rows):
                rows.append(_row(kind, first, outcome.reference))
                rows[-1].speedup = rows[-1].efficiency = _ONE
                describe_waiting(rows[-1], outcome.phases_by_rank[0])
            row = _row(kind, host, outcome.candidate)
            more_samples = host.config.batch_size / first.config.batch_size
            row.speedup = _times(outcome.estimate.interval, more_samples)
            row.efficiency = _times(row.speedup, first.placement.ranks / ranks)
            row.rounds = outcome.rounds
            describe_waiting(row, outcome.phases_by_rank[1])
            rows.append(row)
        return rows, max(outcomes, key=lambda each: len(each.statuses))
