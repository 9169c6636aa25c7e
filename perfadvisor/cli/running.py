"""The work behind `perfadvisor run`."""

import sys
from pathlib import Path
from typing import Any

from perfadvisor.attach.host import ScriptHost, why_no_step
from perfadvisor.attach.real_run import run_script
from perfadvisor.attach.staging import stage
from perfadvisor.cli.scripts import validate
from perfadvisor.errors import Failure
from perfadvisor.measure import cards
from perfadvisor.measure.catalog import Catalog, read_catalog
from perfadvisor.measure.run_job import run_briefly
from perfadvisor.measure.scratch import Scratch
from perfadvisor.measure.worker import Mode
from perfadvisor.report import terminal
from perfadvisor.report.results import RunResult
from perfadvisor.report.store import Folder
from perfadvisor.report.tables import print_run
from perfadvisor.workload.config import Request
from perfadvisor.workload.host import WorkloadHost

DEFAULTS = {
    "cpu": {"steps": 10, "warm_up": 3},
    "cuda": {"steps": 100, "warm_up": 20},
    "script": {"warm_up": 3},
}


def _choose(catalog: Catalog, names: list[str]) -> list[cards.Card]:
    chosen = cards.select(catalog.cards, names)
    for card in chosen:
        if card.error:
            raise Failure(f"{card.name} ({card.source}) {card.error}")
    for card in catalog.cards:
        if card.is_file and all(card.location != each.location for each in chosen):
            print(f"{card.source} is not on: add --opt {card.name}", file=sys.stderr)
    return chosen


def _completed(profiling: dict[str, Any], kind: str) -> dict[str, Any]:
    return {name: DEFAULTS[kind].get(name) if v is None else v for name, v in profiling.items()}


def run_configuration(
    request: Request,
    command: list[str],
    names: list[str],
    plugins: list[Path],
    profiling: dict[str, Any],
    json_file: Path | None,
) -> None:
    validate(request, command, [json_file])
    code = 0
    result: RunResult | None
    with Folder.create("run", json_file) as folder, Scratch() as scratch:
        catalog = read_catalog(scratch, plugins)
        chosen = _choose(catalog, names)
        if command:
            script = ScriptHost(command, stage(scratch.new_folder(), chosen), scratch.folder, None)
            own = scratch.new_folder()
            code, result = run_script(script, chosen, own, _completed(profiling, "script"))
            if code == 0 and not any(own.glob("summary-*")):
                print(f"perfadvisor: nothing was applied, as {why_no_step(own)}.", file=sys.stderr)
        else:
            host = WorkloadHost(request, catalog.gpus, catalog.cores, scratch.folder)
            given = _completed(profiling, host.placement.device)
            steps, warm_up = given.pop("steps"), given.pop("warm_up")
            mode = Mode(pin_allocator=False, alone=True, show_output=True, **given)
            result = run_briefly(scratch, host, chosen, mode, steps, warm_up)
            print_run(terminal.console(), result)
            terminal.print_warnings(result)
        if result:
            folder.save(result)
            print(f"Saved to {folder.result_file}", file=sys.stderr)
    sys.exit(code if code >= 0 else 128 - code)
