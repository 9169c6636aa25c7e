"""`perfadvisor compare`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from perfadvisor.cli import options
from perfadvisor.errors import BadInput, Failure


def compare(
    files: Annotated[
        list[Path] | None, Argument(metavar="BASELINE.json CANDIDATE.json", show_default=False)
    ] = None,
    fail_if_slower: Annotated[
        str | None,
        Option(metavar="PERCENT", help="Exit 1 if a step is shown slower, by more than this."),
    ] = None,
    json_file: options.JsonFile = None,
) -> None:
    """Compare two saved results, rung by rung."""
    from perfadvisor.files import require_writable, write_atomically
    from perfadvisor.measure.saved import compare_saved
    from perfadvisor.report import terminal
    from perfadvisor.report.store import read_result
    from perfadvisor.report.tables import print_comparison

    limit = None if fail_if_slower is None else _percent(fail_if_slower)
    if json_file:
        require_writable(json_file)
    if len(files or []) != 2 or not files:
        raise BadInput("give two result files: perfadvisor compare BASELINE.json CANDIDATE.json")
    if json_file and json_file.resolve() in map(Path.resolve, files):
        raise BadInput(f"--json {json_file} would overwrite a result. Give another name.")
    result = compare_saved(read_result(files[0]), read_result(files[1]))
    print_comparison(terminal.console(), result)
    if json_file:
        write_atomically(json_file, result.to_json())
    if limit is None:
        return
    failed = []
    for row in result.rungs:
        if row.speedup and row.slowdown_percent > limit:
            finding = f"{row.name} is {row.slowdown_percent:.1f}% slower"
            if row.speedup.high < 1:
                failed.append(finding)
            else:
                print(f"Warning: {finding}, but within noise. Measure for longer.", file=sys.stderr)
    if failed:
        raise Failure(f"{'; '.join(failed)}: over the limit of {limit:g}%.")


def _percent(given: str) -> float:
    try:
        percent = float(given.removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent < float("inf"):
        raise BadInput(f"--fail-if-slower takes a percentage such as 5, not {given!r}.")
    return percent
