"""`perfadvisor scale`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from perfadvisor.cli import options
from perfadvisor.cli.shared_flags import with_shared_flags
from perfadvisor.errors import BadInput

if TYPE_CHECKING:
    from perfadvisor.report.outputs import Outputs
    from perfadvisor.workload.request import Request


@with_shared_flags(but="gpus")
def scale(
    request: "Request",
    outputs: "Outputs",
    gpus: Annotated[
        list[str] | None,
        Option(metavar="1,2,4", help="Counts of ranks. [default: 1, 2, 4... up to the GPUs here]"),
    ] = None,
    opt: options.Opt = None,
    plugin: options.PluginFiles = None,
    budget: options.BudgetSeconds = None,
    timeout: options.Timeout = None,
) -> None:
    """Measure weak and strong scaling on this machine."""
    clock = options.start_budget(budget)
    options.require_positive("--timeout", timeout)
    counts = options.split_names(gpus)
    if not all(count.isdecimal() and int(count) for count in counts):
        raise BadInput("--gpus takes counts of ranks from 1 up, such as 1,2,4.")
    from perfadvisor.cli.jobs.scale import measure_scaling

    config = request.read()
    names = options.optimizations(opt, config)
    measure_scaling(config, set(map(int, counts)), names, plugin or [], clock, timeout, outputs)
