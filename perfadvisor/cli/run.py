"""`perfadvisor run`."""

from typing import Annotated

from typer import Option

from perfadvisor.cli import options
from perfadvisor.errors import BadInput


def run(
    command: options.Command = None,
    opt: options.Opt = None,
    plugin: options.PluginFiles = None,
    steps: Annotated[
        int | None,
        Option(
            metavar="N", help="Steps inside PROFILE. [default: 100, on a CPU 10, in a script all]"
        ),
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
    """Run one configuration, with NVTX ranges.

    The built-in workload runs briefly. A COMMAND runs to its end, and writes its files as usual.
    """
    options.require_linux()
    options.require_positive("--steps", steps)
    if warm_up is not None and warm_up < 0:
        raise BadInput(f"--warm-up must be 0 or more, not {warm_up}.")
    from perfadvisor.cli.running import run_configuration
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
    profiling = {
        "steps": steps,
        "warm_up": warm_up,
        "sync_ranges": sync_ranges,
        "op_ranges": op_ranges,
    }
    run_configuration(
        request, command or [], options.split_names(opt), plugin or [], profiling, json_file
    )
