"""`perfadvisor compare`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from perfadvisor.cli import options
from perfadvisor.cli.shared_flags import with_shared_flags
from perfadvisor.errors import BadInput, Failure

if TYPE_CHECKING:
    from perfadvisor.report.outputs import Outputs


@with_shared_flags(needs_linux=False)
def compare(
    outputs: "Outputs",
    files: Annotated[
        list[Path] | None, Argument(metavar="BASELINE.json CANDIDATE.json", show_default=False)
    ] = None,
    fail_if_slower: Annotated[
        str | None,
        Option(metavar="PERCENT", help="Exit 1 if a step is shown slower, by more than this."),
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar='"COMMAND"', help="Race this command...")
    ] = None,
    candidate: Annotated[
        str | None, Option(metavar='"COMMAND"', help="...against this one.")
    ] = None,
    budget: options.BudgetSeconds = None,
    allow_unprotected: options.AllowUnprotected = False,
    timeout: options.Timeout = None,
) -> None:
    """Compare two saved results, or race two commands."""
    from perfadvisor.measure.saved import ONE_PROCESS, compare_saved
    from perfadvisor.report import terminal
    from perfadvisor.report.store import read_result
    from perfadvisor.report.tables import print_comparison

    limit = None if fail_if_slower is None else _percent(fail_if_slower)
    options.require_positive("--budget", budget)
    options.require_positive("--timeout", timeout)
    outputs.require_writable(inputs=files or [])
    if baseline is not None and candidate is not None and not files:
        options.require_linux()
        from perfadvisor.cli.jobs.scripts import race_commands

        result = race_commands(baseline, candidate, budget, timeout, allow_unprotected)
    elif files and len(files) == 2 and baseline is None and candidate is None:
        result = compare_saved(read_result(files[0]), read_result(files[1]))
    else:
        raise BadInput('give two result files, or both --baseline "CMD" and --candidate "CMD".')
    print_comparison(terminal.console(), result)
    outputs.write_json(result)
    outputs.write_pages(result)
    if limit is None:
        return
    failed = [f"{row.name} is now {row.verdict}" for row in result.rungs if row.broken]
    for row in result.rungs:
        if row.speedup and row.slowdown_percent > limit:
            finding = f"{row.name} is {row.slowdown_percent:.1f}% slower"
            if row.speedup.high < 1 or ONE_PROCESS in result.warnings:
                failed.append(f"{finding}, over the limit of {limit:g}%")
            else:
                print(f"Warning: {finding}, but within noise. Raise --budget.", file=sys.stderr)
    if failed:
        raise Failure(f"{'; '.join(failed)}.")


def _percent(given: str) -> float:
    try:
        percent = float(given.removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent < float("inf"):
        raise BadInput(f"--fail-if-slower takes a percentage such as 5, not {given!r}.")
    return percent
