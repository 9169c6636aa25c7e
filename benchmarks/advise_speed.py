"""`advise` against Holistic Trace Analysis on one trace, and on one ten times as long.

python benchmarks/advise_speed.py TRACE.json.gz PYTHON_WITH_HTA
"""

import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROUNDS = 5
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
analysis.get_temporal_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
"""


def lengthen(source: Path, target: Path) -> int:
    """Ten copies, one after the other. Returns the size of the JSON."""
    trace = json.loads(gzip.decompress(source.read_bytes()))
    events, times = trace["traceEvents"], [e["ts"] for e in trace["traceEvents"] if "dur" in e]
    trace["traceEvents"], length = [], max(times) - min(times)
    for copy in range(10):
        for event in events:
            moved = {**event, "ts": event.get("ts", 0) + copy * length}
            if "correlation" in event.get("args", {}):
                number = event["args"]["correlation"] + copy * 10**9
                moved["args"] = {**event["args"], "correlation": number}
            trace["traceEvents"].append(moved)
    content = json.dumps(trace).encode()
    target.write_bytes(gzip.compress(content, 3))
    return len(content)


def measure(command: list[str]) -> tuple[float, float]:
    began = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main(trace: str, hta_python: str) -> None:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as elsewhere:
        (alone := Path(folder, "alone")).mkdir()
        shutil.copy(trace, alone)
        longer = Path(folder, "longer.json.gz")
        # In another process, since a child's peak memory starts at its parent's.
        size = elsewhere.submit(lengthen, Path(trace), longer).result() / 2**20
        advise = [sys.executable, "-m", "perfadvisor", "advise"]
        commands = [[hta_python, "-c", HTA, str(alone)], [*advise, trace], [*advise, str(longer)]]
        rounds = [[measure(command) for command in commands] for _ in range(ROUNDS + 1)][1:]
    hta, ours, long = (
        [*map(statistics.median, zip(*r, strict=True))] for r in zip(*rounds, strict=True)
    )
    print(f"HTA {hta[0]:.2f} s, {hta[1]:.0f} MiB; advise {ours[0]:.2f} s, {ours[1]:.0f} MiB")
    print(f"{hta[0] / ours[0]:.1f}× as fast; target 5×")
    print(f"ten times as long: {long[0] / ours[0]:.1f}× the time; target 12×")
    print(f"  {long[1]:.0f} MiB for {size:.0f} MiB of JSON; target under twice that")


if __name__ == "__main__":
    main(*sys.argv[1:])
