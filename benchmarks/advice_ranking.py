"""Whether the first finding's remedy gains most, and whether its "at most" holds that gain.

    advice_ranking.py [--budget S] [--skip ID]... [--remedy ID "EDITED COMMAND"]... -- COMMAND...

A finding that names an optimization or variables is timed as it says. For any other, give a copy of
the script with that edit made. All gains are of the whole run.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import perfadvisor
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.measure.timeouts import Timeouts
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.worker import Worker
from perfadvisor.protocol import Mode
from perfadvisor.results.advice import AdviseResult, Recommendation
from perfadvisor.results.store import read_result
from perfadvisor.script.protection import strongest_protection
from perfadvisor.script.staging import stage
from perfadvisor.script.target import ScriptTarget

COMPILING_SECONDS = 100


def start_up_seconds(command: list[str]) -> float:
    with Scratch() as scratch:
        staged, protection = stage(scratch.new_folder(), []), strongest_protection(scratch)
        target, began = ScriptTarget(command, staged, scratch.folder, protection), time.monotonic()
        with Worker(scratch, target, [], Mode()) as worker:
            TimedWorker(worker, Timeouts()).wait_until_ready()
            return time.monotonic() - began


def timed(words: list[str]) -> tuple[float, float, float] | None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "perfadvisor", words[0], "--json", f"{folder}/r.json"]
        subprocess.run([*command, *words[1:]], capture_output=True, check=False)
        result = read_result(Path(folder, "r.json"))
    found = result.rungs[-1].speedup if words[0] == "ladder" else result.speedup
    return found and (found.value, found.low, found.high)


def gain(
    finding: Recommendation, advice: AdviseResult, remedy: str | None, args: argparse.Namespace
) -> tuple[float, ...] | None:
    """With its interval, if it was timed."""
    run, budget = advice.whole_run, ["--budget", str(args.budget)]
    if finding.max_step_speedup is None:  # the steps stay as they are, and so serve as a clock
        after = remedy and perfadvisor.advise(command=remedy).whole_run
        return after and (after.steps_percent / run.steps_percent,)
    if remedy:
        words = ["compare", *budget, "--baseline", shlex.join(args.command), "--candidate", remedy]
    elif finding.optimizations:
        name = finding.optimizations[0]
        budget[1] = str(args.budget + COMPILING_SECONDS * name.startswith("compile"))
        words = ["ladder", *budget, "--opt", name, "--", *args.command]
    elif "THE EDITED COMMAND" not in finding.command:
        words = [*shlex.split(finding.command)[1:], *budget]
    else:
        return None
    return (found := timed(words)) and tuple(map(run.speedup, found))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--budget", type=int, default=45, help="for each benchmark")
    parser.add_argument("--skip", action="append", default=[])
    parser.add_argument("--remedy", nargs=2, action="append", default=[])
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    start_up, began = start_up_seconds(args.command), time.monotonic()
    advice = perfadvisor.advise(command=args.command)
    print(f"start-up {start_up:.1f} s; advise {time.monotonic() - began:.1f} s", flush=True)
    gains = []
    for finding in advice.findings:
        remedy = dict(args.remedy).get(finding.id)
        found = None if finding.id in args.skip else gain(finding, advice, remedy, args)
        gains.append(found[0] if found else 0.0)
        said = " ".join(f"{each:.2f}" for each in found) if found else "not measured"
        bounds = f"likely {finding.likely_speedup:.2f}, at most {finding.max_speedup:.2f}"
        print(f"  {finding.id:22}{bounds}; measured {said}", flush=True)
    if gains:
        is_held = gains[0] <= advice.findings[0].max_speedup
        print(f"the first gains most: {gains[0] == max(gains)}; its bound holds: {is_held}")


if __name__ == "__main__":
    main()
