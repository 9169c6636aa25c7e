"""The length that is read from a script's loops, against the steps that it really takes."""

import contextlib
import runpy
import textwrap
from pathlib import Path

import pytest
import torch
from probing import observed

START = """\
import itertools, math, sys, types
import torch
from torch.utils.data import DataLoader
net = torch.nn.Linear(2, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.01)
rows = torch.randn(44, 2)
loader, other = DataLoader(rows, 4), DataLoader(rows[:12], 4)
args = types.SimpleNamespace(epochs=3, accumulate=2, limit=None, dry_run=False)

def learn(x):
    opt.zero_grad()
    loss = net(x).sum()
    loss.backward()
    opt.step()
    return loss.item()

def evaluate():
    net.eval()
    with torch.no_grad():
        net(rows)
    net.train()
"""
KNOWN = {
    "epochs in another function": """
        def train_epoch(data, epoch):
            for number, x in enumerate(data, start=1):
                learn(x)
                if args.dry_run or (args.limit is not None and math.isnan(x.sum())):
                    break
        for epoch in range(1, args.epochs + 1):
            train_epoch(loader, epoch)
    """,
    "accumulation with a last short step": """
        def train_epoch(data):
            last = len(data) - 1
            for i, x in enumerate(data):
                is_due = i == last or (i + 1) % args.accumulate == 0
                net(x).sum().backward()
                if not is_due:
                    continue
                opt.step()
        for _ in range(args.epochs):
            train_epoch(loader)
    """,
    "accumulation across epochs": """
        seen = 0
        for _ in range(5):
            for x in loader:
                net(x).sum().backward()
                seen += 1
                if seen % 3 == 0:
                    opt.step()
    """,
    "a step limit on an object": """
        class Trainer:
            def run(self):
                self.done, batches = 0, iter(loader)
                while True:
                    try:
                        x = next(batches)
                    except StopIteration:
                        batches = iter(loader)
                        x = next(batches)
                    learn(x)
                    self.done += 1
                    if self.done > 25:
                        break
        Trainer().run()
    """,
    "a limit that only leaves the inner loop": """
        done = 0
        for epoch in range(6):
            for x in loader:
                learn(x)
                done += 1
                if done >= 15:
                    break
    """,
    "a limit in the outer loop alone": """
        done = 0
        while done < 30:
            for x in loader:
                learn(x)
                done += 1
    """,
    "phases": """
        loaders = {"train": loader, "val": other}
        for epoch in range(4):
            for phase in ["train", "val"]:
                for x in loaders[phase]:
                    with torch.set_grad_enabled(phase == "train"):
                        loss = net(x).sum()
                        if phase == "train":
                            loss.backward()
                            opt.step()
    """,
    "a phase that is passed down": """
        def run(data, is_training):
            for x in data:
                loss = net(x).sum()
                if is_training:
                    loss.backward()
                    opt.step()
        for epoch in range(3):
            for phase in ("train", "val"):
                run(loader, phase == "train")
    """,
    "updates that start late": """
        for frame in range(200):
            if frame > 50 and frame % 4 == 0:
                for _ in range(2):
                    learn(rows)
    """,
    "a generator under a progress bar": """
        def batches(data, size=8):
            count = len(data)
            for start in range(0, count, size):
                yield data[start : start + size]
        tqdm = lambda items, **_: items
        for epoch in range(4):
            bar = tqdm(batches(rows), desc=f"{epoch}")
            for x in bar:
                learn(x)
    """,
    "an endless loader, cut": """
        for step, x in zip(range(5, 40), itertools.cycle(loader)):
            learn(x)
            if step == 30:
                sys.exit()
    """,
    "lengths that are looked up": """
        import os
        for epoch in range(int(os.environ.get("NO_SUCH_VARIABLE", 2))):
            for start in range(0, rows.size(0), getattr(args, "batch", 5)):
                learn(rows[start : start + 5])
    """,
    "the scheduler": """
        scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=20)
        for x in (rows for _ in range(20)):
            learn(x)
            scheduler.step()
    """,
}
NOT_KNOWN = {
    "early stopping": """
        class Stopper:
            stop = False
            def __call__(self, epoch):
                self.stop = epoch > 1
        stopper = Stopper()
        for epoch in range(9):
            for x in loader:
                learn(x)
            stopper(epoch)
            if stopper.stop:
                break
    """,
    "a loss that ends it": """
        for step in range(500):
            if learn(rows) < -400:
                break
    """,
    "a counter in another function": """
        state = {"steps": 0}
        def count():
            state["steps"] += 1
        for step in range(500):
            learn(rows)
            count()
            if state["steps"] == 20:
                break
    """,
    "a second loader": """
        def train_epoch(data):
            for x in data:
                learn(x)
        for epoch in range(3):
            train_epoch(loader)
            train_epoch(other)
    """,
    "a second call": """
        def train(epochs):
            for epoch in range(epochs):
                for x in loader:
                    learn(x)
        train(2)
        train(1)
    """,
    "a loader for each task": """
        for data in (loader, other):
            for x in data:
                learn(x)
    """,
    "a loader that is replaced": """
        for epoch in range(4):
            if epoch == 2:
                loader = DataLoader(rows, 8)
            for x in loader:
                learn(x)
    """,
    "an exit": """
        for step in range(500):
            if learn(rows) < -400:
                sys.exit(0)
    """,
    "an exception that ends it": """
        batches = iter(loader)
        try:
            for step in range(500):
                learn(next(batches))
        except StopIteration:
            pass
    """,
    "a flag that a callback sets": """
        state = {"done": False}
        for epoch in range(50):
            for x in loader:
                learn(x)
            state.update(done=epoch > 1)
            if state["done"]:
                break
    """,
    "a warm-up that trains in its own way": """
        def warm_up():
            for x in other:
                learn(x)
        for epoch in range(5):
            if epoch != 2:
                for x in loader:
                    learn(x)
            else:
                warm_up()
    """,
    "objects that cannot be read": """
        import functools
        class Silent:
            def __getattr__(self, name):
                return self
            def __call__(self, *_):
                return self
        def batches(data):
            yield from data
        log, every = Silent(), functools.partial(batches, loader)
        for x in every():
            log.write(learn(x))
    """,
    "no end": """
        for x in itertools.cycle(loader):
            learn(x)
    """,
}


