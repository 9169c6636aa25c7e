import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import psutil
import pytest
from helpers import (
    MAIN_MODULE,
    ROOT,
    SMALL,
    children_of_this_test,
    perfadvisor,
    result_of,
    rungs_of,
    squeezed,
    wait_for,
    write_plugin,
)

CRAWL = """
    @hookimpl
    def perfadvisor_phase(name):
        if name == "backward":
            time.sleep(0.5)
"""


def in_hook(statement):
    return f"@hookimpl\ndef perfadvisor_phase(name, training):\n    {statement}"


def plugin_flags(bodies):
    return [
        word for name, body in bodies.items() for word in ("--plugin", write_plugin(name, body))
    ]


@pytest.mark.slow
def test_a_ladder_from_start_to_end(images):
    flags = [*SMALL, "--data", images, *plugin_flags({"crawl": CRAWL})]
    flags += ["--plugin", ROOT / "tests/wrong_plugin.py"]
    result, done = result_of(
        "ladder", *flags, "--opt", "crawl,wrong=halved,fused_sgd,cudnn.benchmark"
    )
    fused, others = result["rungs"][3], [*result["rungs"][:3], *result["rungs"][4:]]
    assert (fused["numerics"], fused["switched"]) == ("same", True)
    assert [(r["name"], r["verdict"], r["kept"], r["numerics"]) for r in others] == [
        ("baseline", "baseline", True, None),
        ("crawl", "slower", False, "same"),
        ("wrong", "changes_results", False, "differs"),
        ("cudnn_benchmark", "unavailable", False, None),
    ]
    crawl = result["rungs"][1]
    assert crawl["phases_ms"]["backward"] >= 500 and crawl["rounds"][0]["candidate_ms"] >= 500
    assert result["schema"] == 1 and set(result["recommended"]) <= {"fused_sgd"}
    assert result["environment"]["allocator"] == "pinned"
    for words in ("torch's fused SGD", "needs CUDA", "gradients are 0.5×"):
        assert words in squeezed(done.stdout)
    assert max(map(len, done.stdout.splitlines())) <= 80 and "\x1b" not in done.stdout + done.stderr
    assert json.loads(Path(done.stderr.split("Saved to ")[1].strip()).read_text()) == result
    assert not children_of_this_test()


def test_a_budget_that_cannot_buy_a_verdict_is_named_at_the_start(images):
    result, done = result_of("ladder", *SMALL, "--data", images, "--opt", "nhwc", "--budget", 0.001)
    warning, _, rest = squeezed(done.stderr).partition("nhwc: unclear")
    assert "too short for one verdict" in warning and "about --budget" in warning
    assert "it needs a larger --budget" in rest and result["suggested_budget"] >= 10
    assert (result["complete"], result["recommended"]) == (True, [])


@pytest.mark.slow
def test_no_fault_takes_the_ladder_down(images):
    faults = {
        "on_import": ("raise ValueError('[/bold] boom')", "ValueError: [/bold] boom"),
        "dies_on_import": ("os._exit(3)", "exited with code 3"),
        "asked": ("@hookimpl\ndef perfadvisor_unavailable(): 1 / 0", "ZeroDivisionError"),
        "in_hook": (in_hook("raise KeyError('oops')"), "KeyError: 'oops' (in_hook.py:10)"),
        "exits": (in_hook("os._exit(0)"), "exited with code 0"),
        "segfault": (in_hook("os.kill(os.getpid(), signal.SIGSEGV)"), "SIGSEGV"),
        "memory": (in_hook("os.kill(os.getpid(), signal.SIGKILL)"), "memory runs out"),
        "hangs": (in_hook("time.sleep(1e6)"), "hung"),
        "bus": (
            "@hookimpl\ndef perfadvisor_loader(loader):\n"
            "    loader.num_workers, loader.prefetch_factor = 1, 2\n"
            "    loader.worker_init_fn = lambda _: os.kill(os.getpid(), signal.SIGBUS)",
            "Bus error",
        ),
    }
    flags = plugin_flags({name: body for name, (body, _) in faults.items()})
    flags += ["--opt", ",".join([*faults, "nhwc"]), "--timeout", 8]
    result, done = result_of("ladder", *SMALL, "--data", images, *flags)
    rungs = rungs_of(result)
    for name, (_, cause) in faults.items():
        assert (rungs[name]["verdict"], rungs[name]["kept"]) == ("failed", False)
        assert cause in rungs[name]["reason"] and cause in squeezed(done.stdout)
        assert Path(rungs[name]["log"]).read_text()
    assert "Traceback" in Path(rungs["in_hook"]["log"]).read_text()
    assert rungs["nhwc"]["speedup"] and "Traceback" not in done.stderr
    assert not children_of_this_test()


