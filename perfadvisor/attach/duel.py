"""`perfadvisor compare --baseline CMD --candidate CMD`: two commands, taking turns."""

from perfadvisor.measure import stats
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.lab import Lab, Survey
from perfadvisor.measure.saved import batch_shift, differences
from perfadvisor.report.results import CompareResult, CompareRow


def duel(labs: list[Lab], surveys: list[Survey], budget: Budget) -> CompareResult:
    baseline, candidate = labs
    baseline.share_limits(candidate)
    outcome = baseline.race([], [], budget.left(), budget.strict, candidate.host)
    warnings = ["The two commands were timed; whether they learn the same was not checked."]
    found = outcome.estimate
    if shift := batch_shift(outcome.reference, outcome.candidate):
        found = stats.Estimate(found.log_speedup + shift, found.half_width, found.pairs)
        warnings.append("The batches differ, so the speedup is that of samples per second.")
    row = CompareRow(
        name="step",
        baseline_ms=outcome.reference.step_ms,
        candidate_ms=outcome.candidate.step_ms,
        speedup=found.interval,
        verdict=found.verdict,
    )
    if found.verdict == "unclear":
        row.note = f"about --budget {budget.that_would_settle(outcome, 1)} would settle it"
    environments = [
        describe_environment(lab.host, survey.statuses, pinned=True)
        for lab, survey in zip(labs, surveys, strict=True)
    ]
    commands = [lab.host.settings()["command"] for lab in labs]
    return CompareResult(
        environment=environments[1],
        settings={
            "baseline": commands[0],
            "candidate": commands[1],
            "budget": round(budget.seconds),
        },
        header={"Baseline": commands[0], "Candidate": commands[1]},
        verdict=found.verdict,
        speedup=found.interval,
        decided_by=row.name,
        rungs=[row],
        differences=differences(*(each.model_dump() for each in environments)),
        rounds=outcome.rounds,
        warnings=warnings + baseline.warnings(),
    )
