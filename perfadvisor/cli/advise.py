"""`perfadvisor advise`."""

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from perfadvisor.cli import options
from perfadvisor.cli.shared_flags import with_shared_flags

if TYPE_CHECKING:
    from perfadvisor.report.outputs import Outputs
    from perfadvisor.workload.request import Request


@with_shared_flags(needs_linux=False)
def advise(
    request: "Request",
    outputs: "Outputs",
    given: Annotated[
        list[str] | None,
        Argument(
            metavar="[TRACE...] [-- COMMAND...]",
            help="PyTorch profiler traces, a folder of them, or an Nsight Systems report. "
            "Or a training to profile. [default: the built-in workload]",
        ),
    ] = None,
    opt: options.Opt = None,
    plugin: options.PluginFiles = None,
    allow_unprotected: options.AllowUnprotected = False,
    timeout: options.Timeout = None,
) -> None:
    """Say where the time goes, and what to try next."""
    options.require_positive("--timeout", timeout)
    gc.disable()  # collecting would take a tenth of the time, and reading makes no cycles
    from perfadvisor.cli.jobs import advise as job

    gc.freeze()

    # The parser drops the `--`, which alone tells a command from file names.
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    traces = list(map(Path, (given or [])[: len(given or []) - len(command)]))
    if traces:
        job.refuse_with_traces([*request.flags(), *["--opt"] * bool(opt), *command])
        result = job.advise_on_files(traces, plugin or [], outputs)
    else:
        gc.enable()
        options.require_linux()
        from perfadvisor.cli.jobs.advise_live import advise_on_training

        names = options.optimizations(opt, request.read())
        arguments = plugin or [], allow_unprotected, timeout, outputs
        result = advise_on_training(request, command, names, *arguments)
    job.show(result)
