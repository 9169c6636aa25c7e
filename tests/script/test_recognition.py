"""The model, the loader and the training are told by their use."""

import json
import sys
import textwrap
from pathlib import Path

import pytest
import warm
from helpers import make_job, perfadvisor, result_of, rungs_of, squeezed, write_plugin
from probing import observed

from perfadvisor.commands._setup import protected_script
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.worker import Worker, WorkerFailed
from perfadvisor.protocol import Mode, RunBlock

START = """\
import copy, time, torch
from torch import nn
from torch.utils.data import DataLoader
rows = torch.randn(32, 4)
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
def learn(net, opt, x):
    opt.zero_grad()
    net(x).sum().backward()
    opt.step()
"""
SCRIPT = ["--allow-unprotected", "--", sys.executable, "train.py"]


def script(text):
    return START + textwrap.dedent(text).lstrip("\n")


def at(text):
    lines = enumerate(Path("train.py").read_text().splitlines(), 1)
    return f"(train.py:{next(number for number, line in lines if text in line)})"


DISCARDED = script("""
    class Teacher(Net): pass
    class Average(Net): pass
    for layer in Net():
        layer(rows)
    teacher, average = Teacher().requires_grad_(False), Average()
    net = Net()
    opt = torch.optim.AdamW(net.parameters())
    demo = Net()
    demo(rows)
    for step in range(40):
        with torch.no_grad():
            average(rows)
        learn(net, opt, rows + teacher(rows))
""")


def test_discarded_networks_are_left_out_and_frozen_ones_are_named():
    header = observed(DISCARDED).header
    assert header["Model"] == f"Net {at('net = Net')}, 33 trained parameters"
    where = at("teacher, average")
    assert header["Also runs"] == f"Teacher {where}, frozen; Average {where}, without gradients"


@pytest.mark.slow
def test_a_discarded_networks_buffers_reject_no_rung():
    Path("train.py").write_text(DISCARDED)
    result, _ = result_of("ladder", "--no-measure", "--opt", "fused_adam", *SCRIPT)
    assert rungs_of(result)["fused_adam"]["numerics"] == "same" and result["total_steps"] == 40


def test_a_model_that_is_called_in_parts_is_named_whole_and_found_in_its_holder():
    seen = observed(
        script("""
        class Agent(nn.Module):
            def __init__(self):
                super().__init__()
                self.actor, self.critic = Net(), Net()
        class Trainer:
            def __init__(self):
                self.agent = Agent()
        trainer = Trainer()
        opt = torch.optim.SGD(trainer.agent.parameters(), lr=0.1)
        for step in range(40):
            (trainer.agent.actor(rows) + trainer.agent.critic(rows)).sum().backward()
            opt.step()
    """)
    )
    assert seen.header["Model"] == (
        f"Agent {at('= Agent()')}, 66 trained parameters, called through actor, critic"
    )
    [owner] = seen.status.script.of_kind("owner")
    assert [site.holders for site in owner.stack] == [["self.agent"], ["trainer.agent"]]


@pytest.mark.parametrize(
    "demo", ["next(iter(demo))", "kept = iter(demo); next(kept)", "list(demo)"]
)
def test_a_demo_loader_is_not_the_trainings(demo):
    seen = observed(
        script(f"""
        demo = DataLoader(rows.clone(), 1)
        {demo}
        net, loader = Net(), DataLoader(rows, 8)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for epoch in range(5):
            for x in loader:
                learn(net, opt, x)
    """)
    )
    assert seen.header["Loader"] == f"DataLoader {at('net, loader')}, batch 8, 0 workers"
    assert (seen.status.steps_per_epoch, seen.total_steps) == (4, 20)


FEEDS = {
    "Endless": """
        class Again:
            def __init__(self, sampler):
                self.sampler = sampler
            def __iter__(self):
                while True:
                    yield from self.sampler
        class Endless(DataLoader):
            def __len__(self):
                return 4
            def __iter__(self):
                if "batches" not in vars(self):
                    object.__setattr__(self, "batch_sampler", Again(self.batch_sampler))
                    self.batches = self._get_iterator()
                for _ in range(4):
                    yield next(self.batches)
        loader = Endless(rows, 8, collate_fn=lambda some: time.sleep(0.02) or torch.stack(some))
        batches = lambda: loader
    """,
    "the generator batches": """
        def batches():
            for x in rows.split(8):
                time.sleep(0.02)
                yield x
    """,
    "batches": """
        class batches:
            def __iter__(self):
                for x in rows.split(8):
                    time.sleep(0.02)
                    yield x
    """,
}


