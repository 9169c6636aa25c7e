"""The peak, growth, running out of memory, and fitting into a limit."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import perfadvisor, result_of

from perfadvisor.worker.memory import growing_names
from perfadvisor.worker.memory.ledger import Ledger

COMMAND = ["--allow-unprotected", "--", sys.executable, "train.py"]
MIB = 2**20
SCRIPT = """import collections, os, resource, torch
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
def block(n): return nn.Sequential(nn.Linear(16, n), nn.Tanh(), {layer}, nn.Linear(n, 16))
model = nn.Sequential(*(blocks := [block({width}) for _ in range(4)]))
optimizer = torch.optim.Adam(model.parameters())
kept, total, step = {kept}, 0, 0
for epoch in range({epochs}):
    model.train()
    {each_epoch}
    for inputs in DataLoader(torch.randn({batches} * {batch}, 16), {batch}):
        loss = nn.functional.mse_loss(outputs := model(inputs), inputs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        {each_step}
        step += 1
    model.eval()
    {validation}
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print("loss", round(loss.item(), 4), "peak", peak)
"""
SMALL = {
    "width": 64,
    "batch": 32,
    "batches": 50,
    "epochs": 400,
    "kept": "[]",
    "layer": "nn.Identity()",
}
#: Each block keeps one tensor of 64 MiB.
LARGE = {"width": 4096, "batch": 4096, "batches": 6, "epochs": 4}


def write_script(**changes):
    lines = dict.fromkeys(("each_epoch", "each_step", "validation"), "pass")
    Path("train.py").write_text(SCRIPT.format(**SMALL | lines | changes))


def advise(*flags, **options):
    result, _ = result_of("advise", *flags, *COMMAND, **options)
    return result["memory"], {finding["id"]: finding for finding in result["findings"]}


def loss_and_peak(command):
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    loss, peak = re.search(r"loss (\S+) peak (\d+)", printed).groups()
    return float(loss), int(peak) * 1024


def test_the_ledger_knows_what_was_alive_at_each_activitys_peak():
    ledger = Ledger()
    ledger.allocate(1, 10, None)
    ledger.activity = "training"
    ledger.allocate(2, 100, None)
    ledger.allocate(3, 50, None)
    ledger.label([3], "gradients")
    ledger.free_soon(2), ledger.free_soon(3)
    ledger.activity = "validation"
    ledger.allocate(2, 70, None)
    by_activity = {
        activity: {group.kind: group.bytes for group in ledger.alive_at(peak)}
        for activity, peak in ledger.peaks.items()
    }
    assert by_activity == {
        "start-up": {"other": 10},
        "training": {"activations": 100, "gradients": 50, "other": 10},
        "validation": {"activations": 70, "other": 10},
    }


@pytest.mark.slow
def test_the_peak_is_the_systems_own_and_is_split_by_line():
    write_script(**LARGE)
    memory, findings = advise("--html", "page.html", cold=True)
    assert memory["peak_bytes"] == pytest.approx(loss_and_peak(COMMAND[2:])[1], rel=0.1)
    assert memory["activity"] == "training" and 256 * MIB <= memory["activations"] <= 450 * MIB
    assert memory["optimizer"] == pytest.approx(2 * memory["weights"], rel=0.01)
    assert memory["lines"][0]["where"]["line"] == 13 and "memory_growth" not in findings
    assert "The memory of tensors through one step" in Path("page.html").read_text()


@pytest.mark.slow
def test_validation_with_gradients_is_named_as_the_peak():
    validation = "sum([model(x).sum() for x in DataLoader(torch.ones(40_000, 16), 500)]).item()"
    write_script(width=1024, validation=validation)
    memory, findings = advise("--budget", 16)
    assert (
        memory["activity"] == "validation" and next(iter(findings)) == "validation_with_gradients"
    )
    assert findings["validation_with_gradients"]["where"]["line"] == 20


MEBIBYTE = "(outputs.sum() * torch.ones(2**18)).exp()"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "advice"),
    [
        ({"each_step": f"kept.append({MEBIBYTE}.mean())"}, "detach"),
        ({"each_step": f"total += {MEBIBYTE}.mean()"}, "detach"),
        ({"each_step": f"total = total + {MEBIBYTE}.mean()"}, "detach"),
        ({"each_step": f"kept.append({MEBIBYTE}.mean()); len(kept) > 9 and str(step)"}, "detach"),
        ({"each_step": f"kept[step] = {{'score': {MEBIBYTE}.mean()}}", "kept": "{}"}, "detach"),
        ({"each_step": "kept.append(torch.ones(2**18).numpy())"}, "running sum"),
    ],
)
def test_growth_is_reported_with_its_rate_and_the_line_that_keeps_it(script, advice):
    write_script(**script)
    memory, findings = advise("--budget", 20)
    assert findings["memory_growth"]["where"]["line"] == 17
    assert advice in findings["memory_growth"]["edit"]
    assert 0.9 * MIB < memory["growth"]["bytes_per_step"] < 4 * MIB
    assert memory["growth"]["runs_out_at_step"] < memory["limit_bytes"] / MIB * 1.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        {"each_step": "kept.append(torch.ones(2**18))", "kept": "collections.deque(maxlen=900)"},
        {"each_step": "kept.append(torch.ones(2**18)); len(kept) > 900 and kept.pop(0)"},
        {"each_step": "step < 150 and kept.append(torch.ones(2**18))"},
        {"each_step": "kept[step % 900] = torch.ones(2**18)", "kept": "{}"},
        {"each_step": "kept.append(torch.ones(2**18))", "each_epoch": "kept = []"},
        {"each_step": "kept.append(loss.detach())"},
    ],
)
def test_memory_that_levels_off_or_stays_small_is_not_blamed(script):
    write_script(**script)
    assert "memory_growth" not in advise("--budget", 20)[1]


#: The allocator fails once 200 MiB more are taken than at the start of the training.
LIMITED = (
    "step or resource.setrlimit(resource.RLIMIT_DATA, [int(open('/proc/self/status').read()"
    ".split('VmData:')[1].split()[0]) * 1024 + 200 * 2**20] * 2)"
)
#: As at a container's limit, the process is killed without a word.
KILLED = (
    "blocks[3].register_forward_pre_hook("
    "lambda _, x: os.kill(os.getpid(), 9) if len(x[0]) > 2000 else None)"
)


@pytest.mark.parametrize("how", [LIMITED, pytest.param(KILLED, marks=pytest.mark.slow)])
def test_a_script_that_dies_for_lack_of_memory_gets_its_answer(how):
    write_script(**LARGE, each_epoch=how)
    memory, findings = advise("--markdown", "page.md")
    finding = findings["out_of_memory"]
    assert finding["where"]["line"] == memory["lines"][0]["where"]["line"] == 13
    assert memory["activations"] >= 128 * MIB
    assert re.search(r"A batch of (2048|1024|256) fits", finding["evidence"])
    assert memory["asked_bytes"] == (64 * MIB if how == LIMITED else None)
    assert "Out of memory" in Path("page.md").read_text()
    assert "Out of memory" in perfadvisor("report", "result.json").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "means"),
    [("nn.Identity()", None), ("nn.BatchNorm1d(4096)", "activation_checkpointing")],
)
def test_the_handed_over_command_fits_and_gives_the_same_loss(layer, means):
    write_script(**LARGE | {"epochs": 2, "layer": layer})
    loss, peak = loss_and_peak(COMMAND[2:])
    limit = peak - (150 if means is None else 200) * MIB
    flags = ["--max-memory", limit / 2**30, "--opt", "micro_batches,activation_checkpointing"]
    result, _ = result_of("optimize", *flags, *COMMAND, cold=True)
    assert result["numerics"] == "same" and result["recommended"] == [
        means or result["recommended"][0]
    ]
    assert means is None or "batch norm" in result["dropped"]["micro_batches"]
    fitted_loss, fitted_peak = loss_and_peak([sys.executable, "-m", *result["optimized_command"]])
    assert fitted_loss == pytest.approx(loss, abs=2e-4) and fitted_peak < limit


@pytest.mark.slow
def test_if_nothing_fits_it_says_the_least_that_would():
    write_script(**LARGE | {"batch": 1024})
    result, done = result_of(
        "optimize", "--max-memory", 0.05, "--opt", "micro_batches", *COMMAND, code=1
    )
    assert result["optimized_command"] is None and result["least_memory_bytes"] > 0.05 * 2**30
    assert "The least that would do" in " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("before", "after", "is_bounded", "is_reset"),
    [
        ("pass", "if len(kept) > 9: print(kept[-9:])", False, False),
        ("pass", "if len(kept) > 9: kept = []", True, True),
        ("pass", "kept = kept[-9:]", True, False),
        ("pass", "len(kept) > 9 and kept.pop(0)", True, False),
        ("kept = []", "pass", False, True),
    ],
)
def test_the_source_shows_whether_a_list_is_limited(before, after, is_bounded, is_reset):
    file = Path("loop.py").resolve()
    file.write_text(
        f"kept = []\nfor epoch in a:\n  {before}\n  for x in b:\n    kept.append(x)\n    {after}\n"
    )
    assert growing_names.is_bounded(str(file), 5) is is_bounded
    assert growing_names.is_reset(str(file), 5) is is_reset


@pytest.mark.slow
def test_the_peak_includes_memory_that_levels_off_only_after_many_steps():
    fills = "step < 90 and kept.append(bytearray(b'x') * 6 * 2**20); __import__('time').sleep(0.04)"
    write_script(each_step=fills, batches=200, epochs=1)
    memory, _ = advise(cold=True)
    assert memory["peak_bytes"] == pytest.approx(loss_and_peak(COMMAND[2:])[1], rel=0.1)


@pytest.mark.slow
def test_validation_is_reached_through_a_wrapper_that_is_a_batch_ahead():
    write_script(
        each_step="__import__('time').sleep(0.8)",
        validation="with torch.no_grad(): model(torch.ones(2**20, 16))",
    )
    script = Path("train.py").read_text().replace("in DataLoader(", "in ahead(")
    wrapper = "def ahead(*how): return (x for x, _ in pairwise(chain(DataLoader(*how), [0])))\n"
    Path("train.py").write_text(f"from itertools import chain, pairwise\n{wrapper}{script}")
    result, _ = result_of("optimize", "--opt", "fused_adam", "--budget", 40, *COMMAND)
    assert result["peak_memory_bytes"]["before"] > 800 * MIB
