"""`perfadvisor compare`: compares two saved results, or benchmarks two commands."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.commands._job import Job
from perfadvisor.commands._nodes.joining import join
from perfadvisor.commands._progress.measuring import Display
from perfadvisor.commands._setup import discover_or_explain, explain_failure, protected_script
from perfadvisor.errors import Failure
from perfadvisor.measure.budget import suggest_budget_flag
from perfadvisor.measure.compare import compare_live, compare_saved
from perfadvisor.measure.ladder import forecast
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.stats import MIN_PAIRS
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.report import terminal
from perfadvisor.report.folder import ResultFolder
from perfadvisor.report.outputs import Outputs
from perfadvisor.report.printing import print_result
from perfadvisor.results.store import read_result
from perfadvisor.results.timing import CompareResult, LadderResult
from perfadvisor.script.staging import parse_command, validate_command

#: The single benchmark gets this many times as long as one in a ladder.
COMPARE_FACTOR = 2


def compare_files(job: Job, files: Sequence[Path], limit: float | None) -> None:
    job.outputs.require_writable(inputs=[*files, *(file / "result.json" for file in files)])
    old, new = map(read_result, files)
    # A single process has only an assumed interval, so then the point estimate decides.
    _conclude(job, compare_saved(old, new), limit, by_value=not isinstance(old, LadderResult))


def compare_commands(job: Job, baseline: str, candidate: str, limit: float | None) -> None:
    job.outputs.require_writable()
    commands = [parse_command("--baseline", baseline), parse_command("--candidate", candidate)]
    for command in commands:
        validate_command(command)
        job.outputs.refuse_named_in(command)
    join(job, "compare", *commands)
    with ResultFolder.create("compare", Outputs()) as folder, Scratch(job.nodes) as scratch:
        script = protected_script(job, [], scratch)
        targets = [dataclasses.replace(script, command=command) for command in commands]
        runners = [Runner(scratch, target, job.timeout) for target in targets]
        discoveries = []
        with Display() as display:
            for runner in runners:
                display.activity("starting the commands")
                discoveries.append(discover_or_explain(job, runner, [], folder, record=False))
                header = runner.target.header(discoveries[-1].statuses[0])
                display.console.print(terminal.labelled(header.items()), "")
            costs = [forecast.cross_process(discovery) for discovery in discoveries]
            allowed = COMPARE_FACTOR * max(cost.allowed for cost in costs)
            job.budget.unless_given(job.budget.spent() + allowed)
            needed = job.budget.spent() + MIN_PAIRS * max(cost.least for cost in costs)
            display.warn_if_short(
                job.budget,
                job.budget.spent() + max(cost.least for cost in costs),
                needed,
                discoveries[0].start_seconds,
            )
            display.announce(job.budget.left())
            display.activity("measuring")
            runners[0].on_pair = display.pair
            try:
                result = compare_live(runners, discoveries, job.budget)
            except OutOfTime:
                raise Failure(
                    "the budget ran out before anything was measured. "
                    f"Give {suggest_budget_flag(needed)}."
                ) from None
            except WorkerFailed as failure:
                raise explain_failure(failure, "the commands", folder, script) from None
        result.header["Network"] = script.network.describe()
        folder.save(result)
        folder.print_location()
    _conclude(job, result, limit, by_value=False)


def _conclude(job: Job, result: CompareResult, limit: float | None, by_value: bool) -> None:
    """Report the result, and fail if a rung broke or is more than `limit` percent slower.

    A slowdown within the noise only gives a warning, unless `by_value` is set.
    """
    print_result(result)
    job.outputs.write_json(result)
    job.outputs.write_pages(result)
    if limit is None:
        return
    failed = [f"{row.name} is now {row.verdict}" for row in result.rungs if row.broken]
    for row in result.rungs:
        if row.speedup and row.slowdown_percent > limit:
            finding = f"{row.name} is {row.slowdown_percent:.1f}% slower"
            if row.speedup.high < 1 or by_value:
                failed.append(f"{finding}, over the limit of {limit:g}%")
            else:
                print(f"Warning: {finding}, but within noise. Raise --budget.", file=sys.stderr)
    if failed:
        raise Failure(f"{'; '.join(failed)}.")