@pytest.mark.parametrize("name", FEEDS)
def test_whatever_feeds_the_steps_is_the_loader_and_is_timed(name):
    loop = """
        net = Net()
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for epoch in range(9):
            for x in batches():
                learn(net, opt, x)
    """
    seen = observed(script(FEEDS[name]) + textwrap.dedent(loop), steps=10)
    assert seen.header["Loader"].startswith(f"{name} (train.py:")
    assert seen.reading.phases["data"] >= 10 * 0.02 and seen.reading.samples == 80


@pytest.mark.parametrize(("mode", "grad"), [("net.eval()", True), ("pass", True), ("pass", False)])
def test_validation_is_no_step_whatever_its_modes(mode, grad):
    seen = observed(
        script(f"""
        net, loader, held_out = Net(), DataLoader(rows, 8), DataLoader(rows[:12], 4)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for epoch in range(9):
            net.train()
            for x in loader:
                learn(net, opt, x)
            {mode}
            for x in held_out:
                with torch.set_grad_enabled({grad}):
                    net(x), time.sleep(0.05)
    """),
        steps=9,
    )
    assert "batch 4" not in seen.header["Loader"] and seen.status.steps_per_epoch == 4
    assert seen.reading.samples == 9 * 8 and len(seen.status.script.of_kind("forward")) == 1
    assert sum(s for kind, s in seen.reading.pauses if kind == "validation") >= 2 * 3 * 0.05


@pytest.mark.parametrize(
    "epoch",
    [
        """
        for number, x in enumerate(DataLoader(rows.clone(), 4), 1):
            loss = net(x).sum() + (loss if number % 4 != 1 else 0)
            if number % 4 == 0:
                loss.backward()
                opt.step()
        """,
        """
        sum(net(x).sum() for x in loader).backward()
        opt.step()
        """,
        """
        for x in DataLoader(rows, 16):
            net[0].weight.grad, = torch.autograd.grad(net(x).sum(), [net[0].weight])
            opt.step()
        """,
    ],
)
def test_batches_with_no_backward_pass_of_their_own_may_be_training(epoch):
    start = script("""
        net, loader = Net(), DataLoader(rows[:16], 4)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for epoch in range(20):
    """)
    seen = observed(start + textwrap.indent(textwrap.dedent(epoch), "    "), steps=6)
    assert seen.reading.samples == 6 * 16 and "validation" not in dict(seen.reading.pauses)


TWO = script("""
    class Wide(Net): pass
    def train(net, size):
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for epoch in range(5):
            for x in DataLoader(rows, size):
                learn(net, opt, x)
    train(Net(), 8)
    train(Wide(), 4)
""")


@pytest.mark.slow
def test_several_trainings_are_named_and_a_flag_picks_one():
    first, second = observed(TWO), observed(TWO, training=2)
    assert f"more seems to follow {at('train(Wide')}. --training 2" in first.header["Trainings"]
    assert first.header["Run"].startswith("20 steps") and first.total_steps is None
    assert second.header["Model"].startswith("Wide ") and ";" not in second.header["Model"]
    assert "batch 4" in second.header["Loader"] and "batch 8" not in second.header["Loader"]
    assert (second.total_steps, second.status.steps_per_epoch) == (40, 8)
    with pytest.raises(WorkerFailed, match="it ended after 20 steps"):
        observed(TWO, steps=25)
    with pytest.raises(WorkerFailed, match="it has only 2 trainings"):
        observed(TWO, training=3)


def test_folds_are_trainings_of_their_own():
    source = script("""
        for fold in range(3):
            net = Net()
            opt = torch.optim.SGD(net.parameters(), lr=0.1)
            for step in range(10 + fold):
                learn(net, opt, rows)
    """)
    assert observed(source).total_steps is None and observed(source, training=3).total_steps == 12


