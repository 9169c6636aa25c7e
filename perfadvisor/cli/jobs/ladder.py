"""The work behind `perfadvisor ladder` and `perfadvisor search`."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from perfadvisor.cli.jobs.progress import Progress
from perfadvisor.cli.jobs.scripts import protected_scripts, validate
from perfadvisor.cli.jobs.winner import write_winner
from perfadvisor.errors import BadInput
from perfadvisor.measure import cards
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.catalog import Catalog, read_catalog
from perfadvisor.measure.host import Host
from perfadvisor.measure.lab import Lab
from perfadvisor.measure.ladder_job import LadderJob
from perfadvisor.measure.scratch import Scratch
from perfadvisor.report import terminal
from perfadvisor.report.folder import Folder
from perfadvisor.report.ladder_table import print_ladder
from perfadvisor.report.outputs import Outputs
from perfadvisor.report.results import LadderResult, SearchResult
from perfadvisor.report.store import interrupted_ladders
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


@dataclass(frozen=True)
class Manner:
    """How to measure, and where to write. A resumed ladder may differ in these."""

    one_at_a_time: bool = False
    timeout: float | None = None
    allow_unprotected: bool = False
    outputs: Outputs = field(default_factory=Outputs)
    resume: bool = False
    search: bool = False
    #: For a search's winner.
    config: Path | None = None


def _select(catalog: Catalog, asked: Asked, search: bool) -> list[cards.Card]:
    if asked.opt is None:
        return cards.select_defaults(catalog.cards, "script" if asked.command else "workload")
    if cards.asks_for_all(asked.opt) and not cards.namesakes(catalog.cards, "all"):
        return cards.select_all(catalog.cards, asked.opt)
    return cards.select(catalog.cards, asked.opt, allow_rivals=asked.each or search)


def _prepare(
    asked: Asked, manner: Manner, scratch: Scratch, folder: Folder, progress: Progress
) -> LadderJob:
    catalog = read_catalog(scratch, asked.plugins, asked.workload.read().plugins)
    chosen = _select(catalog, asked, manner.search)
    for card in chosen if manner.search else ():
        if card.goal == "memory":
            raise BadInput(f"search looks for speed. To judge {card.name} by memory, use ladder.")
    others = [c for c in catalog.cards if asked.opt is None and c not in chosen and not c.error]
    host: Host
    if asked.command:
        staged = [*chosen, *others]
        [host] = protected_scripts([asked.command], staged, scratch, manner.allow_unprotected)
    else:
        host = WorkloadHost.prepare(asked.workload.read(), catalog, scratch.folder)
    same_training = [*asked.workload.flags(), *["--"] * bool(asked.command), *asked.command]
    lab = Lab(scratch, host, manner.timeout, manner.one_at_a_time)
    lab.on_pair, lab.on_notice = progress.pair, progress.notice
    stored = asked.model_dump(mode="json")
    job = LadderJob(lab, chosen, folder, progress, stored, same_training, asked.patch)
    job.keep_all, job.each, job.search, job.others = (
        asked.keep_all,
        asked.each,
        manner.search,
        others,
    )
    return job


def climb(asked: Asked, budget: Budget, manner: Manner) -> None:
    kind = "search" if manner.search else "ladder"
    require_no_launcher(kind)
    validate(asked.workload, asked.command, [*manner.outputs.paths, asked.patch, manner.config])
    if asked.patch and not asked.command:
        raise BadInput(
            f"--patch edits your own script. Name it: {kind} --patch FILE -- python train.py"
        )
    earlier = None
    if manner.resume:
        path, earlier, asked = _find_interrupted(asked)
        folder = Folder(path, manner.outputs)
    else:
        folder = Folder.create(kind, manner.outputs)
    progress = Progress()
    job = None
    try:
        with folder, Scratch() as scratch:
            job = _prepare(asked, manner, scratch, folder, progress)
            with progress:
                result = job.run(budget, earlier)
            if isinstance(result, SearchResult):
                paths = [folder.path / "winner.yaml", *filter(None, [manner.config])]
                write_winner(result, asked.workload.read(), job.winners, asked.command, paths)
                folder.save(result)
    finally:  # also after Ctrl-C, for the rungs finished so far
        if job and job.result:
            print_ladder(terminal.console(), job.result, with_header=not progress.shows_header)
            terminal.print_warnings(job.result)
            progress.console.print(f"Saved to {folder.result_file}", soft_wrap=True)
