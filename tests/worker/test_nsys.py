"""Real Nsight Systems. `.ci/run` installs it and sets NSYS."""

import collections
import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PERFADVISOR, SMALL
from traces import advise

NSYS = os.environ.get("NSYS") or shutil.which("nsys")
pytestmark = pytest.mark.skipif(
    not NSYS, reason="needs Nsight Systems: put nsys on PATH or in NSYS"
)
PHASES = [
    "data",
    "zero_grad",
    "forward/loss/backward",
    "forward/loss/backward > forward",
    "forward/loss/backward > backward",
    "optimizer.step",
]


def profile(flags, *arguments, program=PERFADVISOR, **variables):
    """For each process, the path of every range: its enclosing ranges, then its own name."""
    command = [NSYS, "profile", "--sample=none", "--cpuctxsw=none", "--export=sqlite", "-o", "r"]
    command += [*flags.split(), *program, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, timeout=500)
    # nsys ends the program when a capture range ends.
    assert done.returncode == 0 or "--capture-range" in flags
    query = """
        SELECT (globalTid >> 24) & 0xffffff, start, end, coalesce(text, value)
        FROM NVTX_EVENTS LEFT JOIN StringIds ON textId = id WHERE eventType = 59 ORDER BY start
    """
    paths, opened = collections.defaultdict(list), collections.defaultdict(list)
    with contextlib.closing(sqlite3.connect("r.sqlite")) as database:
        for pid, start, end, name in database.execute(query):
            opened[pid] = [each for each in opened[pid] if each[0] > start] + [(end or 1e30, name)]
            paths[pid].append(" > ".join(name for _, name in opened[pid]))
    return list(paths.values())


@pytest.mark.slow
def test_both_ranks_have_every_range_in_its_place_and_advise_reads_them(images, monkeypatch):
    flags = ["--opt", "amp,nhwc", "--gpus", 2, "--steps", 2, "--warm-up", 1, "--data", images]
    ranks = profile("--trace=nvtx", "run", *SMALL, *flags)
    expected = ["stack amp+nhwc > PROFILE", "stack amp+nhwc > PROFILE > epoch 0"]
    for step in (1, 2):
        iteration = f"{expected[1]} > iteration {step}"
        expected += [iteration, *(f"{iteration} > {phase}" for phase in PHASES)]
    assert len(ranks) == 2
    for paths in ranks:
        assert [path for path in paths if "PROFILE" in path] == expected
        assert "stack amp+nhwc > epoch 0 > iteration 0" in paths
    monkeypatch.setenv("PATH", f"{Path(NSYS).parent}:{os.environ['PATH']}")
    for report in ("r.sqlite", "r.nsys-rep"):
        result = advise(report)
        assert (result.steps, len(result.ranks), result.gpu) == (2, 2, None)
        assert set(result.phases_ms) == {
            "data",
            "zero_grad",
            "forward",
            "backward",
            "optimizer",
            "other",
        }


@pytest.mark.slow
def test_the_tutorials_capture_line_records_the_measured_steps_with_operators(images):
    flags = "--trace=cuda,nvtx --capture-range=nvtx --nvtx-capture=PROFILE"
    arguments = ["run", *SMALL, "--steps", 2, "--data", images, "--op-ranges", "--sync-ranges"]
    [paths] = profile(flags, *arguments, NSYS_NVTX_PROFILER_REGISTER_ONLY="0")
    innermost = [path.rpartition(" > ")[2] for path in paths]
    assert [name for name in innermost if name.startswith("iteration")] == [
        "iteration 3",
        "iteration 4",
    ]
    assert any("forward > aten::conv2d" in path for path in paths)


UNCHECKED_LADDER = """
from perfadvisor.measure.ladder import checking
from perfadvisor.cli import main
from perfadvisor.measure.checker import Checked, numerics

checking.check_plugin = lambda *_: Checked(numerics.Judgement("same"), True)
main()
"""


@pytest.mark.slow
def test_a_profiled_ladder_shows_each_rung(images):
    """Without the numerics check, whose two workers measure nothing."""
    flags = ["ladder", *SMALL, "--opt", "nhwc", "--data", images]
    workers = profile("--trace=nvtx", *flags, program=[sys.executable, "-c", UNCHECKED_LADDER])
    measured = {path for paths in workers for path in paths if path.endswith("PROFILE")}
    assert measured == {"stack baseline > PROFILE", "stack nhwc > PROFILE"}


@pytest.mark.slow
def test_the_tutorials_profiling_keys_cut_each_epoch_and_mark_one(images):
    keys = ("enable_profiling=True", "max_epochs=3", "profiling_iters_per_epoch=2")
    settings = [word for key in keys for word in ("--set", key)]
    [paths] = profile("--trace=nvtx", "train", "--out", "o", *SMALL, "--data", images, *settings)
    steps = [
        p.removeprefix("stack baseline > ") for p in paths if "iteration" in p.split(" > ")[-1]
    ]
    epochs = ("epoch 0", "PROFILE > epoch 1", "epoch 2")
    assert steps == [f"{epoch} > iteration {number}" for epoch in epochs for number in (0, 1)]
