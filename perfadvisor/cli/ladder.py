"""`perfadvisor ladder`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from perfadvisor.cli import options
from perfadvisor.cli.shared_flags import with_shared_flags

if TYPE_CHECKING:
    from perfadvisor.report.outputs import Outputs
    from perfadvisor.workload.request import Request


@with_shared_flags()
def ladder(
    request: "Request",
    outputs: "Outputs",
    command: options.Command = None,
    opt: options.Opt = None,
    plugin: options.PluginFiles = None,
    keep_all: Annotated[
        bool, Option("--keep-all", help="Keep slower rungs too, for a strictly cumulative table.")
    ] = False,
    each: Annotated[
        bool, Option("--each", help="Measure each one alone against the baseline.")
    ] = False,
    budget: options.BudgetSeconds = None,
    resume: Annotated[bool, Option("--resume", help="Go on with an interrupted ladder.")] = False,
    one_at_a_time: options.OneAtATime = False,
    patch: options.PatchFile = None,
    allow_unprotected: options.AllowUnprotected = False,
    timeout: options.Timeout = None,
) -> None:
    """Measure optimizations one on top of another."""
    clock = options.start_budget(budget)
    options.require_positive("--timeout", timeout)
    from perfadvisor.cli.jobs.ladder import Asked, Manner, climb

    asked = Asked(
        workload=request,
        opt=options.optimizations(opt, request.read()),
        plugins=plugin or [],
        keep_all=keep_all,
        each=each,
        command=command or [],
        patch=patch,
    )
    climb(asked, clock, Manner(one_at_a_time, timeout, allow_unprotected, outputs, resume))
