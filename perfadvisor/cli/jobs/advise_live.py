"""The work behind `perfadvisor advise` on a script, or on the built-in workload."""

import sys
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.advisor.advice import Subject, advise_on
from perfadvisor.advisor.live import record_traces
from perfadvisor.advisor.reading import read_timelines
from perfadvisor.advisor.rules import rule_locations
from perfadvisor.cli.jobs.progress import Progress
from perfadvisor.cli.jobs.scripts import protected_scripts, validate
from perfadvisor.measure import cards
from perfadvisor.measure.catalog import read_catalog
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.host import Host
from perfadvisor.measure.ladder_job import explained
from perfadvisor.measure.scratch import Scratch
from perfadvisor.measure.worker import WorkerFailed
from perfadvisor.report.advice import AdviseResult
from perfadvisor.report.folder import Folder
from perfadvisor.report.outputs import Outputs
from perfadvisor.workload.cluster import require_no_launcher
from perfadvisor.workload.host import WorkloadHost
from perfadvisor.workload.request import Request


def advise_on_training(
    request: Request,
    command: list[str],
    names: Sequence[str] | None,
    plugins: Sequence[Path],
    allow_unprotected: bool,
    timeout: float | None,
    outputs: Outputs,
) -> AdviseResult:
    require_no_launcher("advise")
    validate(request, command, outputs.paths)
    rules = rule_locations(plugins)
    with Folder.create("advise", outputs) as folder, Scratch() as scratch:
        catalog = read_catalog(scratch, plugins, request.read().plugins)
        stack = cards.select_working(catalog.cards, names or [])
        usable = [card for card in catalog.cards if not card.error]
        host: Host
        if command:
            [host] = protected_scripts([command], usable, scratch, allow_unprotected)
        else:
            host = WorkloadHost.prepare(request.read(), catalog, scratch.folder)
        with Progress() as progress:
            progress.activity("warming up, and tracing a few steps")
            try:
                traces, ruled_out, statuses = record_traces(scratch, host, stack, usable, timeout)
            except WorkerFailed as failure:
                subject = host.settings().get("command", "the workload")
                raise explained(failure, subject, folder) from None
        ruled_out |= {card.name for card in usable if any(map(card.conflicts_with, stack))}
        files = [word for card in usable if card.is_file for word in ("--plugin", card.source)]
        arguments = [*files, *request.flags(), *["--"] * bool(command), *command]
        warnings: list[str] = []
        timelines = read_timelines([traces], warnings.append)
        labels = [card.label for card in stack]
        result = advise_on(timelines, rules, Subject(arguments, ruled_out, labels), warnings)
        result.environment = describe_environment(host, statuses, pinned=False)
        result.settings = {**host.settings(), **cards.describe_stack(stack)}
        result.header = {k: v for k, v in host.header(statuses[0]).items() if k != "Baseline"}
        folder.save(result)
        print(f"Saved to {folder.result_file}", file=sys.stderr)
    return result
