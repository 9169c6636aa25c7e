"""The default ladder's stack against an expert's edits, and against amp with plain torch.compile.

python benchmarks/expert.py [--patch FILE] [--peer COMMAND] [--ceiling COMMAND] [-- COMMAND...]

The expert's copy is the script with `--patch` applied, run as `--peer` if that has other flags. A
`--ceiling` is a bare loop that prints "N ms a step", as one that replays a CUDA graph has to.
Without a command it is the built-in workload, and `--stack` names its best stack.
"""

import argparse
import dataclasses
import re
import shlex
import subprocess
from pathlib import Path

import perfadvisor
from perfadvisor.commands._job import Job
from perfadvisor.commands._setup import measured_target
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry.selection import select
from perfadvisor.report.outputs import Outputs
from perfadvisor.report.terminal import ratio
from perfadvisor.script.editing.patch_file import patched_copies
from perfadvisor.workload.request import WorkloadOptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--patch", "--peer", "--ceiling", "--stack"):
        parser.add_argument(name)
    parser.add_argument("--seconds", type=float, default=60, help="of each race")
    parser.add_argument("command", nargs="*")
    given = parser.parse_args()
    if given.stack is None:
        ladder = perfadvisor.ladder(given.command)
        labels = [rung.label for rung in ladder.rungs[1:] if rung.name in ladder.recommended]
        print(f"the ladder: {labels}, {ratio(ladder.total)} {ladder.total_verdict}", flush=True)
    else:
        labels = given.stack.split(",")
    job = Job(WorkloadOptions(), Outputs(), Budget(0, strict=False), given.command)
    with Scratch() as scratch:
        catalog = job.catalog(scratch)
        ours, usual = select(catalog.plugins, labels), select(catalog.plugins, ["amp", "compile"])
        target = measured_target(job, catalog, [*ours, *usual], scratch)
        runner = Runner(scratch, target)
        runner.discover([], record=False)

        def race(reference, candidate, other=None):
            return runner.benchmark_cross_process(
                reference, candidate, Budget(given.seconds, strict=False), other
            )

        if given.patch or given.peer:
            copies = patched_copies(Path(given.patch), scratch.new_folder()) if given.patch else {}
            command = shlex.split(given.peer) if given.peer else given.command
            peer = dataclasses.replace(target, command=command, replacements=copies)
            found = race(ours, [], peer).estimate
            share = dataclasses.replace(found, log_speedup=-found.log_speedup).interval
            print(f"of the expert's speed: {ratio(share)}; target 0.95×", flush=True)
        outcome = race(usual, ours)
        print(f"against amp and compile: {ratio(outcome.estimate.interval)}; target above 1×")
    if given.ceiling:
        printed = subprocess.check_output(shlex.split(given.ceiling), text=True)
        best = min(map(float, re.findall(r"([\d.]+) ms a step", printed)))
        print(f"of the bare loop's speed: {best / outcome.candidate.step_ms:.2f}×; target 0.9×")


if __name__ == "__main__":
    main()