def steps_taken(monkeypatch):
    steps = []
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: steps.append(self))
    with contextlib.suppress(SystemExit):
        runpy.run_path("train.py")
    return len(steps)


@pytest.mark.parametrize("name", KNOWN)
def test_the_total_is_exact(name, monkeypatch):
    seen = observed(START + textwrap.dedent(KNOWN[name]))
    assert seen.total_steps == steps_taken(monkeypatch), seen.header["Run"]


@pytest.mark.parametrize("name", NOT_KNOWN)
def test_what_cannot_be_foreseen_is_null(name):
    seen = observed(START + textwrap.dedent(NOT_KNOWN[name]))
    assert seen.total_steps is None
    assert ("at most 99 steps" in seen.header["Run"]) == (name == "early stopping")


def test_validation_and_saving_get_their_periods():
    loop = """
        for epoch in range(8):
            for x in loader:
                learn(x)
            evaluate()
            if (epoch + 1) % 2 == 0:
                torch.save(net.state_dict(), "net.pt")
    """
    assert observed(START + textwrap.dedent(loop)).header["Run"] == (
        "88 steps, from its loops; validation every 11 steps; saving every 22 steps"
    )
    assert not Path("net.pt").exists()


def test_the_flag_overrides_the_length():
    seen = observed(START + textwrap.dedent(NOT_KNOWN["no end"]), total_steps=700)
    assert seen.total_steps == 700 and seen.header["Run"].startswith("700 steps, by --total-steps")