@pytest.mark.slow
def test_a_fault_on_rank_1_is_blamed_on_rank_1(images):
    flags = plugin_flags(
        {
            "raises": in_hook("assert training.rank == 0, 'only here'"),
            "dies": in_hook("training.rank and os._exit(7)"),
        }
    )
    flags += ["--opt", "raises,dies,set_to_none", "--gpus", 2, "--one-at-a-time"]
    result, done = result_of("ladder", *SMALL, "--data", images, *flags)
    rungs = rungs_of(result)
    assert rungs["raises"]["reason"].startswith("rank 1: AssertionError: only here")
    assert rungs["dies"]["reason"] == "rank 1 exited with code 7"
    assert rungs["set_to_none"]["numerics"] == "same" and rungs["set_to_none"]["rounds"]
    assert "Whole runs alternate" in done.stderr


def start_ladder(images, *flags, module="perfadvisor", **options):
    command = [sys.executable, "-m", module, "ladder", "--model", "convnet", "--device", "cpu"]
    command += ["--data", images, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*map(str, command)], start_new_session=True, **pipes, **options)


def frozen():
    try:
        return [p for p in children_of_this_test() if p.status() == psutil.STATUS_STOPPED]
    except psutil.NoSuchProcess:
        return []


@pytest.mark.slow
def test_two_ladders_at_once_leave_nothing_after_sigkill_or_sigterm(images):
    with tempfile.TemporaryDirectory() as temporary:
        flags = ["--gpus", 2, "--workers", 1, "--opt", "nhwc", "--budget", 900]
        variables = os.environ | {"TMPDIR": temporary}
        ladders = []
        for module in ("perfadvisor", MAIN_MODULE):
            ladders.append(start_ladder(images, *flags, module=module, env=variables))
            wait_for(lambda: len(list(Path().glob("state/*/*/result.json"))) == len(ladders))
        wait_for(lambda: len(frozen()) >= 4)
        assert len(list(Path(temporary).iterdir())) == 2
        for ladder, number in zip(ladders, (signal.SIGKILL, signal.SIGTERM), strict=True):
            assert ladder.poll() is None
            ladder.send_signal(number)
        wait_for(lambda: not children_of_this_test(), seconds=10)
        assert not list(Path(temporary).iterdir())
    assert [ladder.wait() for ladder in ladders] == [-9, 143]


@pytest.mark.slow
def test_ctrl_c_keeps_finished_rungs_and_resume_goes_on(images):
    flags = ["--workers", 0, *plugin_flags({"crawl": CRAWL}), "--opt", "crawl,set_to_none"]
    flags += ["--json", "first.json", "--budget", 900]
    ladder = start_ladder(images, *flags, module=MAIN_MODULE)
    first = Path("first.json")
    wait_for(lambda: first.exists() and "crawl" in rungs_of(json.loads(first.read_text())))
    assert "no interrupted ladder" in perfadvisor("ladder", "--resume", code=2).stderr
    os.killpg(ladder.pid, signal.SIGINT)
    output, errors = ladder.communicate()
    assert ladder.returncode == 130 and "Traceback" not in errors
    assert "crawl" in output and "--resume" in output and not children_of_this_test()

    result, _ = result_of("ladder", "--resume")
    assert result["complete"] and list(rungs_of(result)) == ["baseline", "crawl", "set_to_none"]
    before = json.loads(first.read_text())
    assert rungs_of(result)["crawl"] | {"flop_share": None} == rungs_of(before)["crawl"]
    assert result["invocation"] == before["invocation"]


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The example package and a broken one, installed where only this test looks."""
    source = shutil.copytree(ROOT / "examples/perfadvisor-flush-denormal", tmp_path / "site")
    example = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    broken = {"perfadvisor": {"broken": "not_there.plugin"}}
    for project in (example, {"name": "broken", "version": "1", "entry-points": broken}):
        (record := source / f"{project['name'].replace('-', '_')}-1.dist-info").mkdir()
        (record / "METADATA").write_text("Name: {name}\nVersion: {version}\n".format(**project))
        [(name, module)] = project["entry-points"]["perfadvisor"].items()
        (record / "entry_points.txt").write_text(f"[perfadvisor]\n{name} = {module}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))


@pytest.mark.slow
@pytest.mark.usefixtures("site")
def test_installed_plugins_are_listed_and_a_broken_one_breaks_nothing(images):
    listing, done = result_of("plugins")
    entries = {entry["name"]: entry for entry in listing["plugins"]}
    classic = ["amp", "nhwc", "fused_sgd", "set_to_none", "cudnn_benchmark"]
    assert [name for name in entries if name in classic] == classic
    assert entries["flush_denormal"]["source"] == "perfadvisor-flush-denormal 0.1.0"
    assert "No module named 'not_there'" in entries["broken"]["reason"] and "broken" in done.stdout

    result, _ = result_of("ladder", *SMALL, "--data", images)
    assert list(rungs_of(result))[1:] == [*classic, "broken", "flush_denormal"]
    assert rungs_of(result)["flush_denormal"]["speedup"]
    assert rungs_of(result)["broken"]["verdict"] == "failed"
