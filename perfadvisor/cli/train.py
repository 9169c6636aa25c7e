"""`perfadvisor train` and `perfadvisor check-resume`."""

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
def train(
    request: "Request",
    outputs: "Outputs",
    out: Annotated[
        Path, Option(metavar="DIR", help="For checkpoints and metrics. It resumes from here.")
    ],
    opt: options.Opt = None,
    plugin: options.PluginFiles = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="End after N steps in all. [default: max_epochs]")
    ] = None,
    target_accuracy: Annotated[
        str | None, Option(metavar="TOP1", help="Report the time to this, such as 0.7 or 70%.")
    ] = None,
    resume_from: Annotated[
        Path | None, Option(metavar="FILE", help="Start from this checkpoint.")
    ] = None,
    timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="How long ranks wait for a silent one. [default: 600]"),
    ] = None,
    local_rank: options.LocalRank = None,
) -> None:
    """Train the built-in workload to accuracy, and resume it exactly."""
    options.require_positive("--steps", steps)
    options.require_positive("--timeout", timeout)
    from perfadvisor.cli.jobs.train import train_to_accuracy

    config = request.read(target_accuracy=target_accuracy)
    names = options.optimizations(opt, config)
    train_to_accuracy(config, names, plugin or [], out, steps, resume_from, timeout, outputs)


@with_shared_flags()
def check_resume(
    request: "Request",
    outputs: "Outputs",
    crash_at: Annotated[
        list[str] | None,
        Option(metavar="N,M", help="Steps to be killed at. [default: 1/2 and 5/6 of the way]"),
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Of each run. [default: 30, or past the last crash]")
    ] = None,
    opt: options.Opt = None,
    plugin: options.PluginFiles = None,
) -> None:
    """Crash a training, resume it, and compare it with an unbroken one."""
    options.require_positive("--steps", steps)
    crashes = options.split_names(crash_at)
    if not all(map(str.isdecimal, crashes)):
        raise BadInput("--crash-at takes step numbers, such as 510,820,1000.")
    from perfadvisor.cli.jobs.train import crash_and_compare

    config = request.read()
    names = options.optimizations(opt, config)
    crash_and_compare(config, names, plugin or [], steps, list(map(int, crashes)), outputs)
