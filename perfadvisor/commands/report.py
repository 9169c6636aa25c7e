"""`perfadvisor report`: shows a saved result, or writes it as HTML or Markdown."""

from pathlib import Path

from perfadvisor.report.outputs import Outputs
from perfadvisor.report.printing import print_result
from perfadvisor.results.store import read_result


def report(file: Path, outputs: Outputs) -> None:
    outputs.refuse_overwriting([file, file / "result.json"])
    outputs.require_writable()
    result = read_result(file)
    if outputs.paths:
        outputs.write_pages(result)
    else:
        print_result(result)
