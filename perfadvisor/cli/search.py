"""`perfadvisor search`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from perfadvisor.cli import options
from perfadvisor.cli.shared_flags import with_shared_flags

if TYPE_CHECKING:
    from perfadvisor.report.outputs import Outputs
    from perfadvisor.workload.request import Request


@with_shared_flags()
def search(
    request: "Request",
    outputs: "Outputs",
    command: options.Command = None,
    opt: options.Opt = None,
    plugin: options.PluginFiles = None,
    budget: options.BudgetSeconds = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the winner's config here too.")
    ] = None,
    one_at_a_time: options.OneAtATime = False,
    patch: options.PatchFile = None,
    allow_unprotected: options.AllowUnprotected = False,
    timeout: options.Timeout = None,
) -> None:
    """Find the best stack, among all optimizations or those of --opt."""
    clock = options.start_budget(budget)
    options.require_positive("--timeout", timeout)
    from perfadvisor.cli.jobs.ladder import Asked, Manner, climb

    names = ["all"] if opt is None else options.split_names(opt)
    asked = Asked(
        workload=request, opt=names, plugins=plugin or [], command=command or [], patch=patch
    )
    manner = Manner(one_at_a_time, timeout, allow_unprotected, outputs, search=True, config=out)
    climb(asked, clock, manner)
