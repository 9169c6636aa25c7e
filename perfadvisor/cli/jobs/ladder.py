"""The work behind `perfadvisor ladder`: set up, resume, show progress, print."""

import contextlib
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from perfadvisor.cli.jobs.progress import Progress
from perfadvisor.cli.jobs.scripts import protected_scripts, validate
from perfadvisor.errors import BadInput
from perfadvisor.measure import cards
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.catalog import read_catalog
from perfadvisor.measure.host import Host
from perfadvisor.measure.lab import Lab
from perfadvisor.measure.ladder_job import LadderJob
from perfadvisor.measure.scratch import Scratch
from perfadvisor.report import terminal
from perfadvisor.report.ladder_table import print_ladder
from perfadvisor.report.results import LadderResult
from perfadvisor.report.store import Folder, interrupted_ladders
from perfadvisor.workload.cluster import require_no_launcher
from perfadvisor.workload.host import WorkloadHost
from perfadvisor.workload.request import Request


class Asked(BaseModel):
    """Everything on the command line that decides what is measured."""

    workload: Request = Request()
    opt: list[str] | None = None
    plugins: list[Path] = []
    keep_all: bool = False
    each: bool = False
    command: list[str] = []
    patch: Path | None = None
    folder: Path = Field(default_factory=Path.cwd)


def _find_interrupted(asked: Asked) -> tuple[Path, LadderResult, Asked]:
    """The newest with the same flags; with no flags, the newest that was started here."""
    for path, result in interrupted_ladders():
        with contextlib.suppress(ValidationError):
            earlier = Asked.model_validate(result.settings.get("asked"))
            if earlier == asked or (asked == Asked() and earlier.folder == asked.folder):
                return path, result, earlier
    raise BadInput(
        "no interrupted ladder was started in this folder with these flags. Give the same flags "
        "as before, or only --resume for the latest, or leave --resume out to start a new one."
    )


def climb(
    asked: Asked,
    budget: Budget,
    resume: bool,
    one_at_a_time: bool,
    timeout: float | None,
    json_file: Path | None,
    allow_unprotected: bool,
) -> None:
    require_no_launcher("ladder")
    validate(asked.workload, asked.command, [json_file, asked.patch])
    if asked.patch and not asked.command:
        raise BadInput(
            "--patch edits your own script. Name it: ladder --patch FILE -- python train.py"
        )
    earlier = None
    if resume:
        path, earlier, asked = _find_interrupted(asked)
        folder = Folder(path, json_file)
    else:
        folder = Folder.create("ladder", json_file)
    progress = Progress()
    job = None
    try:
        with folder, Scratch() as scratch:
            catalog = read_catalog(scratch, asked.plugins)
            if asked.opt is None:
                chosen = cards.select_defaults(
                    catalog.cards, "script" if asked.command else "workload"
                )
            else:
                chosen = cards.select(catalog.cards, asked.opt, allow_rivals=asked.each)
            host: Host
            if asked.command:
                [host] = protected_scripts([asked.command], chosen, scratch, allow_unprotected)
            else:
                host = WorkloadHost.prepare(asked.workload.read(), catalog, scratch.folder)
            same_training = ["--", *asked.command] if asked.command else asked.workload.flags()
            lab = Lab(scratch, host, timeout, one_at_a_time)
            lab.on_pair, lab.on_notice = progress.pair, progress.notice
            stored = asked.model_dump(mode="json")
            job = LadderJob(lab, chosen, folder, progress, stored, same_training, asked.patch)
            job.keep_all, job.each = asked.keep_all, asked.each
            with progress:
                job.run(budget, earlier)
    finally:  # also after Ctrl-C, for the rungs finished so far
        if job and job.result:
            print_ladder(terminal.console(), job.result, with_header=not progress.shows_header)
            terminal.print_warnings(job.result)
            progress.console.print(f"Saved to {folder.result_file}", soft_wrap=True)
