"""How often the verdicts are wrong, on comparisons whose truth is planted.

    calibration.py record FOLDER [SCENARIO...]   measure; it goes on where it stopped
    calibration.py report FOLDER                 judge the recorded rounds by today's rule

Every comparison uses real plugins in fresh worker processes.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from perfadvisor.files import write_atomically
from perfadvisor.measure import stats
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.single_run import run_briefly
from perfadvisor.process.scratch import Scratch
from perfadvisor.protocol import Mode, Profiling
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.registry.selection import select
from perfadvisor.results.races import Round
from perfadvisor.worker.process import die_with_parent
from perfadvisor.workload.request import Request
from perfadvisor.workload.target import WorkloadTarget

HERE = Path(__file__).parent
PLANTED = 0.1
RUNGS = {"nothing": "nothing", "planted": f"planted={PLANTED}"}
LEFT_ALONE_STEPS = 30


@dataclass(frozen=True)
class Scenario:
    flags: dict[str, int]
    seconds: int
    nothing: int
    planted: int
    #: Time the whole `ladder` command, numerics check included, not the race alone.
    whole_command: bool = False
    hog: bool = False
    left_alone: bool = False


SCENARIOS = {
    # A 25 ms step, so that the cost of the planted hook itself is no part of the truth.
    "quiet-command": Scenario({"batch_size": 32}, 45, nothing=0, planted=20, whole_command=True),
    "quiet": Scenario({}, 25, nothing=14, planted=0),
    "hog": Scenario({}, 15, nothing=14, planted=4, hog=True),
    "2-ranks": Scenario({"gpus": 2}, 15, nothing=15, planted=4),
    # A longer step only shortens the wait for the loader, so no slowdown can be planted here.
    "loader-bound": Scenario({"batch_size": 256, "workers": 1}, 20, 8, 0, left_alone=True),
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


def _ladder(request: Request, plugin: str, seconds: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        command = [sys.executable, "-m", "perfadvisor", "ladder", *request.flags()]
        command += ["--plugin", str(HERE / f"{plugin}.py"), "--opt", RUNGS[plugin]]
        command += ["--budget", str(seconds), "--json", str(path)]
        began = time.monotonic()
        variables = {**os.environ, "XDG_STATE_HOME": folder}
        subprocess.run(command, env=variables, check=True, capture_output=True)
        result = json.loads(path.read_bytes())
    rounds = result["rungs"][1]["rounds"]
    return {"rounds": rounds, "warnings": result["warnings"], "seconds": time.monotonic() - began}


def _race(request: Request, plugin: str, scenario: Scenario) -> dict:
    with Scratch() as scratch:
        catalog = read_catalog(scratch, [HERE / f"{plugin}.py"])
        target = WorkloadTarget.prepare(request.read(), catalog.machine, scratch.folder)
        runner = Runner(scratch, target)
        rung = select(catalog.cards, [RUNGS[plugin]])
        with _hog() if scenario.hog else contextlib.nullcontext():
            outcome = runner.race([], rung, Budget(scenario.seconds, strict=False))
        rounds = [each.model_dump() for each in outcome.rounds]
        found = {"rounds": rounds, "warnings": runner.warnings(), "seconds": outcome.seconds}
        if scenario.left_alone:
            alone = run_briefly(scratch, target, [], Mode(profiling=Profiling(LEFT_ALONE_STEPS, 4)))
            found["against_alone"] = outcome.reference.step_ms / alone.step_ms - 1
    return found


def record(folder: Path, names: list[str], most: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        scenario = SCENARIOS[name]
        request = Request(model="convnet", data="synthetic", **scenario.flags)
        for number in range(most):
            for plugin in RUNGS:
                path = folder / f"{name}.{plugin}.{number}.json"
                if number >= getattr(scenario, plugin) or path.exists():
                    continue
                if scenario.whole_command:
                    found = _ladder(request, plugin, scenario.seconds)
                else:
                    found = _race(request, plugin, scenario)
                write_atomically(path, json.dumps(found))
                print(path.name, flush=True)


def report(folder: Path) -> None:
    print("| scenario | truth | runs | faster | slower | no_change | unclear ", end="")
    print("| interval holds the truth | half-width: median, largest | longest run | warned |")
    print("|---" * 11 + "|")
    errors = []
    for name in SCENARIOS:
        for plugin, truth in (("nothing", 0.0), ("planted", -math.log(1 + PLANTED))):
            records = [json.loads(p.read_bytes()) for p in folder.glob(f"{name}.{plugin}.*.json")]
            if not records:
                continue
            found = [stats.estimate([Round(**r) for r in each["rounds"]]) for each in records]
            verdicts = [each.verdict for each in found]
            widths = [math.expm1(each.half_width) for each in found]
            cells = [
                name,
                "10% longer" if truth else "identical",
                len(found),
                *map(verdicts.count, ("faster", "slower", "no_change", "unclear")),
                sum(abs(each.log_speedup - truth) <= each.half_width for each in found),
                f"±{statistics.median(widths):.1%}, ±{max(widths):.1%}",
                f"{max(each['seconds'] for each in records):.0f} s",
                sum(bool(each["warnings"]) for each in records),
            ]
            print("|", " | ".join(map(str, cells)), "|")
            errors += [each["against_alone"] for each in records if "against_alone" in each]
    if errors:
        print("\nThe loader-bound step against the same run left alone:")
        print(", ".join(f"{error:+.1%}" for error in sorted(errors)))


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
