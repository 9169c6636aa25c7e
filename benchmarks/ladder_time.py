"""A ladder's time, first verdict, estimate, memory and disk, beside another release's.

    ladder_time.py [--against OTHER/bin/perfadvisor] [--repeats N] -- LADDER'S ARGUMENTS...

Memory is the most that the whole tree of processes held at once, with shared pages counted once.
"""

import argparse
import contextlib
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

VERDICT = re.compile(r"^\S+: (faster|slower|no_change|unclear|changes_results)")
ESTIMATE = re.compile(r"This will take about ([\d.]+) (s|min|h) more")
SECONDS = {"s": 1, "min": 60, "h": 3600}


def _watch(pid: int, folder: Path, peaks: dict[str, int], done: threading.Event) -> None:
    while not done.wait(0.5):
        with contextlib.suppress(psutil.Error, OSError):
            tree = [top := psutil.Process(pid), *top.children(recursive=True)]
            peaks["memory"] = max(peaks["memory"], sum(p.memory_full_info().pss for p in tree))
            files = (each for each in folder.glob("perfadvisor-*/**/*") if each.is_file())
            peaks["disk"] = max(peaks["disk"], sum(each.lstat().st_size for each in files))


def one_ladder(program: list[str], arguments: list[str], sizes: bool) -> None:
    first = announced = math.nan
    peaks, done = {"memory": 0, "disk": 0}, threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        command = [*program, "ladder", "--json", f"{folder}/result.json", *arguments]
        variables = os.environ | {"TMPDIR": folder, "XDG_STATE_HOME": folder}
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        began = time.monotonic()
        with subprocess.Popen(command, env=variables, text=True, **pipes) as ladder:
            if sizes:
                threading.Thread(
                    target=_watch, args=(ladder.pid, Path(folder), peaks, done)
                ).start()
            for line in ladder.stderr:
                now = time.monotonic() - began
                if VERDICT.match(line) and math.isnan(first):
                    first = now
                if found := ESTIMATE.match(line):
                    said_at, announced = now, float(found[1]) * SECONDS[found[2]]
        done.set()
        seconds = time.monotonic() - began
        result = json.loads(Path(folder, "result.json").read_bytes())
    timed = [rung for rung in result["rungs"] if rung["speedup"]]
    widths = [math.sqrt(r["speedup"]["high"] / r["speedup"]["low"]) - 1 for r in timed]
    print(
        f"{seconds:.0f} s; first verdict at {first:.0f} s; "
        f"estimate {announced / (seconds - said_at) - 1:+.0%}; "
        f"median interval ±{statistics.median(widths or [math.nan]):.1%}"
        + "".join(f"; {name} {size / 2**30:.2f} GiB" for name, size in peaks.items() if sizes)
    )
    total = {"name": "total", "speedup": result["total"], "verdict": result["total_verdict"]}
    for row in filter(lambda each: each["speedup"], [*timed, total]):
        figures = "{value:.2f} ({low:.2f}–{high:.2f})".format(**row["speedup"])
        print(f"    {row['name']:20}{figures} {row['verdict']}")
    print("    recommended:", ", ".join(result["recommended"]) or "nothing", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--against")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--sizes", action="store_true", help="watch memory and disk, which is noisy"
    )
    parser.add_argument("arguments", nargs="*")
    args = parser.parse_args()
    ours = [sys.executable, "-m", "perfadvisor"]
    for number in range(args.repeats):
        print("this one: ", end="")
        one_ladder(ours, args.arguments, args.sizes)
        if args.against and number == 0:
            print("the other: ", end="")
            one_ladder([args.against], args.arguments, args.sizes)


if __name__ == "__main__":
    main()
