"""`perfadvisor ladder`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from perfadvisor.cli import options


def ladder(
    command: options.Command = None,
    opt: options.Opt = None,
    plugin: options.PluginFiles = None,
    keep_all: Annotated[
        bool, Option("--keep-all", help="Keep slower rungs too, for a strictly cumulative table.")
    ] = False,
    budget: options.BudgetSeconds = None,
    resume: Annotated[bool, Option("--resume", help="Go on with an interrupted ladder.")] = False,
    one_at_a_time: Annotated[
        bool, Option("--one-at-a-time", help="Alternate whole runs: half the memory, more noise.")
    ] = False,
    patch: Annotated[
        Path | None, Option(metavar="FILE", help="Write the edits to a script as a unified diff.")
    ] = None,
    allow_unprotected: options.AllowUnprotected = False,
    timeout: options.Timeout = None,
    gpus: options.Gpus = None,
    device: options.Device = None,
    model: options.Model = None,
    data: options.Data = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    seed: options.Seed = None,
    json_file: options.JsonFile = None,
) -> None:
    """Measure optimizations one on top of another."""
    began = time.monotonic()
    options.require_linux()
    options.require_positive("--budget", budget)
    options.require_positive("--timeout", timeout)
    from perfadvisor.cli.climbing import Asked, climb
    from perfadvisor.measure.ladder import Budget
    from perfadvisor.workload.config import Request

    request = Request(
        model=model,
        data=data,
        batch_size=batch_size,
        workers=workers,
        seed=seed,
        gpus=gpus,
        device=device and device.value,
    )
    asked = Asked(
        workload=request,
        opt=None if opt is None else options.split_names(opt),
        plugins=plugin or [],
        keep_all=keep_all,
        command=command or [],
        patch=patch,
    )
    clock = Budget(budget or 0, strict=budget is not None, began=began)
    climb(asked, clock, resume, one_at_a_time, timeout, json_file, allow_unprotected)
