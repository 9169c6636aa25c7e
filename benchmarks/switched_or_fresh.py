"""Does a rung read the same in one process as in fresh ones? On the built-in workload.

switched_or_fresh.py BELOW,... RUNG [SECONDS]
"""

import sys

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.registry.selection import select
from perfadvisor.report.terminal import ratio
from perfadvisor.workload.request import WorkloadOptions
from perfadvisor.workload.target import WorkloadTarget


def main(below: str, rung: str, seconds: str = "60") -> None:
    with Scratch() as scratch:
        catalog = read_catalog(scratch, [])
        config = WorkloadOptions(data="synthetic").read()
        runner = Runner(scratch, WorkloadTarget.prepare(config, catalog.machine, scratch.folder))
        stack = select(catalog.plugins, [*below.split(","), rung])
        runner.discover(stack, record=False)
        for name, benchmark in (
            ("one process", runner.benchmark_in_process),
            ("fresh processes", runner.benchmark_cross_process),
        ):
            outcome = benchmark(stack[:-1], stack, Budget(float(seconds), strict=True))
            print(f"{name}: {ratio(outcome.estimate.interval)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
