"""The flags of the commands that time a training."""

import contextlib
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Argument

from perfadvisor.cli import options
from perfadvisor.cli.options import RUN, SANDBOX, WORKLOAD, flag, switch, takes
from perfadvisor.errors import BadInput

if TYPE_CHECKING:
    from perfadvisor.commands._job import Job

_CLIMBING = ("command", "opt", "plugins", "budget", "one_at_a_time", "patch", *RUN, *SANDBOX)
_TRIES = ("tries", "try_env")


@takes(*_CLIMBING, "timeout", *WORKLOAD)
def optimize(job: "Job") -> None:
    """Find, run and hand over the change that shortens this run most."""
    from perfadvisor.commands.optimize import optimize

    optimize(job)


@takes(*_CLIMBING, *_TRIES, "timeout", *WORKLOAD)
def ladder(
    job: "Job",
    keep_all: bool = switch(
        "--keep-all", "Keep slower rungs too, for a strictly cumulative table."
    ),
    each: bool = switch("--each", "Measure each one alone against the baseline."),
    resume: bool = switch("--resume", "Go on with an interrupted ladder."),
    no_measure: bool = switch(
        "--no-measure", "Check the optimizations of --opt and give their edits, but time nothing."
    ),
) -> None:
    """Measure optimizations one on top of another."""
    from perfadvisor.commands.ladder import ladder

    ladder(job, keep_all, each, resume, no_measure)


@takes(*_CLIMBING, *_TRIES, "timeout", *WORKLOAD)
def search(
    job: "Job",
    out: Path | None = flag("FILE", "Write the winner's config here too."),
) -> None:
    """Find the best stack, among all optimizations or those of --opt."""
    from perfadvisor.commands.search import search

    search(job, out)


@takes("command", "opt", "plugins", *SANDBOX, "timeout", *WORKLOAD)
def verify(
    job: "Job",
    steps: int | None = flag(
        "N", "Stop after N steps. [default: a script's end; for the workload, 200]", positive=True
    ),
    patch: Path | None = flag("FILE", "Verify a copy of your script with this diff applied."),
    candidate: str | None = flag('"COMMAND"', "Verify this command, with other flags than yours."),
) -> None:
    """Check in whole runs that the optimizations, or a patch, train the same."""
    from perfadvisor.commands.verify import verify

    verify(job, steps, patch, candidate)


@takes("opt", "plugins", "budget", *RUN, *SANDBOX, "timeout", *WORKLOAD, needs_linux=False)
def advise(
    job: "Job",
    given: list[str] | None = Argument(
        None,
        metavar="[TRACE...] [-- COMMAND...]",
        help="PyTorch profiler traces, a folder of them, or an Nsight Systems report. "
        "Or a training to profile. [default: the built-in workload]",
    ),
) -> None:
    """Say where the time goes, and what to try next."""
    from perfadvisor.commands.advise import advise

    # The parser drops the `--`, which alone tells a command from file names.
    job.command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    traces = list(map(Path, (given or [])[: len(given or []) - len(job.command)]))
    if not traces:
        options.require_linux()
    advise(job, traces)


@takes("opt", "plugins", "budget", "timeout", *WORKLOAD)
def scale(
    job: "Job",
    gpus: list[str] | None = flag(
        "1,2,4", "Counts of ranks. [default: 1, 2, 4... up to the GPUs here]"
    ),
) -> None:
    """Measure weak and strong scaling, on this machine or on several."""
    counts = options.split_names(gpus)
    if not all(count.isdecimal() and int(count) for count in counts):
        raise BadInput("--gpus takes counts of ranks from 1 up, such as 1,2,4.")
    from perfadvisor.commands.scale import scale

    scale(job, set(map(int, counts)))


def _percent(given: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(given.removesuffix("%"))) < math.inf:
            return percent
    raise BadInput(f"--fail-if-slower takes a percentage such as 5, not {given!r}.")


@takes("budget", *SANDBOX, "timeout", needs_linux=False)
def compare(
    job: "Job",
    files: list[Path] | None = Argument(None, metavar="BASELINE.json CANDIDATE.json"),
    fail_if_slower: str | None = flag(
        "PERCENT", "Exit 1 if a step is shown slower, by more than this."
    ),
    baseline: str | None = flag('"COMMAND"', "Race this command..."),
    candidate: str | None = flag('"COMMAND"', "...against this one."),
) -> None:
    """Compare two saved results, or race two commands."""
    from perfadvisor.commands.compare import compare_commands, compare_files

    limit = None if fail_if_slower is None else _percent(fail_if_slower)
    if baseline is not None and candidate is not None and not files:
        options.require_linux()
        compare_commands(job, baseline, candidate, limit)
    elif files and len(files) == 2 and baseline is None and candidate is None:
        compare_files(job, files, limit)
    else:
        raise BadInput('give two result files, or both --baseline "CMD" and --candidate "CMD".')
