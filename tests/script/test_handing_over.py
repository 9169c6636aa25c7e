"""Edits and options are run before they are handed over."""

import gc
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import perfadvisor, python, result_of, squeezed, write_plugin

SOURCE = """\
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("-j", "--jobs", type=int, default=0)
parser.add_argument("--channels-last", action="store_true", help="which it ignores")
args = parser.parse_args()
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3)

    def forward(self, x):
        return {"maps": self.conv(x), "count": len(x)}

net = Net()
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for x in torch.utils.data.DataLoader(torch.randn(160, 2, 5, 5), 4, num_workers=args.jobs):
    optimizer.zero_grad()
    out = net(x)
    out["maps"].square().mean().backward()
    optimizer.step()
print(out["maps"].detach().numpy().dtype)
"""
SCRIPT = [sys.executable, "train.py"]


def hand_over(source, *flags):
    Path("train.py").write_text(source)
    script = ["--allow-unprotected", "--", *SCRIPT]
    return result_of("ladder", "--no-measure", "--patch", "p.patch", *flags, *script)


@pytest.mark.slow
def test_a_flag_is_advised_only_if_it_works_and_the_patch_runs_to_the_end():
    result, done = hand_over(SOURCE, "--opt", "workers=1,nhwc,amp")
    found = [
        (each["optimization"], each["in_command"], each["in_patch"]) for each in result["edits"]
    ]
    assert sorted(found) == [("amp", False, True), ("nhwc", False, True), ("workers", True, False)]
    assert result["own_command"].endswith("train.py --jobs 1")
    assert any("--channels-last), but it does not turn nhwc on" in w for w in result["warnings"])
    assert result["patch"]["numerics"] == "same"
    assert "perfadvisor verify --patch p.patch" in done.stdout
    assert result["optimized_command"] == [*SCRIPT, "--jobs", "1"]
    ending = f"Apply the patch: patch -p1 < p.patch Then run your training: {result['own_command']}"
    assert squeezed(done.stdout).endswith(ending)
    subprocess.run(["patch", "-p1", "-i", "p.patch"], check=True)
    assert python("train.py", "--jobs", 1).stdout == "float32\n"


@pytest.mark.slow
@pytest.mark.parametrize(("change", "is_taken"), [("pad(rows, (0, 2))", True), ("-rows", False)])
def test_an_own_option_may_pad_its_batches_but_not_change_them(change, is_taken):
    source = f"""import argparse, torch
from torch.nn.functional import pad
parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=0)
workers, rows = parser.parse_args().workers, torch.randn(160, 3)
net = torch.nn.Linear(3, 3)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for x in torch.utils.data.DataLoader({change} if workers else rows, 4, num_workers=workers):
    optimizer.zero_grad()
    net(x[:, :3]).sum().backward()
    optimizer.step()
"""
    result, _ = hand_over(source, "--opt", "workers=1")
    assert bool(result["own_command"]) == is_taken


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ("'model', '{model}.missing()'", "the script then fails: AttributeError"),
        ("'optimizer', 'momentum=0.5'", "does not train as measured: momentum is 0.5"),
    ],
)
def test_an_edit_that_is_not_what_was_measured_is_withheld(edit, reason):
    plugin = write_plugin("mine", "from perfadvisor import Edit", f"patch=[Edit({edit})]")
    result, _ = hand_over(SOURCE, "--plugin", plugin, "--opt", "mine,fused_sgd")
    edits = {each["optimization"]: each for each in result["edits"]}
    assert reason in edits["mine"]["withheld"] and edits["fused_sgd"]["in_patch"]
    assert Path("p.patch").read_text().count("\n+") == 2  # with its heading
    run = ["perfadvisor", "run", "--opt", "mine", "--plugin", str(plugin), "--"]
    assert result["optimized_command"] == [*run, *SCRIPT]


@pytest.mark.slow
def test_an_output_that_stays_in_16_bits_withholds_the_whole_patch():
    source = SOURCE.replace("self.conv(x), ", "[self.conv(x)], ").replace('["maps"]', '["maps"][0]')
    result, done = hand_over(source, "--opt", "amp")
    assert "out['maps'][0] is then torch.bfloat16" in result["edits"][0]["withheld"]
    assert "Apply the patch" not in done.stdout and not Path("p.patch").exists()
    assert result["optimized_command"] == ["perfadvisor", "run", "--opt", "amp", "--", *SCRIPT]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_a_loader_that_a_library_rebuilds_is_edited_where_it_is_written():
    loop = (
        "for x in torch.utils.data.DataLoader(torch.randn(160, 2, 5, 5), 4, num_workers=args.jobs)"
    )
    prepared = (
        "import accelerate\nown = torch.utils.data.DataLoader(torch.randn(160, 2, 5, 5), 4)\n"
    )
    prepared += "for x in accelerate.Accelerator(cpu=True).prepare(own)"
    result, _ = hand_over(SOURCE.replace(loop, prepared), "--opt", "workers=1")
    assert [(each["line"], each["in_patch"]) for each in result["edits"]] == [(20, True)]


