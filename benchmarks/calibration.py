"""How often the verdicts are wrong, on comparisons whose truth is planted.

    calibration.py record FOLDER [SCENARIO...]   measure; it goes on where it stopped
    calibration.py report FOLDER                 count the verdicts

Each comparison is the benchmark that `ladder --opt NAME` runs when there is no --budget.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from perfadvisor.files import write_atomically
from perfadvisor.measure import stats
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.ladder import forecast
from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.registry.selection import select
from perfadvisor.results.timing import Round
from perfadvisor.script.protection import strongest_protection
from perfadvisor.script.staging import stage
from perfadvisor.script.target import ScriptTarget
from perfadvisor.worker.process import die_with_parent
from perfadvisor.workload.request import WorkloadOptions
from perfadvisor.workload.target import WorkloadTarget

HERE = Path(__file__).parent
PLANTED = 0.05
RUNGS = {"nothing": "nothing", "planted": f"planted={PLANTED}"}


@dataclass(frozen=True)
class Scenario:
    is_script: bool
    switched: bool
    nothing: int = 25
    planted: int = 5
    hog: bool = False


SCENARIOS = {
    "workload-switched": Scenario(False, True),
    "script-switched": Scenario(True, True),
    "workload-fresh": Scenario(False, False),
    "script-fresh": Scenario(True, False),
    "hog-switched": Scenario(True, True, nothing=4, planted=0, hog=True),
    "hog-fresh": Scenario(True, False, nothing=3, planted=0, hog=True),
}


def _burn_in_bursts() -> None:
    die_with_parent()
    while True:
        until = time.monotonic() + random.expovariate(1 / 0.5)
        while time.monotonic() < until:
            pass
        time.sleep(random.expovariate(1 / 0.7))


@contextlib.contextmanager
def _hog() -> Iterator[None]:
    process = multiprocessing.get_context("fork").Process(target=_burn_in_bursts)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def _record(scenario: Scenario, paths: list[Path]) -> None:
    with Scratch() as scratch:
        catalog = read_catalog(scratch, [HERE / f"{plugin}.py" for plugin in RUNGS])
        plugins = dict(zip(RUNGS, select(catalog.plugins, list(RUNGS.values())), strict=True))
        if scenario.is_script:
            command = [sys.executable, str(HERE / "steady_script.py")]
            staged, protection = stage(scratch.new_folder(), []), strongest_protection(scratch)
            target = ScriptTarget(command, staged, scratch.folder, protection)
        else:
            config = WorkloadOptions(model="convnet", data="synthetic", batch_size=32).read()
            target = WorkloadTarget.prepare(config, catalog.machine, scratch.folder)
        runner = Runner(scratch, target, wants_fork_server=True)
        runner.use_fork_server(discovery := runner.discover(list(plugins.values())))
        for path in paths:
            metadata = plugins[path.name.split(".")[1]]
            seconds = forecast.rung(discovery, metadata, scenario.switched).allowed
            benchmark = (
                runner.benchmark_in_process if scenario.switched else runner.benchmark_cross_process
            )
            runner.close_idle_worker()
            with _hog() if scenario.hog else contextlib.nullcontext():
                outcome = benchmark([], [metadata], Budget(seconds, strict=False, is_thorough=True))
            rounds = [each.model_dump() for each in outcome.rounds]
            write_atomically(
                path,
                json.dumps(
                    {
                        "rounds": rounds,
                        "seconds": outcome.seconds,
                        "verdict": outcome.estimate.verdict,
                    }
                ),
            )
            print(path.name, outcome.estimate.verdict, f"{outcome.seconds:.0f} s", flush=True)


def record(folder: Path, names: list[str], most: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        paths = [
            folder / f"{name}.{plugin}.{number}.json"
            for number in range(most)
            for plugin in RUNGS
            if number < getattr(SCENARIOS[name], plugin)
        ]
        if missing := [path for path in paths if not path.exists()]:
            _record(SCENARIOS[name], missing)


def report(folder: Path) -> None:
    print("| scenario | truth | `faster` | `slower` | `no_change` | `unclear` ", end="")
    print("| interval held the truth | median half-width | median time |")
    print("|---" * 9 + "|")
    for name, scenario in SCENARIOS.items():
        for plugin, truth in (("nothing", 0.0), ("planted", -math.log(1 + PLANTED))):
            records = [json.loads(p.read_bytes()) for p in folder.glob(f"{name}.{plugin}.*.json")]
            if not records:
                continue
            benchmarks = [[Round(**each) for each in record["rounds"]] for record in records]
            found = [stats.estimate(rounds, scenario.switched) for rounds in benchmarks]
            verdicts = [record["verdict"] for record in records]
            cells = [
                name,
                f"{PLANTED:.0%} longer" if truth else "identical",
                *map(verdicts.count, ("faster", "slower", "no_change", "unclear")),
                sum(abs(each.log_speedup - truth) <= each.half_width for each in found),
                f"±{statistics.median(math.expm1(each.half_width) for each in found):.1%}",
                f"{statistics.median(each['seconds'] for each in records):.0f} s",
            ]
            print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("action", choices=["record", "report"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--most", type=int, default=100, help="runs for each row, for a trial")
    args = parser.parse_args()
    if args.action == "record":
        record(args.folder, args.scenarios, args.most)
    else:
        report(args.folder)
