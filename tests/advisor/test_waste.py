"""Needless work: its findings, and the cases in which removing it would change the training."""

import sys
import textwrap
from pathlib import Path

import pytest
from helpers import perfadvisor, result_of, rungs_of

from perfadvisor.advisor.live.growth import keeps_growing
from perfadvisor.report.time_split_rows import time_split_rows
from perfadvisor.results.time_split import TimeSplit

COMMAND = ["--", sys.executable, "train.py"]
PROBE = """
import gc, time, torch
from torch import nn
torch.manual_seed(0)
backbone = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
head = nn.Linear(512, 2).requires_grad_()
optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
inputs, seen = torch.randn(64, 512), []
for step in range({steps}):
    loss = head(backbone(inputs)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    {inside}
    optimizer.step()
print("loss", loss.item(), backbone[0].weight.sum().item())
"""


def write_probe(inside="", steps=100_000):
    Path("train.py").write_text(PROBE.format(inside=inside, steps=steps))


def findings(budget=8):
    result, _ = result_of("advise", "--allow-unprotected", "--budget", budget, *COMMAND)
    return {finding["id"]: finding for finding in result["findings"]}


def check(name):
    result, _ = result_of("ladder", "--no-measure", "--allow-unprotected", "--opt", name, *COMMAND)
    return rungs_of(result)[name]


def real_run(name):
    done = perfadvisor("run", "--opt", name, *COMMAND)
    return [line for line in done.stdout.splitlines() if line.startswith("loss")], done.stderr


@pytest.mark.slow
def test_gradients_that_no_optimizer_reads_are_found_with_their_line():
    write_probe()
    found = findings()
    assert found["unused_gradients"]["optimizations"] == ["freeze_unused"]
    assert found["unused_gradients"]["where"]["line"] == 10
    assert "1,050,624 parameters" in found["unused_gradients"]["evidence"]
    assert not {"slowing_down", "dense_table", "cleanup_every_step"} & set(found)


def test_freezing_them_trains_the_same():
    write_probe(steps=40)
    assert check("freeze_unused")["numerics"] == "same"
    assert real_run("freeze_unused")[0] == real_run("none")[0] != []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inside", "reason"),
    [
        ("nn.utils.clip_grad_norm_([*backbone.parameters(), *head.parameters()], 1e9)", "clip"),
        ("if step == 30: backbone[0].weight.data -= backbone[0].weight.grad", "train.py:13 uses"),
        ("if step == 30: optimizer.add_param_group({'params': backbone.parameters()})", "uses add"),
        ("if step == 30: backbone.requires_grad_(False)", "uses requires_grad_"),
        ("if step == 30: from torch.nn.utils import clip_grad_norm_ as clip", "imports clip"),
        ("if step == 30: optimizer = torch.optim.SGD(backbone.parameters())", "another optimizer"),
    ],
)
def test_nothing_is_frozen_if_the_script_could_come_to_use_the_gradients(inside, reason):
    write_probe(inside, steps=40)
    lines, warnings = real_run("freeze_unused")
    assert lines == real_run("none")[0] != [] and reason in warnings


@pytest.mark.slow
def test_a_copy_of_the_model_is_not_frozen():
    copied = "__import__('copy').deepcopy(backbone)(inputs).grad_fn is not None"
    write_probe(f"step == 5 and print('loss', {copied})", steps=9)
    lines, warnings = real_run("freeze_unused")
    assert lines[0] == "loss True" and "falls back" not in warnings


@pytest.mark.slow
def test_a_ladder_refuses_it_for_a_script_that_clips():
    write_probe("nn.utils.clip_grad_norm_(backbone.parameters(), 1e9)")
    rung = check("freeze_unused")
    assert rung["verdict"] == "unavailable" and "clip" in rung["reason"]


@pytest.mark.slow
def test_a_collection_in_every_step_is_found_and_can_be_skipped():
    write_probe("gc.collect(); time.sleep(0.02)")
    found = findings()
    assert found["cleanup_every_step"]["where"]["line"] == 13 and "hot_line" not in found
    assert check("cleanup_rarely")["numerics"] == "same"


@pytest.mark.slow
def test_a_script_that_needs_its_collections_keeps_them():
    cycle = "cycle = [torch.ones(2**25)]; cycle.append(cycle); del cycle; seen.append(gc.collect())"
    write_probe(f"gc.disable(); {cycle}; step == 5 and print('loss', min(seen))", steps=6)
    assert real_run("cleanup_rarely")[0][0] != "loss 0"


@pytest.mark.slow
def test_the_line_that_gets_slower_is_named():
    write_probe("time.sleep(step / 5000)")
    found = findings(budget=10)["slowing_down"]
    assert found["where"]["line"] == 13


@pytest.mark.parametrize(
    ("steps", "grows"),
    [
        ([1 + step / 50 for step in range(40)], True),
        ([1] * 20 + [2] * 20, False),
        ([1 + step / 1000 for step in range(40)], False),
        ([1, 2, 3, 4, 5, 6], False),
    ],
)
def test_only_steady_growth_counts(steps, grows):
    assert keeps_growing(steps) is grows


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_table_is_named_only_if_most_of_its_gradient_is_zero(is_tied):
    source = f"""
        import torch
        table = torch.nn.Embedding(100_000, 16)
        optimizer = torch.optim.Adam(table.parameters())
        while True:
            rows = table(torch.arange(8))
            loss = (rows @ table.weight.T if {is_tied} else rows).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """
    Path("train.py").write_text(textwrap.dedent(source))
    found = findings()
    assert ("dense_table" in found) is not is_tied
    assert is_tied or "reads 8 of the 100,000 rows" in found["dense_table"]["evidence"]


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_dropout_is_told_about_zeros_only_if_its_input_has_them(is_sparse):
    write_probe(f"nn.functional.dropout(torch.eye(2000) + {not is_sparse})")
    assert ("zero" in findings()["hot_line"]["edit"]) is is_sparse


def test_no_share_of_the_run_is_claimed_before_an_epoch_has_ended():
    figures = {"steps_watched": 9, "seconds_watched": 3, "step_ms": 300, "steps_percent": 100}
    seen = TimeSplit(**figures, outside=[], unseen="an epoch's end", missed_epoch_end=True)
    assert "%" not in dict(time_split_rows(seen))["Whole run"]
