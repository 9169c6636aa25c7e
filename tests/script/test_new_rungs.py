"""The rungs for transformers, and the script's own switches, in whole commands."""

import shlex
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, perfadvisor, python, result_of, rungs_of, squeezed

SCRIPT = [sys.executable, ROOT / "examples/scripts/language_model.py"]
UNPROTECTED = "--allow-unprotected"


@pytest.mark.slow
def test_each_is_found_by_watching_and_passes_the_check():
    names = "trim_padding,checkpointing_off,sdpa,chunked_loss,bucket_by_length"
    flags = ["--no-measure", "--opt", f"{names},prefetch,ddp_no_unused", UNPROTECTED]
    result, _ = result_of("ladder", *flags, "--", *SCRIPT)
    found = {name: rung["numerics"] for name, rung in rungs_of(result).items() if rung["kept"]}
    same = dict.fromkeys(names.split(","), "same")
    assert found == {"baseline": None, **same, "bucket_by_length": "unclear"}
    assert result["total_numerics"] == "same"
    assert "checkpoint" in rungs_of(result)["prefetch"]["reason"]
    assert result["rungs"][0]["tokens_per_second"] > 4 * result["rungs"][0]["samples_per_second"]


OWN = """\
import argparse, os, time, torch
parser = argparse.ArgumentParser()
for name, usual in (("--batch", 4), ("--accumulate", 2), ("--lr", 0.1), ("--pause", 0.002)):
    parser.add_argument(name, type=type(usual), default=usual)
args = parser.parse_args()
torch.manual_seed(0)
rows = torch.utils.data.TensorDataset(torch.randn(4096, 3), torch.randn(4096, 1))
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), args.lr)
for epoch in range(99):
    for number, (x, y) in enumerate(torch.utils.data.DataLoader(rows, args.batch, shuffle=True), 1):
        time.sleep(args.pause * args.batch / 8 + float(os.environ.get("NAP", 0.02)))
        ((model(x) - y).square().mean() / args.accumulate).backward()
        if number % args.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.mark.slow
def test_the_scripts_own_switches_are_checked_like_any_rung():
    Path("own.py").write_text(OWN)
    tries = ["--try", "--batch 8 --accumulate 1", "--try", "--lr 0.2", "--try", "--nothing"]
    result, done = result_of(
        "ladder",
        "--no-measure",
        *tries,
        "--try-env",
        "NAP=0",
        UNPROTECTED,
        "--",
        sys.executable,
        "own.py",
    )
    _, split, rate, unknown, nap = result["rungs"]
    assert (split["numerics"], nap["numerics"], result["total_numerics"]) == ("same",) * 3
    assert rate["verdict"] == "changes_results" and "lr is 0.2" in rate["reason"]
    assert unknown["verdict"] == "failed"
    assert result["own_command"] == f"env NAP=0 {sys.executable} own.py --batch 8 --accumulate 1"
    [proof] = result["verify_commands"]
    assert shlex.split(proof)[2:5] == ["--candidate", result["own_command"], "--"]
    assert "set NAP=0" in done.stdout


@pytest.mark.slow
def test_another_batch_is_compared_by_samples_a_second_and_called_another_training():
    Path("own.py").write_text(OWN)
    flags = ["--opt", "none", "--try", "--batch 1", UNPROTECTED]
    result, done = result_of("ladder", *flags, "--", sys.executable, "own.py")
    baseline, rung = result["rungs"]
    assert rung["another_training"] and "another training" in squeezed(done.stdout)
    assert {(each["reference_work"], each["candidate_work"]) for each in rung["rounds"]} == {(8, 2)}
    assert rung["samples_per_second"] * rung["step_ms"] == pytest.approx(2000)
    rates = rung["samples_per_second"] / baseline["samples_per_second"]
    assert rates == pytest.approx(rung["speedup"]["value"])
    steps = [
        sum(each[f"{side}_ms"] for each in rung["rounds"]) for side in ("reference", "candidate")
    ]
    assert rates == pytest.approx(steps[0] / steps[1] / 4, rel=0.2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--try=--amp"], "for your own script"),
        (["--try", "'open", "--", "python", "-V"], "cannot be read"),
        (["--try-env", "NAME", "--", "python", "-V"], "NAME=VALUE"),
        (["--try=--amp", "--", "sh", "-c", "python a.py"], "sh -c ignores"),
    ],
)
def test_a_wrong_try_is_refused(words, cause):
    assert cause in perfadvisor("ladder", *words, code=2).stderr


REAL = """\
import sys, torch, perfadvisor
from torch import nn
device = sys.argv[1]
if device == "cpu":
    import fake_graphs
    fake_graphs.install()
torch.manual_seed(0)
torch.compiler.set_stance(force_backend="aot_eager")
perfadvisor.apply(*sys.argv[3:])

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
    def forward(self, x):
        return self.norm(self.layer(x)).tanh()

class Noisy:
    def __len__(self): return 43
    def __getitem__(self, index): return torch.randn(4) + index % 3

net = nn.Sequential(Block(), Block(), Block()).to(device)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, eps=1e-3, fused=True)
schedule, losses = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), []
for epoch in range(4):
    net.train()
    for number, x in enumerate(torch.utils.data.DataLoader(Noisy(), 4, shuffle=True)):
        x = x.to(device)
        loss = (net(x) - x).square().mean() + (net(-x).mean() if number == 7 else 0)
        loss.backward()
        losses.append(loss.detach())
        if number % 2:
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
    losses.append(net.eval()(torch.randn(4, 4).to(device)).sum().detach())
torch.save([net.state_dict(), losses], sys.argv[2])
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "detail"),
    [
        ("cuda_graphs", "both passes and the optimizer; 12 calls ran without a graph"),
        ("prefetch", None),
        ("compile_blocks", "3 blocks compiled in"),
    ],
)
def test_a_real_run_ends_with_the_same_weights_and_losses(device, name, detail):
    """It accumulates, clips, validates, calls its model twice, and has a short last batch."""
    ask = """
from perfadvisor.worker.probe.attach import probe_of_this_process as probe
for plugin in probe().phases.stack.plugins:
    print(*(plugin.call(hook, training=probe().training) for hook in ("in_effect", "detail")))
"""
    Path("train.py").write_text(REAL + ask)
    python("train.py", device, "alone.pt")
    done = python("train.py", device, "with.pt", name)
    assert done.stdout.startswith(f"True {detail}") and "perfadvisor:" not in done.stderr
    torch.testing.assert_close(torch.load("with.pt"), torch.load("alone.pt"), atol=2e-4, rtol=1e-3)


UNUSED = """\
import sys, torch
torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:29511", rank=0, world_size=1)
net = torch.nn.Sequential(torch.nn.Linear(2, 2))
if sys.argv[1:]:
    net.spare = torch.nn.Parameter(torch.ones(1))
net = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
while True:
    net(torch.randn(4, 2)).square().sum().backward()
    optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.slow
def test_ddp_stops_looking_only_where_nothing_is_unused():
    Path("ddp.py").write_text(UNUSED)
    words = [
        "--no-measure",
        "--opt",
        "ddp_no_unused",
        "--patch",
        "p",
        UNPROTECTED,
        "--",
        sys.executable,
    ]
    result, _ = result_of("ladder", *words, "ddp.py")
    assert result["patch"]["numerics"] == "same"
    assert (
        "+net = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=False)"
        in (Path("p").read_text())
    )
    result, _ = result_of("ladder", *words, "ddp.py", "unused")
    assert "spare gets no gradient" in result["rungs"][1]["reason"]