def write_notebook(*cells):
    cells = [{"cell_type": "code", "source": each} for each in cells]
    Path("train.ipynb").write_text(json.dumps({"cells": cells, "nbformat": 4}))


UNFORESEEN = """\
net = Net()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for x in (rows for _ in range(12)):
    learn(net, opt, x)
"""


@pytest.mark.parametrize("command", [["advise"], ["verify", "--opt", "set_to_none"]])
def test_an_error_after_the_steps_costs_no_result_and_names_its_cell(command):
    write_notebook(START, UNFORESEEN, "pass\nnet(rows[:, :3])")
    result, _ = result_of(*command, "--allow-unprotected", "--", "train.ipynb")
    [warning] = [each for each in result["warnings"] if "fails after 12 steps" in each]
    assert "(train.ipynb, cell 3, line 2)" in warning
    if command == ["advise"]:
        assert result["diagnosed"] and result["total_steps"] is None


@pytest.mark.slow
@pytest.mark.parametrize("lead_in", [1, 30])
def test_a_notebook_that_ends_while_it_is_traced_ends_cleanly(lead_in):
    """Started cold, since the crash came while Python shut down."""
    write_notebook(START, UNFORESEEN)
    with warm.cold(), Scratch() as scratch:
        target = protected_script(make_job(["train.ipynb"], allow_unprotected=True), [], scratch)
        with Worker(scratch, target, [], Mode(live_profile=True)) as worker:
            worker.wait_until_ready(300)
            with pytest.raises(WorkerFailed, match="it ended after 12 steps"):
                worker.ask(RunBlock(30, lead_in, trace_into=str(scratch.new_folder())), 300)


@pytest.mark.slow
def test_a_late_error_is_the_optimizations_unless_the_script_has_it_too():
    Path("train.py").write_text(START + UNFORESEEN + "assert not hasattr(net, 'marked')\n1 / 0")
    harmless = write_plugin("harmless")
    marks = write_plugin("marks", "@hookimpl\ndef perfadvisor_model(model):\n    model.marked = 1")
    result, _ = result_of("ladder", "--plugin", harmless, "--opt", "harmless", *SCRIPT)
    assert rungs_of(result)["harmless"]["verdict"] != "failed"
    assert any("ZeroDivisionError" in each for each in result["warnings"])
    done = perfadvisor("verify", "--plugin", marks, "--opt", "marks", *SCRIPT, code=1)
    assert "AssertionError" in squeezed(done.stdout)


def test_loading_that_was_not_observed_is_unknown():
    Path("train.py").write_text(
        START
        + UNFORESEEN.replace("12", "60").replace("x in (rows", "x in [rows").replace("60))", "60)]")
    )
    result, done = result_of("advise", *SCRIPT)
    assert result["loader_wait_percent"] is None and result["total_steps"] is None
    assert "Loading unknown: no loading was observed" in squeezed(done.stdout)


def test_a_loader_of_noise_does_not_set_the_epochs():
    seen = observed(
        script("""
        class Batch:
            def __init__(self, some):
                self.x = torch.stack(some)
        net, loader = Net(), DataLoader(rows, 2, collate_fn=Batch)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        def forever(source):
            while True:
                yield from source
        noise = forever(DataLoader(rows[:6], 2, collate_fn=Batch))
        for epoch in range(2):
            for batch in loader:
                learn(net, opt, batch.x + next(noise).x)
    """),
        steps=9,
    )
    assert (seen.status.steps_per_epoch, seen.total_steps, seen.reading.samples) == (16, 32, 18)
    assert {kind for kind, _ in seen.reading.pauses} <= {"checking"}


@pytest.mark.slow
def test_autocast_is_not_put_around_embeddings():
    source = """
        table = nn.Embedding(9, 4)
        opt = torch.optim.SGD(table.parameters(), lr=0.1)
        for step in range(20):
            learn(table, opt, torch.arange(9))
    """
    Path("train.py").write_text(script(source))
    result, _ = result_of("ladder", "--no-measure", "--opt", "amp", *SCRIPT)
    assert "only embeddings" in rungs_of(result)["amp"]["reason"]
