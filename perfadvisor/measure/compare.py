"""Compares two saved results, or two commands that take turns."""

import math
import statistics
from dataclasses import dataclass, replace

from perfadvisor.errors import BadInput
from perfadvisor.measure import stats
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.runner import Runner
from perfadvisor.results import timing
from perfadvisor.results.base import Result
from perfadvisor.results.timing import CompareResult, CompareRow, Difference, LadderResult
from perfadvisor.results.training import TrainResult

Timed = LadderResult | timing.RunResult | TrainResult
ONE_PROCESS = (
    "Each result is one process, so its interval is only an assumption; a gate uses the value."
)
DRIFT = (
    "These results were taken at different times. Machines drift, often by 10% or more, and the "
    "intervals do not show that."
)
#: A short last batch moves the mean batch by less than this; a changed batch size, by more.
SAME_BATCH = 0.05
_NOT_THE_TRAINING = ("asked", "budget", "no_measure")


@dataclass(frozen=True)
class _Timing:
    step_ms: float
    stack: tuple[str, ...]
    #: The mean step time of each process that ran this stack.
    processes: list[float]
    samples_per_second: float | None

    @property
    def half_width(self) -> float:
        return stats.half_width([math.log(ms) for ms in self.processes or [self.step_ms]])


def _timings(result: Timed) -> dict[str, _Timing]:
    if not isinstance(result, LadderResult):
        if result.step_ms is None:
            raise BadInput("a training of one step has no step time. Train for longer.")
        stack = tuple(result.settings.get("optimizations", ()))
        return {result.kind: _Timing(result.step_ms, stack, [], result.samples_per_second)}
    baseline, *rungs = result.rungs
    timings = {}
    if baseline.step_ms:
        raced = [rung.rounds for rung in rungs if not rung.on_top_of]
        raced += [result.total_rounds] if result.total_figures else []
        pairs = [pair for rounds in raced for pair in stats.by_pair(rounds)]
        means = [statistics.fmean(each.reference_ms for each in pair) for pair in pairs]
        timings[baseline.name] = _Timing(baseline.step_ms, (), means, baseline.samples_per_second)
    for rung in rungs:
        if rung.step_ms:
            pairs = stats.by_pair(rung.rounds)
            means = [statistics.fmean(each.candidate_ms for each in pair) for pair in pairs]
            timings[rung.name] = _Timing(
                rung.step_ms, tuple(rung.on_top_of), means, rung.samples_per_second
            )
    return timings


def batch_shift(old: _Timing | timing.Figures, new: _Timing | timing.Figures) -> float:
    """What to add to a log speedup, since a smaller batch shortens a step but not the training."""
    before, after = ((each.samples_per_second or 0) * (each.step_ms or 0) for each in (old, new))
    shift = math.log(after / before) if before > 0 and after > 0 else 0.0
    return shift if abs(shift) > SAME_BATCH else 0.0


def _row(name: str, old: _Timing | None, new: _Timing | None, same_kind: bool) -> CompareRow:
    row = CompareRow(
        name=name,
        baseline_ms=old.step_ms if old else None,
        candidate_ms=new.step_ms if new else None,
    )
    if old is None or new is None:
        row.note = f"measured only in the {'first' if old else 'second'}"
    elif old.stack != new.stack and same_kind:
        row.note = "not compared: it stands on other rungs in each"
    else:
        width, shift = math.hypot(old.half_width, new.half_width), batch_shift(old, new)
        speedup = math.log(old.step_ms / new.step_ms) + shift
        row.note = "the batches differ, so this is by samples per second" if shift else None
        row.speedup = stats.Estimate(speedup, width, 0).interval
        row.verdict = stats.verdict_of(speedup, width)
    return row


def differences(old: dict[str, object], new: dict[str, object]) -> list[Difference]:
    return [
        Difference(name=name, baseline=old.get(name), candidate=new.get(name))
        for name in {**old, **new}
        if old.get(name) != new.get(name) and name not in _NOT_THE_TRAINING
    ]


def _facts(result: Result, other: Result) -> dict[str, object]:
    """Of the same kind of training, a setting that only one has is from another release."""
    alike = ("command" in result.settings) == ("command" in other.settings)
    settings = {k: v for k, v in result.settings.items() if k in other.settings or not alike}
    return result.environment.model_dump() | settings


def compare_saved(old: Result, new: Result) -> CompareResult:
    if not (isinstance(old, Timed) and isinstance(new, Timed)):
        kind = getattr(new if isinstance(old, Timed) else old, "kind", None)
        raise BadInput(
            f"one is a result of the kind {kind!r}. Give two of ladder, search, run or train."
        )
    if old.kind != new.kind:
        raise BadInput(
            f"one is a result of {old.kind} and the other of {new.kind}. Give two alike."
        )
    before, after = _timings(old), _timings(new)
    ladders = isinstance(old, LadderResult)
    rows = [_row(name, before.get(name), after.get(name), ladders) for name in {**before, **after}]
    if isinstance(new, LadderResult):
        lost = {r.name: r for r in new.rungs if r.verdict in ("failed", "changes_results")}
        for row in rows:
            if (rung := lost.get(row.name)) and row.baseline_ms and not row.candidate_ms:
                row.broken, row.verdict, row.note = True, rung.verdict, rung.reason
    compared = [row for row in rows if row.speedup]
    if not compared:
        raise BadInput("the two results have no measured rung in common.")
    # The answer is the worst news, or else the highest rung that both have.
    slower = [row for row in compared if row.verdict == "slower"]
    headline = max(slower, key=lambda row: row.slowdown_percent, default=compared[-1])
    assert headline.speedup and headline.verdict
    return CompareResult(
        environment=new.environment,
        settings={"baseline_created": old.created, "candidate_created": new.created},
        verdict=headline.verdict,
        speedup=headline.speedup,
        decided_by=headline.name,
        rungs=rows,
        differences=differences(_facts(old, new), _facts(new, old)),
        warnings=[DRIFT] if ladders else [DRIFT, ONE_PROCESS],
    )


def compare_live(
    runners: list[Runner], discoveries: list[Discovery], budget: Budget
) -> CompareResult:
    baseline, candidate = runners
    baseline.share_limits(candidate)
    outcome = baseline.benchmark_cross_process([], [], budget, candidate.target)
    warnings = ["The two commands were timed; whether they learn the same was not checked."]
    found = outcome.estimate
    if shift := batch_shift(outcome.reference, outcome.candidate):
        found = replace(found, log_speedup=found.log_speedup + shift)
        warnings.append("The batches differ, so the speedup is that of samples per second.")
    row = CompareRow(
        name="step",
        baseline_ms=outcome.reference.step_ms,
        candidate_ms=outcome.candidate.step_ms,
        speedup=found.interval,
        verdict=found.verdict,
    )
    if found.verdict == "unclear":
        row.note = f"{found.why_unclear}; {budget.advice(outcome.seconds_to_settle)}"
    environments = [
        describe_environment(runner.target, discovery.statuses, pinned=True)
        for runner, discovery in zip(runners, discoveries, strict=True)
    ]
    old, new = (runner.target.settings()["command"] for runner in runners)
    return CompareResult(
        environment=environments[1],
        settings={"baseline": old, "candidate": new, "budget": round(budget.seconds)},
        header={"Baseline": old, "Candidate": new},
        verdict=found.verdict,
        speedup=found.interval,
        decided_by=row.name,
        rungs=[row],
        differences=differences(*(each.model_dump() for each in environments)),
        rounds=outcome.rounds,
        warnings=warnings + baseline.warnings(),
    )
