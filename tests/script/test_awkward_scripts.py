"""Things that ordinary scripts do, and that a careless probe would get wrong."""

import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import PERFADVISOR, built_in, perfadvisor, squeezed
from torch.utils.data import DataLoader, Subset, TensorDataset

from perfadvisor import Training
from perfadvisor.worker.probe.counters import Counters

HEAD = "import copy, torch, weakref\nfrom torch import nn\nfrom torch.utils.data import *\n"


def run(source, *flags):
    Path("train.py").write_text(HEAD + source)
    return perfadvisor("run", *flags, "--", sys.executable, "train.py")


def test_a_sweep_frees_its_models_and_its_checkpoints_save_under_nhwc():
    saving = (
        "from safetensors.torch import save_file"
        if find_spec("safetensors")
        else "save_file = torch.save"
    )
    source = f"""{saving}
def trial():
    model = nn.Conv2d(3, 4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.randn(2, 3, 8, 8)).sum().backward()
        optimizer.step()
    save_file(model.state_dict(), "weights")
    return weakref.ref(model.weight)
weights = [trial() for _ in range(4)]
print([weight() is not None for weight in weights[:-1]])
"""
    assert run(source, "--opt", "nhwc").stdout == "[False, False, False]\n"


@pytest.mark.slow
def test_an_endless_sampler_and_in_place_dropout_get_as_far_as_the_scripts_own_crash():
    source = """
data = TensorDataset(torch.randn(64, 8))
loader = DataLoader(data, 4, sampler=RandomSampler(data, replacement=True, num_samples=10**10))
model = nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step, (rows,) in enumerate(loader):
    hidden = nn.functional.dropout(model(rows).relu())
    hidden += rows
    hidden.sum().backward()
    optimizer.step()
    assert step < 10, "the real cause"
"""
    Path("train.py").write_text(HEAD + source)
    flags = ["--opt", "fused_sgd", "--allow-unprotected"]
    done = perfadvisor("ladder", *flags, "--", sys.executable, "train.py")
    said = "11 steps, so only those were measured: AssertionError: the real cause (train.py:14)"
    assert said in squeezed(done.stderr)


@pytest.mark.slow
def test_a_crash_behind_a_pipe_is_no_ordinary_end():
    Path("train.py").write_text("import torch\nassert 0, 'the real cause'")
    command = ["sh", "-c", f"{sys.executable} train.py | cat"]
    done = perfadvisor("ladder", "--allow-unprotected", "--", *command, code=1)
    assert "AssertionError: the real cause (train.py:2)" in done.stderr


def test_under_nohup_the_script_ignores_a_hang_up():
    code = "import signal; print(int(signal.getsignal(signal.SIGHUP)))"
    output = subprocess.check_output(
        ["nohup", *PERFADVISOR, "run", "--", sys.executable, "-c", code]
    )
    assert int(output) == signal.SIG_IGN


@pytest.mark.parametrize(("reopens", "expected"), [(False, 500), (True, 1)])
def test_an_epoch_is_as_long_as_the_script_makes_it(tmp_path, reopens, expected):
    counters = Counters(tmp_path)
    counters.loader_opened()
    counters.batches += 1000  # a first pass for the mean and deviation
    for step in range(20):
        if reopens or not step:
            counters.loader_opened()
        counters.batches += 2
        counters.step_ended()
    assert counters.steps_per_epoch([range(1000)]) == expected


def test_persistent_workers_keep_away_from_a_data_set_that_follows_the_epoch():
    rows = TensorDataset(torch.ones(4))
    training = Training(torch.device("cpu"), "script", loaders=[DataLoader(Subset(rows, [0]))])
    assert built_in("persistent_workers").call("unavailable", training=training) is None
    rows.epoch = 0
    assert "tracks the epoch" in built_in("persistent_workers").call(
        "unavailable", training=training
    )
