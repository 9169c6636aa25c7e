"""A script's own environment may be older than ours."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, perfadvisor, result_of, rungs_of, write_plugin

from perfadvisor.protocol import PluginSpec
from perfadvisor.script.startup import why_too_old
from perfadvisor.worker import faults
from perfadvisor.worker.plugin import load

OLD_PYTHON = os.environ.get("OLD_PYTHON")
NEEDS_NEWER = "from torch.compiler import not_yet_written"


def test_the_oldest_are_python_3_9_and_torch_2_4():
    assert not why_too_old("Python", "3.9.0") and not why_too_old("torch", "2.4.0a0+07cecf4168")
    assert not why_too_old("Python", "3.10.1") and not why_too_old("torch", "2.10.0+cu126")
    assert "has Python 3.8.18" in why_too_old("Python", "3.8.18")


@pytest.mark.parametrize("command", ["ladder", "advise", "run"])
@pytest.mark.parametrize("wrapper", [[], ["env"]])
def test_an_older_torch_is_refused_before_the_script_trains(monkeypatch, command, wrapper):
    """The package has only what the refusal reads."""
    Path("old/torch").mkdir(parents=True)
    for name in ("__init__", "version"):
        Path(f"old/torch/{name}.py").write_text("__version__ = '2.3.1+cu121'")
    Path("python").write_text(f'#!/bin/sh\nPYTHONPATH=$PYTHONPATH:old exec {sys.executable} "$@"')
    Path("python").chmod(0o755)
    Path("train.py").write_text("import torch\nprint('it ran')")
    flags = [] if command == "run" else ["--allow-unprotected"]
    done = perfadvisor(command, *flags, "--", *wrapper, "./python", "train.py", code=2)
    assert "has torch 2.3.1+cu121, and perfadvisor needs at least" in done.stderr
    assert "it ran" not in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_a_plugins_error_is_excused_only_in_an_older_environment(monkeypatch):
    spec = PluginSpec(str(write_plugin("one", NEEDS_NEWER)))
    with pytest.raises(ImportError):
        load(spec)
    monkeypatch.setattr(faults, "OUR_TORCH", (99, 0))
    assert "cannot run on the script's torch" in load(
        PluginSpec(str(write_plugin("two", NEEDS_NEWER)))
    )


@pytest.mark.skipif(not OLD_PYTHON, reason="needs OLD_PYTHON, a Python 3.9 with torch 2.4")
def test_on_a_real_torch_2_4():
    shutil.copy(ROOT / "examples/scripts/classifier.py", ".")
    script = ["--allow-unprotected", "--", OLD_PYTHON, "classifier.py"]
    files = [
        write_plugin("on_import", "from torch.compiler import set_stance"),
        write_plugin(
            "in_hook", "import torch\n@hookimpl\ndef perfadvisor_setup(): torch.accelerator"
        ),
    ]
    flags = [word for file in files for word in ("--plugin", file)]
    working = ["workers", "amp", "nhwc", "fused_sgd"]
    names = ",".join([*working, "on_import", "in_hook"])
    result, _ = result_of("ladder", *flags, "--opt", names, *script, cold=True)
    rungs, versions = rungs_of(result), result["environment"]
    assert versions["torch"].startswith("2.4.") and versions["python"].startswith("3.9.")
    assert all(rungs[name]["numerics"] == "same" and rungs[name]["rounds"] for name in working)
    for name in ("on_import", "in_hook"):
        assert rungs[name]["verdict"] == "unavailable" and "torch 2.4" in rungs[name]["reason"]
    advice, _ = result_of("advise", *script)
    assert advice["phases_ms"]["backward"] > 0 and advice["memory"]["activations"]
    assert any(each["backward_ms"] for each in advice["modules"]) and advice["whole_run"]
    cell = {
        "cell_type": "code",
        "source": "%matplotlib inline\n" + Path("classifier.py").read_text(),
    }
    Path("train.ipynb").write_text(json.dumps({"cells": [cell]}))
    assert result_of("advise", *script[:-1], "train.ipynb")[0]["lines"][0]["where"]["cell"] == 1
    compiled, _ = result_of("run", "--opt", "compile", *script[1:], 1)
    assert not compiled["details"]["compile"].startswith("compiled in 0 s")