@pytest.mark.slow
def test_a_notebooks_edited_copy_is_checked_and_runs_to_its_end():
    first, second = SOURCE.replace("args.jobs", "0").split("net = Net()")
    sources = ["%matplotlib inline", first, f"net = Net(){second}"]
    cells = [{"cell_type": "code", "source": each} for each in sources]
    Path("train.ipynb").write_text(before := json.dumps({"cells": cells, "nbformat": 4}))
    flags = ["--no-measure", "--opt", "fused_sgd,amp", "--patch", "p.patch", "--allow-unprotected"]
    result, done = result_of("ladder", *flags, "--", "train.ipynb")
    assert result["optimized_command"] == ["train.optimized.ipynb"]
    assert result["patch"]["numerics"] == "same" and not Path("p.patch").exists()
    assert squeezed(done.stdout).endswith("copy of the notebook: train.optimized.ipynb")
    assert Path("train.ipynb").read_text() == before
    ran = python("-m", "perfadvisor.worker.notebook", "train.optimized.ipynb")
    assert ran.stdout == "float32\n" and "fused=True" in Path("train.optimized.ipynb").read_text()


FORMULAS = """\
import torch
import torch.nn.functional as F

class Swish(torch.nn.Module):
    def forward(self, values):
        "A formula."
        return values * torch.sigmoid(values)

class Net(torch.nn.Sequential):
    def forward(self, x):
        x = F.dropout(x, p=0.25, training=self.training)
        return F.dropout(super().forward(x), 0.1, self.training)

net = Net(torch.nn.Linear(300, 4), Swish(), torch.nn.Linear(4, 1))
features = (torch.rand(300, 300) < 0.05).float()
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for _ in range(40):
    optimizer.zero_grad()
    net(features).square().mean().backward()
    optimizer.step()
"""


def test_a_formula_and_a_sparse_inputs_dropout_are_edited_where_they_stand():
    result, _ = hand_over(FORMULAS, "--opt", "fused_activation,sparse_dropout")
    assert (result["optimized_command"], result["patch"]["numerics"]) == (SCRIPT, "same")
    subprocess.run(["patch", "-p1", "-i", "p.patch"], check=True)
    source, names = Path("train.py").read_text(), {}
    assert "return torch.nn.functional.silu(values)" in source
    assert "x = sparse_dropout(x, p=0.25," in source and "return F.dropout(super()" in source
    exec(source, names)
    features, dropout = names["features"].T, names["sparse_dropout"]
    dropped = dropout(features, 0.25)
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert abs(dropped.sum() / features.sum() - 1) < 0.05 and not dropped[features == 0].any()
    assert dropout(features, 0.25, False).equal(features)


def test_edits_at_a_site_join_others_in_a_script_that_is_named_by_a_relative_path():
    source = FORMULAS.replace(
        "return values * torch.sigmoid(values)", "return(values * F.sigmoid(values))"
    )
    Path("train.py").write_text(source.replace("optim.SGD", "optim.Adam"))
    flags = [
        "--no-measure",
        "--patch",
        "p.patch",
        "--opt",
        "fused_activation,sparse_dropout,fused_adam",
    ]
    result, _ = result_of(
        "ladder", *flags, "--allow-unprotected", "--", sys.executable, "./train.py"
    )
    assert result["left_to_run"] == [] and Path("p.patch").read_text().count("+++") == 1


@pytest.mark.parametrize(
    ("formula", "dropout"),
    [
        (('"A formula."', "values = values * 1"), "x = torch.nn.Dropout()(x)"),
        (
            ("self, values", "self, values, *, beta=1"),
            "dropout = __import__('functools').partial(F.dropout, p=0.2); x = dropout(x)",
        ),
    ],
)
def test_what_an_edit_would_change_the_meaning_of_is_left_to_run(formula, dropout):
    source = FORMULAS.replace(*formula)
    source = source.replace("x = F.dropout(x, p=0.25, training=self.training)", dropout)
    result, _ = hand_over(source, "--opt", "fused_activation,sparse_dropout")
    assert result["left_to_run"] == ["fused_activation", "sparse_dropout"]


@pytest.mark.parametrize("ending", ["net(features).sum().backward()", "os.fork() or os._exit(0)"])
def test_run_postpones_full_collections_only_while_the_script_starts(ending):
    setup, report = FORMULAS.partition("for _")[0], "print(gc.get_threshold()[2], flush=True)"
    Path("train.py").write_text(f"import gc, os\n{setup}{report}\n{ending}\n{report}")
    done = perfadvisor("run", "--opt", "sparse_dropout", "--", *SCRIPT, cold=True)
    starting, later = map(int, done.stdout.split())
    assert starting > later == gc.get_threshold()[2] and "no effect" not in done.stderr
