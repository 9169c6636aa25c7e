import functools
import os
import random
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import built_in, perfadvisor
from torch.utils.data import DataLoader, Subset

from perfadvisor import Training
from perfadvisor.toolkit.datasets import first_change, state_of

KEPT = {}


@functools.cache
def cached(index):
    return index


def kept_globally(_, index):
    return KEPT.setdefault(index, index)


def opened_late(data, index):
    data.state = data.state or Path("rows").open("rb")  # noqa: SIM115
    return data.state.read(1)


class Rows:
    def __init__(self, state, read):
        self.state, self.read = state, read

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.read(self, index)


def store(data, index):
    data.state[index] = index + 1
    return index


HARMFUL = {
    "a dict": lambda: Rows({}, store),
    "a list": lambda: Rows([None] * 100, store),
    "an array": lambda: Rows(np.zeros(100), store),
    "a tensor, in a subset": lambda: Subset(Rows(torch.zeros(100), store), range(50)),
    "a global": lambda: Rows(None, kept_globally),
    "lru_cache": lambda: Rows(None, lambda _, index: cached(index)),
    "its own generator": lambda: Rows(np.random.default_rng(0), lambda d, _: d.state.random()),
    "a file": lambda: Rows(Path("rows").open("rb"), lambda d, _: d.state.read(1)),  # noqa: SIM115
    "a crash": lambda: Rows(None, lambda *_: os._exit(1)),
    "a database": lambda: Rows(sqlite3.connect("rows.db"), lambda _, index: index),
}
HARMLESS = {
    "a table": lambda: Rows(torch.randn(100), lambda data, index: data.state[index]),
    "shared memory": lambda: Rows(torch.zeros(100).share_memory_(), store),
    "the usual generators": lambda: Rows(None, lambda *_: random.random() + np.random.rand()),
    "a file opened late": lambda: Rows(None, opened_late),
}


@pytest.mark.parametrize("name", [*HARMFUL, *HARMLESS])
def test_a_data_set_gets_workers_only_if_that_is_harmless(name):
    Path("rows").write_bytes(bytes(100))
    loader = DataLoader((HARMFUL | HARMLESS)[name]())
    training, plugin = Training(torch.device("cpu"), "script"), built_in("workers=2")
    plugin.call("loader", loader=loader, training=training)
    assert loader.num_workers == (0 if name in HARMFUL else 2)
    assert bool(plugin.why_unavailable(training)) == (name in HARMFUL)
    assert not KEPT and not cached.cache_info().currsize


@pytest.mark.parametrize(
    ("state", "change"),
    [
        (torch.arange(9), lambda data: data.state.copy_(data.state.flip(0))),
        (torch.zeros(9, dtype=torch.bool), lambda data: data.state.fill_(True)),
        (abs, lambda data: setattr(data, "state", round)),
        (Path("a"), lambda data: setattr(data, "state", Path("b"))),
    ],
)
def test_a_change_is_seen_but_not_the_models_or_a_namesakes(state, change, monkeypatch):
    loader = DataLoader(data := Rows(state, lambda data, index: data.state))
    data.model = torch.nn.Linear(2, 2)
    before = state_of(loader)
    data.model.weight.data += 1
    monkeypatch.setitem(globals(), "state", "a loop's variable")
    assert first_change(before, state_of(loader)) is None
    change(data)
    assert first_change(before, state_of(loader)) == "Rows.state"


LATE_CHANGE = """
import torch
class Scaled:
    factor = 1
    def __call__(self, value): return torch.tensor([float(self.factor)])
class Rows:
    transforms = [Scaled()]
    def __len__(self): return 4
    def __getitem__(self, index): return self.transforms[0](index)
model, loader = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(Rows(), num_workers=1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(5):
    loader.dataset.transforms[0].factor = max(1, epoch - 1)
    for rows in loader:
        model(rows).sum().backward()
        optimizer.step()
    print("saw", int(rows), loader.persistent_workers)
"""


def test_persistent_workers_fall_back_when_the_script_changes_its_data_set():
    Path("train.py").write_text(LATE_CHANGE)
    done = perfadvisor("run", "--opt", "persistent_workers", "--", sys.executable, "train.py")
    seen = [line.removeprefix("saw ") for line in done.stdout.splitlines() if "saw " in line]
    assert seen == ["1 True"] * 3 + ["2 False", "3 False"]
    assert done.stderr.count("falls back: the script changed Rows.transforms[0].factor") == 1
