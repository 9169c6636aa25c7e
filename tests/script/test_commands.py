import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from helpers import (
    PERFADVISOR,
    ROOT,
    children_of_this_test,
    perfadvisor,
    python,
    result_of,
    rungs_of,
    squeezed,
)

ANYWHERE = "--allow-unprotected"
LOOP = """\
import os, sys, time, torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

class Stream(IterableDataset):
    def __iter__(self):
        return (torch.full((3, 6, 6), index / 100) + torch.arange(6) for index in range(10**6))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(64, 1)

    def forward(self, images):
        return self.head(self.conv(images).view(len(images), -1))

model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for step, images in zip(range(int(sys.argv[1])), DataLoader(Stream(), batch_size=4)):
    optimizer.zero_grad(set_to_none=False)
    model(images).square().mean().backward()
    optimizer.step()
    time.sleep(float(os.environ.get("PAUSE", 0)))
print("done")
"""


@pytest.mark.slow
def test_a_short_script_with_a_view_and_an_unsharded_stream():
    Path("train.py").write_text(LOOP)
    flags = ["--opt", "nhwc,workers=2,set_to_none", ANYWHERE]
    result, done = result_of("ladder", *flags, "--", sys.executable, "train.py", 20)
    rungs = rungs_of(result)
    assert rungs["nhwc"]["verdict"] == "failed"
    assert "(train.py:15); write .reshape(...) instead of .view(...)" in rungs["nhwc"]["reason"]
    assert rungs["workers"]["verdict"] == "changes_results"
    assert "samples are repeated" in rungs["workers"]["reason"]
    assert rungs["set_to_none"]["numerics"] == "same" and rungs["set_to_none"]["rounds"]
    assert "Net (train.py:17)" in done.stderr and "This will take about" in done.stderr


@pytest.mark.slow
def test_the_patch_is_measured_and_the_source_is_left_alone():
    # Far more than any noise, so that the verdict does not depend on this machine's speed.
    slow = "    time.sleep(0.1 * torch.is_anomaly_enabled())\n"
    source = LOOP.replace("model = Net()", "torch.autograd.set_detect_anomaly(True)\nmodel = Net()")
    source = source.replace("    optimizer.step()\n", "    optimizer.step()\n" + slow)
    Path("train.py").write_text(source)
    flags = ["--opt", "anomaly_off", "--patch", "fix.patch", "--total-steps", 40, ANYWHERE]
    result, done = result_of("ladder", *flags, "--", sys.executable, "train.py", 40)
    assert (result["recommended"], result["patch"]["verdict"]) == (["anomaly_off"], "faster")
    assert "train.py:17: torch.autograd.set_detect_anomaly(False)" in done.stdout
    assert result["whole_run_speedup"]["value"] <= result["total"]["value"] + 1e-9
    assert "Whole-run gain" in done.stdout and result["patch"]["speedup"] == result["total"]
    assert "Time saved" in done.stdout and Path("train.py").read_text() == source
    subprocess.run(["patch", "-p1", "-i", "fix.patch"], check=True)
    assert Path("train.py").read_text() == source.replace("anomaly(True)", "anomaly(False)")


@pytest.mark.slow
def test_no_measure_writes_the_edits_that_pass_the_check_and_times_nothing():
    Path("train.py").write_text(LOOP)
    script = [ANYWHERE, "--", sys.executable, "train.py", 20]
    flags = ["--no-measure", "--patch", "fix.patch", "--opt", "set_to_none,workers=2,fused_sgd"]
    result, done = result_of("ladder", *flags, *script)
    assert [(r["name"], r["kept"], r["numerics"], r["rounds"]) for r in result["rungs"][1:]] == [
        ("set_to_none", True, "same", []),
        ("workers", False, "differs", []),
        ("fused_sgd", True, "same", []),
    ]
    patch = Path("fix.patch").read_text()
    assert "set_to_none=True" in patch and "fused=True" in patch and "num_workers" not in patch
    assert (result["recommended"], result["patch"]["numerics"]) == ([], "same")
    assert "not timed" in done.stdout
    assert "with --opt" in perfadvisor("ladder", "--no-measure", *script, code=2).stderr


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("python -I train.py 99", 2, ["cannot attach to python -I"]),
        ("train.py", 2, ["Did you mean python train.py?"]),
        ("env -u PYTHONPATH python train.py 999999", 1, ["could not attach", "PYTHONPATH"]),
        ("python train.py 3", 1, ["ended after 3 steps", "| done"]),
        ("python train.py 0", 1, ["never took a training step", "| done"]),
        ("python train.py many", 1, ["ValueError: invalid literal", "(train.py:19)", "| "]),
        ("python sharded.py 99", 1, ["uses DeepSpeed, which perfadvisor does not support"]),
    ],
)
def test_a_script_that_cannot_be_measured_gets_the_cause(command, code, words):
    Path("train.py").write_text(LOOP)
    Path("sharded.py").write_text(
        LOOP.replace("model = Net()", "Net.__module__ = 'deepspeed.engine'; model = Net()")
    )
    command = [sys.executable if word == "python" else word for word in command.split()]
    done = perfadvisor("ladder", ANYWHERE, "--", *command, code=code)
    assert all(word in done.stderr for word in words), done.stderr
    assert "\nTraceback" not in done.stderr and not children_of_this_test()


