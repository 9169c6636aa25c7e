"""Measures throughput by the number of ranks. Each count is benchmarked against the smallest."""

import statistics
from collections.abc import Callable, Sequence

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.runner import Runner
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import WAITING, Status
from perfadvisor.results.base import Interval
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Figures
from perfadvisor.results.training import Scaling

SECONDS_PER_BENCHMARK = 30
_ONE = Interval(value=1, low=1, high=1)


def _scaled(interval: Interval, factor: float) -> Interval:
    return Interval(**{name: value * factor for name, value in interval})


def describe_waiting(row: Scaling, by_rank: Sequence[dict[str, float]]) -> None:
    """Fill in the row's all-reduce share and its slowest rank.

    The slowest rank is the one that works longest, apart from waiting. The others wait for it.
    """
    if len(by_rank) < 2:
        return
    totals = [sum(phases.values()) for phases in by_rank]
    waits = [phases.get(WAITING, 0.0) for phases in by_rank]
    working = [total - wait for total, wait in zip(totals, waits, strict=True)]
    row.all_reduce_share = sum(waits) / sum(totals)
    row.slowest_rank = working.index(max(working))
    row.slowest_rank_excess = max(working) / statistics.median(sorted(working)[:-1]) - 1


def _measured(row: Scaling, figures: Figures, by_rank: Sequence[dict[str, float]]) -> Scaling:
    """Return a copy of the row with its measured figures."""
    row = row.model_copy(update=figures.model_dump(include={"step_ms", "samples_per_second"}))
    describe_waiting(row, by_rank)
    return row


def measure_scaling(
    runner: Runner,
    first: Scaling,
    others: Sequence[tuple[Scaling, Target]],
    stack: Sequence[PluginInfo],
    budget: Budget,
    on_activity: Callable[[str], None],
) -> tuple[list[Scaling], list[Status]]:
    """Return the measured rows, and the statuses of the run with the most ranks.

    `first` is the row of the runner's own target, which all `others` are benchmarked against.
    """
    budget.unless_given(SECONDS_PER_BENCHMARK * len(others))
    rows: list[Scaling] = []
    statuses: list[Status] = []
    for done, (row, target) in enumerate(others):
        on_activity(f"{row.kind} scaling, {row.ranks} ranks")
        try:
            outcome = runner.benchmark_cross_process(
                stack, stack, budget.portion(len(others) - done), target
            )
        except OutOfTime:
            rows.append(row.model_copy(update={"note": "not measured: raise --budget"}))
            continue
        except WorkerFailed as failure:
            if not statuses:
                raise
            rows.append(row.model_copy(update={"note": f"failed: {failure}"}))
            continue
        # The deadline applies only after the first benchmark, without which there is no table.
        runner.timeouts.deadline = budget.deadline(0.0)
        statuses = max(statuses, outcome.statuses, key=len)
        if not any(other.kind == row.kind and other.speedup for other in rows):
            start = first.model_copy(update={"kind": row.kind, "speedup": _ONE, "efficiency": _ONE})
            rows.append(_measured(start, outcome.reference, outcome.phases_by_rank[0]))
        row = _measured(row, outcome.candidate, outcome.phases_by_rank[1])
        row.speedup = _scaled(outcome.estimate.interval, row.batch_size / first.batch_size)
        row.efficiency = _scaled(row.speedup, first.ranks / row.ranks)
        row.rounds = outcome.rounds
        rows.append(row)
    return rows, statuses
