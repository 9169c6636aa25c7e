"""The flags and help texts of the commands that run a single configuration."""

from pathlib import Path
from typing import TYPE_CHECKING

from perfadvisor.cli import options
from perfadvisor.cli.options import WORKLOAD, flag, switch, takes
from perfadvisor.errors import BadInput
from perfadvisor.protocol import Profiling

if TYPE_CHECKING:
    from perfadvisor.commands._job import Job

_PROFILED = "Steps inside the PROFILE range. [default: 100; on a CPU, 10; in a script, all]"
_WAIT = "How long the other ranks wait for one that does not respond. [default: 600]"


@takes("command", "opt", "plugins", *WORKLOAD)
def run(
    job: "Job",
    steps: int | None = flag("N", _PROFILED, positive=True),
    warm_up: int | None = flag("N", "Steps before the PROFILE range. [default: 20; on a CPU, 3]"),
    sync_ranges: bool = switch(
        "--sync-ranges", "Synchronise at both ends of each NVTX range (slower)."
    ),
    op_ranges: bool = switch("--op-ranges", "Add torch's NVTX range for each operator (slower)."),
    trace: Path | None = flag("FILE", "Write a PyTorch profiler trace of the PROFILE range."),
    local_rank: int | None = options.LOCAL_RANK,
) -> None:
    """Run one configuration, with NVTX ranges.

    The built-in workload runs briefly. A COMMAND runs to its end, and writes its files as usual.
    """
    if warm_up is not None and warm_up < 0:
        raise BadInput(f"--warm-up must be 0 or more, not {warm_up}.")
    if trace and op_ranges:
        raise BadInput("--trace and --op-ranges both need torch's profiler. Choose one.")
    from perfadvisor.commands.run import run

    run(job, Profiling(steps, sync_ranges=sync_ranges, op_ranges=op_ranges), warm_up, trace)


@takes("opt", "plugins", *WORKLOAD)
def train(
    job: "Job",
    out: Path = flag(
        "DIR", "The folder for checkpoints and metrics. Training resumes from it.", default=...
    ),
    steps: int | None = flag(
        "N", "Stop after N steps in total. [default: max_epochs]", positive=True
    ),
    target_accuracy: str | None = flag(
        "TOP1", "Report the time taken to reach this accuracy, such as 0.7 or 70%."
    ),
    resume_from: Path | None = flag("FILE", "Start from this checkpoint."),
    timeout: float | None = flag("SECONDS", _WAIT, positive=True),
    local_rank: int | None = options.LOCAL_RANK,
) -> None:
    """Train the built-in workload to accuracy, with checkpoints that resume exactly."""
    from perfadvisor.commands.train import train

    job.timeout = timeout
    train(job, out, steps, target_accuracy, resume_from)


@takes("opt", "plugins", *WORKLOAD)
def check_resume(
    job: "Job",
    crash_at: list[str] | None = flag(
        "N,M", "The steps at which to kill the training. [default: 1/2 and 5/6 of the way]"
    ),
    steps: int | None = flag(
        "N", "The number of steps in each run. [default: 30, or past the last crash]", positive=True
    ),
) -> None:
    """Kill a training, resume it, and compare it with an uninterrupted run."""
    crashes = options.split_names(crash_at)
    if not all(map(str.isdecimal, crashes)):
        raise BadInput("--crash-at takes step numbers, such as 510,820,1000.")
    from perfadvisor.commands.check_resume import check_resume

    check_resume(job, steps, list(map(int, crashes)))
