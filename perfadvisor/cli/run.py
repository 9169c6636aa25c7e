"""`perfadvisor run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from perfadvisor.cli import options
from perfadvisor.cli.shared_flags import with_shared_flags
from perfadvisor.errors import BadInput

if TYPE_CHECKING:
    from perfadvisor.report.outputs import Outputs
    from perfadvisor.workload.request import Request


@with_shared_flags()
def run(
    request: "Request",
    outputs: "Outputs",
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
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write a PyTorch profiler trace of PROFILE.")
    ] = None,
    local_rank: options.LocalRank = None,
) -> None:
    """Run one configuration, with NVTX ranges.

    The built-in workload runs briefly. A COMMAND runs to its end, and writes its files as usual.
    """
    options.require_positive("--steps", steps)
    if warm_up is not None and warm_up < 0:
        raise BadInput(f"--warm-up must be 0 or more, not {warm_up}.")
    if trace and op_ranges:
        raise BadInput("--trace and --op-ranges both need torch's profiler. Choose one.")
    from perfadvisor.cli.jobs.run import run_configuration

    profiling = {
        "steps": steps,
        "warm_up": warm_up,
        "sync_ranges": sync_ranges,
        "op_ranges": op_ranges,
    }
    names = options.optimizations(opt, request.read())
    run_configuration(request, command or [], names, plugin or [], profiling, outputs, trace)
