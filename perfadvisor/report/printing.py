"""Any result in the terminal."""

from rich.console import Console

from perfadvisor.report import advice_table, ladder_table, tables, train_tables
from perfadvisor.results.advice import AdviseResult
from perfadvisor.results.base import Result
from perfadvisor.results.doctor import DoctorResult
from perfadvisor.results.races import CompareResult, LadderResult, RunResult
from perfadvisor.results.training import ResumeResult, ScaleResult, TrainResult


def print_result(console: Console, result: Result) -> None:
    match result:
        case LadderResult():
            ladder_table.print_ladder(console, result)
        case AdviseResult():
            advice_table.print_advice(console, result)
        case TrainResult():
            train_tables.print_training(console, result)
        case ScaleResult():
            train_tables.print_scaling(console, result)
        case ResumeResult():
            train_tables.print_resume_check(console, result)
        case RunResult():
            tables.print_run(console, result)
        case CompareResult():
            tables.print_comparison(console, result)
        case DoctorResult():
            tables.print_machine(console, result.machine)
            tables.print_checks(console, result)