@pytest.fixture
def bare_python(tmp_path, monkeypatch):
    """An interpreter with torch and its own sitecustomize, but no perfadvisor, pluggy or nvtx."""
    monkeypatch.delenv("PYTHONPATH")
    venv.create(tmp_path / "bare")
    [packages] = tmp_path.glob("bare/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if (
            not entry.name.startswith(("perfadvisor", "pluggy", "nvtx", "pydantic", "__"))
            and entry.suffix != ".pth"
        ):
            (packages / entry.name).symlink_to(entry)
    (packages / "sitecustomize.py").write_text(
        "import gc, os\ngc.disable()\nos.environ['PAUSE'] = '0.2'\n"
    )
    return tmp_path / "bare/bin/python"


@pytest.mark.slow
def test_compare_times_two_interpreters_and_gates(bare_python):
    Path("train.py").write_text(LOOP)
    commands = [
        "--baseline",
        f"{sys.executable} train.py 9999",
        "--candidate",
        f"{bare_python} train.py 9999",
    ]
    flags = ["--fail-if-slower", 50, ANYWHERE]
    result, done = result_of("compare", *commands, *flags, code=1)
    assert result["speedup"]["high"] < 1 and result["rungs"][0]["candidate_ms"] >= 200
    assert "over the limit of 50%" in done.stderr and "was not checked" in squeezed(done.stdout)


def test_a_resumed_script_is_not_corrupted_by_nhwc_with_a_fused_optimizer():
    source = (ROOT / "examples/scripts/classifier.py").read_text()
    source = source.replace("Dropout(0.3)", "Dropout(0.0)").replace(
        "    data = ",
        "    torch.manual_seed(0)\n    torch.set_default_dtype(torch.float64)\n    data = ",
    )
    Path("train.py").write_text(source)
    script = [sys.executable, "train.py", "1"]
    python(*script[1:])
    shutil.copy("checkpoint.pt", "start.pt")
    python(*script[1:])
    expected = torch.load("checkpoint.pt")
    shutil.copy("start.pt", "checkpoint.pt")
    result, done = result_of("run", "--opt", "nhwc,fused_sgd", "--", *script)
    saved = torch.load("checkpoint.pt")
    assert done.stdout.startswith("epoch 0:") and result["details"] == {
        "fused_sgd": "torch's fused SGD"
    }
    assert saved["model"]["features.3.weight"].is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(saved["model"], expected["model"], atol=1e-9, rtol=0)
    # The script alone must be able to resume from it, too.
    assert saved["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    assert all(
        each["momentum_buffer"].is_contiguous() for each in saved["optimizer"]["state"].values()
    )


def test_the_real_run_passes_on_input_output_signals_and_the_exit_code():
    code = "import signal, sys, time\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(42))\n"
    code += "print(input())\ntime.sleep(600)"
    command = [*PERFADVISOR, "run", "--", sys.executable, "-uc", code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        print("hello", file=run.stdin, flush=True)
        assert run.stdout.readline() == "hello\n"
        os.kill(run.pid, signal.SIGTERM)
        assert run.wait() == 42
    assert "nothing was applied" in perfadvisor("run", "--opt", "nhwc", "--", "true").stderr


@pytest.mark.slow
def test_compile_takes_effect_and_reports_its_cost():
    """The graphs are captured, and then run as they are: generating code takes half a minute."""
    source = LOOP.replace("return self.head(", "print(end='')\n        return self.head(")
    stance = "torch.compiler.set_stance(force_backend='aot_eager')"
    Path("train.py").write_text(source.replace("model = Net()", f"{stance}\nmodel = Net()"))
    result, _ = result_of("run", "--opt", "compile", "--", sys.executable, "train.py", 6)
    assert "0 recompiles, 1 graph breaks" in result["details"]["compile"]
