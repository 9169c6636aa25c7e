"""Forks of the script's own interpreter. These start cold, since that start is what is replaced."""

import contextlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import warm
from helpers import children_of_this_test, make_job, write_plugin

from perfadvisor.commands._setup import protected_script
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.protocol import Mode
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.registry.selection import select

SCRIPT = """\
import os, sys, time
was_forked = "torch" in sys.modules
os.environ["SEEN_ON_IMPORT"] = os.environ.get("SEEN_ON_IMPORT", "") + "yes"
import library, own, torch
assert library.seen == os.environ["SEEN_ON_IMPORT"] == "yes"
assert own.runs == 1 and "a_plugin" not in os.environ
os.mkdir("output")  # raises if another worker's is there
print("forked" if was_forked else "cold")
torch.manual_seed(time.time_ns())
model = torch.nn.Linear(2100, 2100)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for rows in torch.utils.data.DataLoader(torch.ones(10**4, 2100), 4, num_workers=1):
    optimizer.zero_grad()
    model(rows).square().mean().backward()
    optimizer.step()
"""
STICKY = """
    os.environ["a_plugin"] = "was imported"
    @hookimpl
    def perfadvisor_switch(): return lambda: 1 / 0
"""


@contextlib.contextmanager
def running(command, files=(), names=()):
    with warm.cold(), Scratch() as scratch:
        plugins = select(read_catalog(scratch, files).plugins, names) if names else []
        target = protected_script(make_job(command, allow_unprotected=True), plugins, scratch)
        if target.protection.method != "overlay":
            pytest.skip("a fork server needs the overlay")
        yield Runner(scratch, target, wants_fork_server=True), plugins
    assert not children_of_this_test()


@pytest.mark.slow
def test_a_fork_runs_the_whole_script_in_a_layer_of_its_own(monkeypatch):
    (packages := Path("site-packages").resolve()).mkdir()
    (packages / "library.py").write_text("import os\nseen = os.environ.get('SEEN_ON_IMPORT')")
    Path("own.py").write_text("import sys\nruns = sys.runs = getattr(sys, 'runs', 0) + 1")
    Path("train.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=":")
    files, names = [write_plugin("sticky", STICKY)], ["fused_sgd", "sticky"]
    with running([sys.executable, "train.py"], files, names) as (runner, (fused, sticky)):
        discovery = runner.discover([fused, sticky])
        runner.use_fork_server(discovery)
        with runner.start([], Mode()) as worker:
            worker.wait_until_ready(60)
            assert worker.processes.output() == "forked\n"
        # Its weights differ in every run, and are too many to record.
        assert runner.check([fused]).judgement.answer == "same"
        assert runner.benchmark_in_process([], [fused], Budget(0, strict=True)).estimate.switched
        # Raised while the loader's worker is frozen, which Python waits for at its exit.
        runner.timeouts.given = 600
        assert runner.benchmark_in_process([], [sticky], Budget(0, strict=False)) is None
    assert not Path("output").exists()


@pytest.mark.slow
def test_the_script_behind_a_launcher_is_forked_with_the_launchers_variables():
    Path("launch").write_text(
        f"#!{sys.executable}\nimport os, subprocess, sys\nos.environ['GIVEN'] = 'by the launcher'\n"
        "subprocess.run([sys.executable, '-u', *sys.argv[2:]])"
    )
    Path("launch").chmod(0o700)
    start = "import os, sys\nprint('torch' in sys.modules, os.environ['GIVEN'], sys.argv[1:])\n"
    Path("train.py").write_text(
        start + "import time, torch\n" + SCRIPT[SCRIPT.index("torch.man") :]
    )
    with running(["./launch", "--quiet", "train.py", "--lr", "1"]) as (runner, _):
        runner.use_fork_server(runner.discover([], record=False))
        edited = replace(runner.target, command=[*runner.target.command[:-1], "2", "--amp"])
        with runner.start([], Mode(), edited) as worker:
            worker.wait_until_ready(60)
            assert worker.processes.output() == "True by the launcher ['--lr', '2', '--amp']\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrapper",
    [[], ["env", "MALLOC_ARENA_MAX=2"], ["sh", "-c", f"{sys.executable} train.py"]],
    ids=["a library's thread", "a variable that is read at the start", "a shell"],
)
def test_where_a_fork_would_not_be_the_same_each_worker_starts_cold(wrapper, monkeypatch):
    (packages := Path("site-packages").resolve()).mkdir()
    thread = "threading.Thread(target=threading.Event().wait, daemon=True).start()"
    (packages / "library.py").write_text(
        f"import threading\nseen = 'yes'\n{'' if wrapper else thread}"
    )
    Path("own.py").write_text("runs = 1")
    Path("train.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=":")
    command = wrapper if "sh" in wrapper else [*wrapper, sys.executable, "train.py"]
    with running(command) as (runner, _):
        discovery = runner.discover([], record=False)
        runner.use_fork_server(discovery)
        with runner.start([], Mode()) as worker:
            assert not worker.processes.launch.may_fork
    assert not Path("output").exists()


def test_a_forks_peak_memory_includes_the_libraries_that_its_fork_server_loaded():
    code = """import os, numpy.linalg
from perfadvisor.worker.process import library_bytes, peak_resident_bytes
library_bytes()
print(peak_resident_bytes(), flush=True)
os.fork() or (print(peak_resident_bytes(), flush=True), os._exit(0))
os.wait()"""
    alone, fork = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert fork == pytest.approx(alone, rel=0.1)
