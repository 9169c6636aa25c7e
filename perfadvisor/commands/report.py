"""`perfadvisor report`."""

from pathlib import Path

from perfadvisor.report import terminal
from perfadvisor.report.outputs import Outputs
from perfadvisor.report.printing import print_result
from perfadvisor.results.races import CompareResult
from perfadvisor.results.store import read_result


def report(file: Path, outputs: Outputs) -> None:
    outputs.refuse_overwriting([file, file / "result.json"])
    outputs.require_writable()
    result = read_result(file)
    if outputs.paths:
        outputs.write_pages(result)
    else:
        print_result(terminal.console(), result)
        if not isinstance(result, CompareResult):  # whose caveats are a part of its table
            terminal.print_warnings(result)
