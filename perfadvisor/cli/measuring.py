"""The flags and help texts of the commands that time a training."""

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

_MEASURING = ("command", "opt", "plugins", "budget", "one_at_a_time", "patch", *RUN, *SANDBOX)
_TRIES = ("tries", "try_env")


@takes(*_MEASURING, "max_memory", "timeout", *WORKLOAD)
def optimize(job: "Job") -> None:
    """Find, test and hand over the changes that shorten your run the most."""
    from perfadvisor.commands.optimize import optimize

    optimize(job)


@takes(*_MEASURING, *_TRIES, "timeout", *WORKLOAD)
def ladder(
    job: "Job",
    keep_all: bool = switch(
        "--keep-all", "Keep slower rungs too, for a strictly cumulative table."
    ),
    each: bool = switch("--each", "Measure each optimization alone against the baseline."),
    resume: bool = switch("--resume", "Resume an interrupted ladder."),
    no_measure: bool = switch(
        "--no-measure", "Check the optimizations in --opt and show their edits, without timing."
    ),
) -> None:
    """Benchmark optimizations, each on top of the ones kept so far."""
    from perfadvisor.commands.ladder import ladder

    ladder(job, keep_all, each, resume, no_measure)


@takes(*_MEASURING, *_TRIES, "timeout", *WORKLOAD)
def search(
    job: "Job",
    out: Path | None = flag("FILE", "Also write the best stack's config to this file."),
) -> None:
    """Find the best stack, from all optimizations or from those in --opt."""
    from perfadvisor.commands.search import search

    search(job, out)


@takes("command", "opt", "plugins", *SANDBOX, "timeout", *WORKLOAD)
def verify(
    job: "Job",
    steps: int | None = flag(
        "N",
        "Stop after N steps. [default: a script runs to its end; the built-in workload, 200]",
        positive=True,
    ),
    patch: Path | None = flag("FILE", "Verify a copy of your script with this diff applied."),
    candidate: str | None = flag(
        '"COMMAND"', "Verify this command, such as yours with other flags."
    ),
) -> None:
    """Check over full runs that optimizations or a patch leave the loss curve unchanged."""
    from perfadvisor.commands.verify import verify

    verify(job, steps, patch, candidate)


@takes("opt", "plugins", "budget", *RUN, *SANDBOX, "timeout", *WORKLOAD, needs_linux=False)
def advise(
    job: "Job",
    arguments: list[str] | None = Argument(
        None,
        metavar="[TRACE...] [-- COMMAND...]",
        help="PyTorch profiler traces, a folder of them, or an Nsight Systems report. "
        "Or, after --, a training command to profile. [default: the built-in workload]",
    ),
) -> None:
    """Show where the time goes, and what to try next."""
    from perfadvisor.commands.advise import advise

    # The parser drops the `--`, and nothing else separates a command from file names.
    job.command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    arguments = arguments or []
    traces = list(map(Path, arguments[: len(arguments) - len(job.command)]))
    if not traces:
        options.require_linux()
    advise(job, traces)


@takes("opt", "plugins", "budget", "timeout", *WORKLOAD)
def scale(
    job: "Job",
    gpus: list[str] | None = flag(
        "1,2,4", "The numbers of ranks to compare. [default: 1, 2, 4... up to the number of GPUs]"
    ),
) -> None:
    """Measure weak and strong scaling, on this machine or on several."""
    counts = options.split_names(gpus)
    if not all(count.isdecimal() and int(count) for count in counts):
        raise BadInput("--gpus takes a list of positive rank counts, such as 1,2,4.")
    from perfadvisor.commands.scale import scale

    scale(job, set(map(int, counts)))


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(text.removesuffix("%"))) < math.inf:
            return percent
    raise BadInput(f"--fail-if-slower takes a percentage such as 5, not {text!r}.")


@takes("budget", *SANDBOX, "timeout", needs_linux=False)
def compare(
    job: "Job",
    files: list[Path] | None = Argument(None, metavar="BASELINE.json CANDIDATE.json"),
    fail_if_slower: str | None = flag(
        "PERCENT", "Exit with status 1 if the candidate's step is slower by more than this."
    ),
    baseline: str | None = flag('"COMMAND"', "The command to benchmark --candidate against."),
    candidate: str | None = flag('"COMMAND"', "The command to benchmark against --baseline."),
) -> None:
    """Compare two saved results, or benchmark two commands against each other."""
    from perfadvisor.commands.compare import compare_commands, compare_files

    limit = None if fail_if_slower is None else _percent(fail_if_slower)
    if baseline is not None and candidate is not None and not files:
        options.require_linux()
        compare_commands(job, baseline, candidate, limit)
    elif files and len(files) == 2 and baseline is None and candidate is None:
        compare_files(job, files, limit)
    else:
        raise BadInput('give two result files, or both --baseline "CMD" and --candidate "CMD".')
