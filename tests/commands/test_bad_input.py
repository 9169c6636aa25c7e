import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, perfadvisor, squeezed, write_images
from traces import Trace

from perfadvisor.cli import options
from perfadvisor.errors import Failure


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ladder --opt amp,nhcw", "Did you mean nhwc?"),
        ("run --model resnet5O", "Did you mean resnet50?"),
        ("ladder --data nowhere", "nowhere does not exist"),
        ("ladder --data empty", "has no images"),
        ("run --data damaged", "damaged/class1/2.png"),
        ("run --data small --batch-size 64", "fewer than one batch"),
        ("ladder --gpus 2 --batch-size 5", "does not divide by 2 ranks. Try 6"),
        ("ladder --gpus 0", "--device cpu"),
        ("ladder --budget nan", "--budget must be a number above 0"),
        ("run --steps 0", "--steps must be"),
        ("ladder --json nowhere/out.json", "cannot write nowhere/out.json"),
        ("run --json empty", "it is a folder"),
        ("ladder --plugin nowhere.py", "nowhere.py does not exist"),
        ("ladder --resume", "no interrupted ladder"),
        ("train --out o --set bach_size=8", "Did you mean batch_size?"),
        ("train --out small/class0/0.png --data small", "Give another --out"),
        ("check-resume --crash-at 9 --steps 5", "from 1 to --steps"),
        ("scale --gpus 1,3 --batch-size 8", "does not divide by 3 ranks"),
        ("advise nowhere.json", "cannot read nowhere.json"),
        ("advise empty", "has no trace in it"),
        ("advise train.py", "advise -- python train.py"),
        ("advise small/class0/0.png --gpus 2", "is for a live profile"),
        ("run --opt all", "is for ladder and search"),
        ("report small", "cannot read small"),
        ("run --json a --html a", "a file of their own"),
        ("run --set nhwc.level=3", "it has none"),
        ("new-plugin 2fast", "not a valid plugin name"),
        ("new-plugin ChannelsLast", "is taken"),
        ("new-plugin small", "already exists"),
        ("report r.json --html train.py", "could overwrite your script"),
        ("train --out o --data small --html o/result.json", "would overwrite"),
        ("compare a.json", "give two result files"),
        pytest.param(
            "run --device cuda",
            "finds no CUDA GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="needs to have no GPU"),
        ),
    ],
)
def test_one_line_and_exit_2(tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    write_images(tmp_path / "small")
    (write_images(tmp_path / "damaged") / "class1/2.png").write_text("not an image")
    done = perfadvisor(*arguments.split(), code=2)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1 and not done.stdout
    assert not list(tmp_path.glob("state/*/*"))


def test_another_system_is_told_what_it_needs(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(Failure, match="needs Linux"):
        options.require_linux()


def test_an_output_never_replaces_an_input():
    stored = ROOT / "tests/released/8ec4526/results/run.json"
    for folder in ("traces", "a", "b"):
        Path(folder).mkdir()
    inputs = [Path(Trace().steps().save("traces/rank1.json")), Path("train.py"), Path("c.json")]
    inputs += [Path(shutil.copy(stored, f"{folder}/result.json")) for folder in "ab"]
    for path in inputs:
        path.touch()
    Path("link.json").symlink_to("traces/rank1.json")
    before = [path.read_bytes() for path in inputs]
    for command in (
        "advise traces --json traces/rank1.json",
        "advise traces/rank1.json --html link.json",
        "compare a b --json a/result.json",
        "report a --markdown a/result.json",
        "ladder --patch train.py -- python train.py",
        "advise --json c.json -- python train.py --config=c.json",
    ):
        assert "Give another name" in squeezed(perfadvisor(*command.split(), code=2).stderr)
    assert [path.read_bytes() for path in inputs] == before
    for _ in range(2):  # an earlier output is no input
        perfadvisor("advise", "traces", "--json", "traces/advice.json")
