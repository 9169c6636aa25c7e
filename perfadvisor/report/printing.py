"""Prints any kind of result in the terminal."""

from collections.abc import Callable
from typing import Any

from perfadvisor.report import advice_table, ladder_table, tables, terminal, train_tables
from perfadvisor.report.optimize_page import leads_with_the_answer, optimize_lines, search_lines
from perfadvisor.report.terminal import Lines, header, labelled, spaced
from perfadvisor.report.verify_table import verify_lines
from perfadvisor.results.advice import AdviseResult
from perfadvisor.results.base import Result
from perfadvisor.results.doctor import DoctorResult
from perfadvisor.results.timing import CompareResult

_BODIES: dict[str, Callable[[Any], Lines]] = {
    "ladder": ladder_table.ladder_lines,
    "search": search_lines,
    "optimize": optimize_lines,
    "advise": advice_table.advice_lines,
    "train": lambda result: spaced(labelled(train_tables.training_rows(result))),
    "check-resume": lambda result: spaced(labelled(train_tables.resume_rows(result))),
    "scale": train_tables.scaling_lines,
    "run": tables.run_lines,
    "compare": tables.comparison_lines,
    "verify": verify_lines,
    "doctor": tables.check_lines,
}


def lines(result: Result, with_header: bool = True) -> Lines:
    if with_header and isinstance(result, DoctorResult):
        yield tables.machine_table(result.machine)
    elif with_header and not (
        isinstance(result, AdviseResult | CompareResult) or leads_with_the_answer(result)
    ):
        yield header(result)
    yield from _BODIES[getattr(result, "kind", "")](result)


def print_result(result: Result, with_header: bool = True) -> None:
    terminal.show(lines(result, with_header))
    if not isinstance(result, CompareResult):  # A comparison's lines include its warnings.
        for warning in result.warnings:
            terminal.warn(warning)
