"""The work behind `perfadvisor doctor`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perfadvisor.cli.jobs.progress import Progress
from perfadvisor.measure import cards
from perfadvisor.measure.catalog import read_catalog
from perfadvisor.measure.contract import CLAUSES, Contract
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.machine import describe_machine
from perfadvisor.measure.scratch import Scratch
from perfadvisor.report import terminal
from perfadvisor.report.doctor_results import DoctorResult
from perfadvisor.report.folder import Folder
from perfadvisor.report.outputs import Outputs
from perfadvisor.report.tables import print_checks, print_machine
from perfadvisor.workload.cluster import require_no_launcher


def examine(
    names: Sequence[str],
    plugins: Sequence[Path],
    settings: Mapping[str, Mapping[str, Any]],
    full: bool,
    device: str,
    outputs: Outputs,
) -> None:
    require_no_launcher("doctor")
    with Folder.create("doctor", outputs) as folder, Scratch() as scratch:
        catalog = read_catalog(scratch, plugins, settings, fresh=True)
        chosen = catalog.cards
        if names and not cards.asks_for_all(names):
            chosen = cards.select(catalog.cards, names, allow_rivals=True)
        machine = describe_machine(catalog.facts)
        print_machine(terminal.console(), machine)  # first: it may explain a failure below
        with Progress() as progress:
            contract = Contract(scratch, catalog, device, progress.activity, folder.save_log)
            clauses = CLAUSES if full else CLAUSES[:2]
            checks = [check for clause in clauses for check in contract.check(chosen, clause)]
        assert contract.seen is not None
        result = DoctorResult(
            environment=describe_environment(*contract.seen, pinned=True),
            settings={"optimizations": [card.label for card in chosen], "full": full},
            ok=all(check.outcome != "failed" for check in checks),
            machine=machine,
            checks=checks,
        )
        folder.save(result)
    print_checks(terminal.console(), result)
