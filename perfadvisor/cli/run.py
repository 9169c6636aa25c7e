"""`perfadvisor run`."""

import sys
from typing import Annotated

from typer import Option

from perfadvisor.cli import options
from perfadvisor.errors import BadInput, Failure

DEFAULT_STEPS = {"cpu": 10, "cuda": 100}
DEFAULT_WARM_UP = {"cpu": 3, "cuda": 20}


def run(
    opt: options.Opt = None,
    plugin: options.PluginFiles = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Steps inside PROFILE. [default: 100, on a CPU 10]")
    ] = None,
    warm_up: Annotated[
        int | None, Option(metavar="N", help="Steps before PROFILE. [default: 20, on a CPU 3]")
    ] = None,
    sync_ranges: Annotated[
        bool, Option("--sync-ranges", help="Synchronise at both ends of each NVTX range (slower).")
    ] = False,
    op_ranges: Annotated[
        bool, Option("--op-ranges", help="Add torch's NVTX range for each operator (slower).")
    ] = False,
    gpus: options.Gpus = None,
    device: options.Device = None,
    model: options.Model = None,
    data: options.Data = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    seed: options.Seed = None,
    json_file: options.JsonFile = None,
) -> None:
    """Run one configuration briefly, with NVTX ranges for a profiler."""
    options.require_linux()
    options.require_positive("--steps", steps)
    if warm_up is not None and warm_up < 0:
        raise BadInput(f"--warm-up must be 0 or more, not {warm_up}.")
    from perfadvisor.files import require_writable
    from perfadvisor.measure import cards
    from perfadvisor.measure.catalog import read_catalog
    from perfadvisor.measure.run_job import run_briefly
    from perfadvisor.measure.scratch import Scratch
    from perfadvisor.measure.worker import Mode
    from perfadvisor.report import terminal
    from perfadvisor.report.store import Folder
    from perfadvisor.report.tables import print_run
    from perfadvisor.workload.config import Request
    from perfadvisor.workload.host import WorkloadHost

    request = Request(
        model=model,
        data=data,
        batch_size=batch_size,
        workers=workers,
        seed=seed,
        gpus=gpus,
        device=device and device.value,
    )
    request.validate_early()
    if json_file:
        require_writable(json_file)
    with Folder.create("run", json_file) as folder, Scratch() as scratch:
        catalog = read_catalog(scratch, plugin or [])
        chosen = cards.select(catalog.cards, options.split_names(opt))
        for card in chosen:
            if card.error:
                raise Failure(f"{card.name} ({card.source}) {card.error}")
        for card in catalog.cards:
            if card.is_file and all(card.location != each.location for each in chosen):
                print(f"{card.source} is not on: add --opt {card.name}", file=sys.stderr)
        host = WorkloadHost(request, catalog.gpus, catalog.cores, scratch.folder)
        mode = Mode(
            pin_allocator=False,
            alone=True,
            sync_ranges=sync_ranges,
            op_ranges=op_ranges,
            show_output=True,
        )
        on = host.placement.device
        warm_up = DEFAULT_WARM_UP[on] if warm_up is None else warm_up
        result = run_briefly(scratch, host, chosen, mode, steps or DEFAULT_STEPS[on], warm_up)
        print_run(terminal.console(), result)
        terminal.print_warnings(result)
        folder.save(result)
        print(f"Saved to {folder.result_file}", file=sys.stderr)
