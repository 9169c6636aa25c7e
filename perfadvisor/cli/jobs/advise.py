"""The work behind `perfadvisor advise TRACE...`."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.advisor.advice import Subject, advise_on
from perfadvisor.advisor.reading import read_timelines
from perfadvisor.advisor.rules import rule_locations
from perfadvisor.errors import BadInput
from perfadvisor.report import terminal
from perfadvisor.report.advice import AdviseResult
from perfadvisor.report.advice_table import print_advice
from perfadvisor.report.outputs import Outputs


def refuse_with_traces(words: Sequence[str]) -> None:
    if words:
        raise BadInput(f"{words[0]} is for a live profile. Give either that, or traces.")


def advise_on_files(
    traces: Sequence[Path], plugins: Sequence[Path], outputs: Outputs
) -> AdviseResult:
    if traces[0].suffix == ".py" or (not traces[0].exists() and shutil.which(traces[0])):
        raise BadInput(f"{traces[0]} is no trace. To profile a script: advise -- python train.py")
    outputs.require_writable(inputs=traces)
    warnings: list[str] = []
    timelines = read_timelines(traces, warnings.append)
    result = advise_on(timelines, rule_locations(plugins), Subject(), warnings)
    outputs.write_json(result)
    outputs.write_pages(result)
    return result


def show(result: AdviseResult) -> None:
    print_advice(terminal.console(), result)
    terminal.print_warnings(result)
