"""What the commands share when they are given the user's own script."""

import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from perfadvisor.attach.duel import duel
from perfadvisor.attach.host import ScriptHost
from perfadvisor.attach.protection import strongest_protection
from perfadvisor.attach.staging import parse_command, stage, validate_command
from perfadvisor.cli.jobs.progress import Progress, duration
from perfadvisor.errors import BadInput
from perfadvisor.files import require_writable
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.cards import Card
from perfadvisor.measure.lab import Lab
from perfadvisor.measure.ladder_job import default_budget, explained, survey_or_explain
from perfadvisor.measure.scratch import Scratch
from perfadvisor.measure.worker import WorkerFailed
from perfadvisor.report import terminal
from perfadvisor.report.folder import Folder
from perfadvisor.report.outputs import Outputs
from perfadvisor.report.results import CompareResult
from perfadvisor.workload.config import SCRIPT_KEYS
from perfadvisor.workload.request import Request


def validate(request: Request, command: Sequence[str], outputs: Sequence[Path | None]) -> None:
    if command:
        for key in sorted(request.read().model_fields_set - SCRIPT_KEYS):
            given = "--" + key.replace("_", "-")
            raise BadInput(
                f"{given if given in request.flags() else f'the setting {key}'} is for the "
                "built-in workload. Give your script's flags after --."
            )
        validate_command(command)
    paths = list(filter(None, outputs))
    for number, path in enumerate(paths):
        require_writable(path, [*request.files, *paths[:number]])
        if path.exists() and str(path) in command:
            raise BadInput(f"writing {path} could overwrite your script. Give another name.")


def protected_scripts(
    commands: Sequence[list[str]], cards: Sequence[Card], scratch: Scratch, allow_unprotected: bool
) -> list[ScriptHost]:
    protection = strongest_protection(scratch)
    if protection.gap:
        notice = (
            "Measuring runs the script many times, and this system allows no overlay in a user "
            f"namespace. Instead, {protection.description}. Unprotected: {protection.gap}."
        )
        if not (allow_unprotected or (sys.stdin.isatty() and sys.stderr.isatty())):
            raise BadInput(f"{notice} To go on, add --allow-unprotected.")
        print(notice, file=sys.stderr)
        if not allow_unprotected:
            typer.confirm("Go on?", abort=True, err=True)
    staged = stage(scratch.new_folder(), cards)
    return [ScriptHost(command, staged, scratch.folder, protection) for command in commands]


def race_commands(
    baseline: str,
    candidate: str,
    seconds: float | None,
    timeout: float | None,
    allow_unprotected: bool,
) -> CompareResult:
    budget = Budget(seconds or 0, strict=seconds is not None)
    commands = [parse_command("--baseline", baseline), parse_command("--candidate", candidate)]
    for command in commands:
        validate_command(command)
    with Folder.create("compare", Outputs()) as folder, Scratch() as scratch:
        hosts = protected_scripts(commands, [], scratch, allow_unprotected)
        labs = [Lab(scratch, host, timeout) for host in hosts]
        surveys = []
        with Progress() as progress:
            for lab in labs:
                progress.activity("starting the commands")
                surveys.append(survey_or_explain(lab, [], budget, folder))
                header = lab.host.header(surveys[-1].statuses[0])
                del header["Baseline"]
                progress.console.print(terminal.labelled(list(header.items())), "")
            if not budget.strict:
                budget.seconds = max(default_budget(survey, [], 1) for survey in surveys)
            progress.console.print(f"This will take about {duration(max(0, budget.left()))} more.")
            progress.activity("measuring")
            labs[0].on_pair = progress.pair
            try:
                result = duel(labs, surveys, budget)
            except WorkerFailed as failure:
                raise explained(failure, "the commands", folder) from None
        folder.save(result)
        print(f"Saved to {folder.result_file}", file=sys.stderr)
    return result
