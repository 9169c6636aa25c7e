"""Compares two saved results, or benchmarks two commands against each other."""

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
    "Each result comes from one process, so the interval is assumed, not measured. "
    "A regression gate uses the speedup itself."
)
DRIFT = (
    "These results were taken at different times. Machines drift, often by 10% or more, and the "
    "intervals do not show that."
)
#: A smaller change of the mean batch size may be only a short last batch, and is ignored.
SAME_BATCH = 0.05
#: These settings do not affect the training, so they are not listed as differences.
_IGNORED_SETTINGS = ("asked", "budget", "no_measure")


@dataclass(frozen=True)
class _Timing:
    """The step time of one rung, or of a whole run, in a saved result."""

    step_ms: float
    stack: tuple[str, ...]
    #: The mean step time of each process that ran this stack.
    processes: list[float]
    samples_per_second: float | None

    @property
    def half_width(self) -> float:
        return stats.half_width([math.log(ms) for ms in self.processes or [self.step_ms]])


def _timings(result: Timed) -> dict[str, _Timing]:
    """Return the result's timings by rung name or, for a single run, under its kind."""
    if not isinstance(result, LadderResult):
        if result.step_ms is None:
            raise BadInput("a training of one step has no step time. Train for longer.")
        stack = tuple(result.settings.get("optimizations", ()))
        return {result.kind: _Timing(result.step_ms, stack, [], result.samples_per_second)}
    baseline, *rungs = result.rungs
    timings = {}
    if baseline.step_ms:
        baseline_rounds = [rung.rounds for rung in rungs if not rung.on_top_of]
        baseline_rounds += [result.total_rounds] if result.total_figures else []
        pairs = [pair for rounds in baseline_rounds for pair in stats.by_pair(rounds)]
        means = [statistics.fmean(round_.reference_ms for round_ in pair) for pair in pairs]
        timings[baseline.name] = _Timing(baseline.step_ms, (), means, baseline.samples_per_second)
    for rung in rungs:
        if rung.step_ms:
            pairs = stats.by_pair(rung.rounds)
            means = [statistics.fmean(round_.candidate_ms for round_ in pair) for pair in pairs]
            timings[rung.name] = _Timing(
                rung.step_ms, tuple(rung.on_top_of), means, rung.samples_per_second
            )
    return timings


def batch_shift(old: _Timing | timing.Figures, new: _Timing | timing.Figures) -> float:
    """Return what to add to a log speedup to correct for a change of batch size.

    A smaller batch shortens a step, but not the training.
    """
    before = (old.samples_per_second or 0) * (old.step_ms or 0)
    after = (new.samples_per_second or 0) * (new.step_ms or 0)
    shift = math.log(after / before) if before > 0 and after > 0 else 0.0
    return shift if abs(shift) > SAME_BATCH else 0.0


def _row(name: str, old: _Timing | None, new: _Timing | None, are_ladders: bool) -> CompareRow:
    row = CompareRow(
        name=name,
        baseline_ms=old.step_ms if old else None,
        candidate_ms=new.step_ms if new else None,
    )
    if old is None or new is None:
        row.note = f"measured only in the {'first' if old else 'second'}"
    elif old.stack != new.stack and are_ladders:
        row.note = "not compared: the rungs below it differ between the two results"
    else:
        width, shift = math.hypot(old.half_width, new.half_width), batch_shift(old, new)
        speedup = math.log(old.step_ms / new.step_ms) + shift
        row.note = "the batch sizes differ, so this compares samples per second" if shift else None
        row.speedup = stats.Estimate(speedup, width, 0).interval
        row.verdict = stats.verdict_of(speedup, width)
    return row


def differences(old: dict[str, object], new: dict[str, object]) -> list[Difference]:
    return [
        Difference(name=name, baseline=old.get(name), candidate=new.get(name))
        for name in {**old, **new}
        if old.get(name) != new.get(name) and name not in _IGNORED_SETTINGS
    ]


def _facts(result: Result, other: Result) -> dict[str, object]:
    """Return the environment and settings of `result` that can be compared with `other`.

    If both are scripts, or neither is, a setting that `other` lacks is left out: it only shows that
    the two were saved by different releases.
    """
    same_kind = ("command" in result.settings) == ("command" in other.settings)
    settings = {
        name: value
        for name, value in result.settings.items()
        if name in other.settings or not same_kind
    }
    return result.environment.model_dump() | settings


def compare_saved(old: Result, new: Result) -> CompareResult:
    if not (isinstance(old, Timed) and isinstance(new, Timed)):
        kind = getattr(new if isinstance(old, Timed) else old, "kind", None)
        raise BadInput(
            f"one is a result of the kind {kind!r}, which cannot be compared. "
            "Give two results of ladder, search, run or train."
        )
    if old.kind != new.kind:
        raise BadInput(
            f"one is a result of {old.kind} and the other of {new.kind}. Give two of the same kind."
        )
    before, after = _timings(old), _timings(new)
    are_ladders = isinstance(old, LadderResult)
    rows = [
        _row(name, before.get(name), after.get(name), are_ladders) for name in {**before, **after}
    ]
    if isinstance(new, LadderResult):
        broken_rungs = {
            rung.name: rung for rung in new.rungs if rung.verdict in ("failed", "changes_results")
        }
        for row in rows:
            if (rung := broken_rungs.get(row.name)) and row.baseline_ms and not row.candidate_ms:
                row.broken, row.verdict, row.note = True, rung.verdict, rung.reason
    compared = [row for row in rows if row.speedup]
    if not compared:
        raise BadInput("the two results have no measured rung in common.")
    # The overall verdict is that of the largest slowdown or, with none, of the highest rung that
    # both results have.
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
        warnings=[DRIFT] if are_ladders else [DRIFT, ONE_PROCESS],
    )


def compare_live(
    runners: list[Runner], discoveries: list[Discovery], budget: Budget
) -> CompareResult:
    """Benchmark the second runner's command against the first's, in fresh processes."""
    baseline, candidate = runners
    baseline.share_limits(candidate)
    outcome = baseline.benchmark_cross_process([], [], budget, candidate.target)
    warnings = ["The two commands were timed; whether they learn the same was not checked."]
    estimate = outcome.estimate
    if shift := batch_shift(outcome.reference, outcome.candidate):
        estimate = replace(estimate, log_speedup=estimate.log_speedup + shift)
        warnings.append("The batches differ, so the speedup is that of samples per second.")
    row = CompareRow(
        name="step",
        baseline_ms=outcome.reference.step_ms,
        candidate_ms=outcome.candidate.step_ms,
        speedup=estimate.interval,
        verdict=estimate.verdict,
    )
    if estimate.verdict == "unclear":
        row.note = f"{estimate.why_unclear}; {budget.advice(outcome.seconds_to_settle)}"
    environments = [
        describe_environment(runner.target, discovery.statuses, pinned=True)
        for runner, discovery in zip(runners, discoveries, strict=True)
    ]
    old, new = (runner.target.settings()["command"] for runner in runners)
    return CompareResult(
        environment=environments[1],
        settings={"baseline": old, "candidate": new, "budget": round(budget.seconds)},
        header={"Baseline": old, "Candidate": new},
        verdict=estimate.verdict,
        speedup=estimate.interval,
        decided_by=row.name,
        rungs=[row],
        differences=differences(*(environment.model_dump() for environment in environments)),
        rounds=outcome.rounds,
        warnings=warnings + baseline.warnings(),
    )
