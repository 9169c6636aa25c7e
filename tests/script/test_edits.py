import dataclasses
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import built_in

from perfadvisor import Training
from perfadvisor.protocol import Observation, ScriptFacts, Site, Status
from perfadvisor.results.cards import Card
from perfadvisor.script.edits import advise
from perfadvisor.worker.checking.check import Check

BEFORE = """\
from torch import nn, optim
from torch.backends import cudnn

cudnn.benchmark = False
def build():
    return Net()
model = build().to("cpu")  # größe
größe = 1; loader = DataLoader(
    rows,
    batch_size=(4),  # (four)
)
other = DataLoader(rows, num_workers=0, **options)
sgd = optim.SGD(model.parameters(), lr=0.1)
for batch in loader:
\tloss = judge(
\t\tmodel(batch))"""
AFTER = """\
from torch import nn, optim
from torch.backends import cudnn
import torch

cudnn.benchmark = True
def build():
    return Net()
model = build().to("cpu")  # größe
model.to(memory_format=torch.channels_last)
größe = 1; loader = DataLoader(
    rows,
    batch_size=(4), num_workers=3, persistent_workers=True,  # (four)
)
other = DataLoader(rows, num_workers=3, **{**options, "persistent_workers": True})
sgd = optim.SGD(model.parameters(), lr=0.1, fused=True)
for batch in loader:
\twith torch.autocast("cpu", dtype=torch.bfloat16):
\t\tloss = judge(
\t\t\tmodel(batch).float())"""


def card(name, choice=None):
    return Card(**dataclasses.asdict(built_in(name).card()), choice=choice)


def status(path):
    def at(*places):
        return [Site(str(path), line, line, end) for line, end in places]

    observations = [
        Observation("model", at((6, 16), (7, 15)), "Net"),
        Observation("loader", at((8, None)), "DataLoader"),
        Observation("loader", at((12, None)), "DataLoader"),
        Observation("optimizer", at((13, 43)), "SGD"),
        Observation("forward", at((16, 14)), gives_tensor=True),
    ]
    return Status("cpu", "3.11", "2.14", script=ScriptFacts(observations))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_patch_changes_only_what_it_must(encoding, newline):
    path = Path("my train.py").resolve()
    path.write_text(BEFORE, encoding, newline=newline)
    names = ("persistent_workers", "amp", "nhwc", "fused_sgd", "cudnn_benchmark")
    edits, editor = advise(status(path), [card("workers", "3"), *map(card, names)])
    assert all(edit.in_patch for edit in edits)
    assert (edits[0].file, edits[0].line) == ("my train.py", 8)
    subprocess.run(["patch", "--binary", "-p1"], input=editor.diff(), check=True)
    assert path.read_bytes() == AFTER.replace("\n", newline).encode(encoding)


def test_what_is_not_mechanical_is_advice_only():
    path = Path("train.py").resolve()
    path.write_text(BEFORE.replace('model = build().to("cpu")', "model = DDP(f())"))
    edits, editor = advise(status(path), [card("nhwc"), Card(name="mine", edit="do this")])
    assert [(edit.line, edit.in_patch) for edit in edits] == [(6, False), (None, False)]
    assert edits[1].code == "do this" and editor.diff() == b""


@pytest.mark.usefixtures("undo_check_patches")
@pytest.mark.parametrize("with_plugin", [False, True])
def test_a_blocking_copy_is_seen_and_pin_memory_removes_it(with_plugin):
    """The meta device stands for a GPU."""
    training = Training(torch.device("cuda"), "script")
    batch = [torch.ones(2, 3)]
    Check(training).saw_loaded(batch)
    if with_plugin:
        built_in("pin_memory").call("batch", batch=batch, training=training)
    assert batch[0].to("meta").is_meta
    assert training.copies_block is not with_plugin


def test_no_patch_changes_the_layout_under_a_fused_optimizer_that_resumes():
    path = Path("train.py").resolve()
    path.write_text(BEFORE + "\nsgd.load_state_dict(saved)\n")
    seen = status(path)
    seen.script.observations[3].fused = True
    [edit], editor = advise(seen, [card("nhwc")])
    assert "only for a new run" in edit.code and not edit.in_patch and editor.diff() == b""
