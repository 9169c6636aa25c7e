import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    SMALL,
    children_of_this_test,
    perfadvisor,
    result_of,
    squeezed,
    start_python,
    write_plugin,
)

from perfadvisor.errors import BadInput
from perfadvisor.script.editing.patch_file import patched_copies

SCRIPT = ["--allow-unprotected", "--", sys.executable, "train.py"]
#: It is not seeded, and has dropout, a loader, a scaler, validation and a checkpoint.
SOURCE = """\
import torch
from torch import nn

rows = torch.randn(256, 8)
data = torch.utils.data.TensorDataset(rows, rows[:, :1] * rows[:, 1:2])
net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.02), nn.Linear(64, 1))
optimizer, scaler = torch.optim.Adam(net.parameters(), lr=0.003), torch.amp.GradScaler("cpu")
for epoch in range(20):
    for x, y in torch.utils.data.DataLoader(data, 32, shuffle=True):
        optimizer.zero_grad()
        scaler.scale((net(x) - y).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
torch.save(net.state_dict(), "model.pt")
"""


@pytest.fixture(autouse=True)
def script(own_folder):
    Path("train.py").write_text(SOURCE)


def diff(old, new, source=SOURCE):
    Path("new.py").write_text(source.replace(old, new))
    command = ["diff", "-u", "--label=a/train.py", "--label=b/train.py", "train.py", "new.py"]
    Path("my.patch").write_bytes(subprocess.run(command, capture_output=True).stdout)


@pytest.mark.slow
def test_a_correct_stack_is_the_same_and_the_files_are_left_alone():
    result, done = result_of("verify", "--opt", "fused_adam,amp", "--html", "page.html", *SCRIPT)
    assert (result["verdict"], result["first_step"], result["steps"]) == ("same", None, 160)
    losses = result["curves"]["baseline"]
    assert losses[-1] < losses[0] / 2 < 2 and result["curves"]["reruns"][0] != losses
    assert result["speedup"]["low"] < result["speedup"]["value"] and "|xx" in done.stdout.replace(
        " ", ""
    )
    assert "training loss" in Path("page.html").read_text()
    assert "stays within tolerance" in squeezed(perfadvisor("report", "result.json").stdout)
    assert not Path("model.pt").exists() and not children_of_this_test()


@pytest.mark.slow
def test_a_fault_that_begins_late_differs_from_there():
    body = """
        steps = []

        @hookimpl
        def perfadvisor_optimizer_step():
            steps.append(1)
            return len(steps) > 40 or None
    """
    flags = ["--plugin", write_plugin("tired", body), "--opt", "tired", "--steps", 120]
    result, _ = result_of("verify", *flags, *SCRIPT, code=1)
    assert (result["verdict"], result["steps"]) == ("differs", 120)
    assert 40 < result["first_step"] < 80


def test_a_patch_that_fails_while_saving_is_named_with_its_line():
    diff("net.state_dict()", "net.states()")
    result, _ = result_of("verify", "--patch", "my.patch", *SCRIPT, code=1)
    assert (result["verdict"], result["first_step"], result["speedup"]) == ("failed", 160, None)
    assert "(train.py:14)" in result["reason"] and "states" in Path(result["log"]).read_text()
    assert Path("train.py").read_text() == SOURCE


def test_an_optimization_that_falls_back_fails_at_that_step():
    body = """
        @hookimpl
        def perfadvisor_epoch(training, epochs=[]):
            epochs.append(1)
            if len(epochs) > 3:
                training.step_aside("shy", "it is late")
    """
    flags = ["--plugin", write_plugin("shy", body), "--opt", "shy"]
    result, _ = result_of("verify", *flags, *SCRIPT, code=1)
    assert (result["verdict"], result["first_step"]) == ("failed", 24)


@pytest.mark.slow
def test_the_workload_is_verified_too(images):
    flags = ["--opt", "nhwc,fused_sgd", "--steps", 24, "--batch-size", 16, "--data", images]
    result, _ = result_of("verify", *flags, *SMALL)
    assert (result["verdict"], result["steps"]) == ("same", 24)


@pytest.mark.parametrize(
    ("words", "message"),
    [(SCRIPT, "nothing to verify"), (["--patch", "my.patch"], "for your own script")],
)
def test_bad_flags_get_one_message(words, message):
    assert message in perfadvisor("verify", *words, code=2).stderr


@pytest.mark.parametrize(("start", "newline"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_a_patch_applies_as_an_editor_saved_it(tmp_path, start, newline):
    diff("0.003", "0.004")
    Path("my.patch").write_bytes(start + Path("my.patch").read_bytes().replace(b"\n", newline))
    [copy] = patched_copies(Path("my.patch"), tmp_path / "copies").values()
    assert Path(copy).read_text() == Path("new.py").read_text()


def test_a_patch_that_does_not_fit_says_why(tmp_path):
    diff("0.003", "0.004")
    Path("new.py").replace("train.py")
    Path("far.patch").write_text(Path("my.patch").read_text().replace("/train", "/../train"))
    faults = {
        "my.patch": "applied already",
        "train.py": "not a unified",
        "far.patch": "not a file in",
    }
    for name, message in (faults | {"none": "cannot read"}).items():
        with pytest.raises(BadInput, match=message):
            patched_copies(Path(name), tmp_path / "copies")


@pytest.mark.slow
def test_steps_that_a_scaler_skips_at_the_start_are_counted():
    Path("train.py").write_text(source := SOURCE.replace(".mean())", ".mean() * 100)"))
    diff('GradScaler("cpu")', 'GradScaler("cpu", 2.0**127)', source)
    flags = ["--patch", "my.patch", "--json", "result.json"]
    start_python("-m", "perfadvisor", "verify", *flags, *SCRIPT).communicate()
    result = json.loads(Path("result.json").read_text())
    assert result["curves"]["candidate"][0] == pytest.approx(result["curves"]["baseline"][0], 0.1)
    assert result["curves"]["steps"][-1] == 156
