"""What several test files share."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import psutil
import torch
import warm
from PIL import Image

from perfadvisor import Training
from perfadvisor.commands._job import Job
from perfadvisor.measure.budget import Budget
from perfadvisor.report.outputs import Outputs
from perfadvisor.results.base import Environment
from perfadvisor.results.timing import Round
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.plugin import Plugin, Stack
from perfadvisor.workload.config import Config
from perfadvisor.workload.placement import place
from perfadvisor.workload.request import WorkloadOptions
from perfadvisor.workload.trainer import Trainer

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
PERFADVISOR = [sys.executable, "-m", "perfadvisor"]
SMALL = ["--model", "convnet", "--workers", "0", "--device", "cpu"]
BUILT_IN = {
    e.name: e.module for e in distribution("perfadvisor").entry_points if e.group == "perfadvisor"
}
CHILD_MARK = "PERFADVISOR_TEST"
ENVIRONMENT = Environment(device="cpu", ranks=1, torch="2.14.1", placement="one process")


#: CUDA does not survive a fork.
IS_WARM = not torch.cuda.is_available()
#: For a coordinator that must be a process of its own.
MAIN_MODULE = "warm" if IS_WARM else "perfadvisor"


def start_python(*arguments, cold=False, **options):
    """Unless `cold`, it is forked from a process that has imported torch."""
    command = [sys.executable, *map(str, arguments)]
    if IS_WARM and not cold:
        return warm.Process(command, **options)
    if network := (options.get("env") or {}).get(warm.NETWORK):
        command = ["ip", "netns", "exec", network, *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes, **options)


def python(*arguments, code=0, **options):
    process = start_python(*arguments, **options)
    printed = process.communicate(timeout=600)
    assert code in (None, process.returncode), "".join(printed)
    return subprocess.CompletedProcess(arguments, code, *printed)


def perfadvisor(*arguments, **options):
    return python("-m", "perfadvisor", *arguments, **options)


def result_of(command, *arguments, **options):
    done = perfadvisor(command, "--json", "result.json", *arguments, **options)
    return json.loads(Path("result.json").read_text()), done


def rungs_of(result):
    return {rung["name"]: rung for rung in result["rungs"]}


def squeezed(text):
    return " ".join(text.split())


def write_plugin(name, body="", metadata=""):
    path = Path(f"{name}.py").resolve()
    path.write_text(
        "import contextlib, os, signal, time\n"
        "from perfadvisor import Optimization, hookimpl\n\n"
        "@hookimpl\ndef perfadvisor_describe():\n"
        f"    return Optimization(**dict(name={name!r}, summary='a test') | dict({metadata}))\n\n"
        + textwrap.dedent(body)
    )
    return path


def write_images(folder, classes=2, each=4, size=32):
    generator = np.random.default_rng(0)
    for label in range(classes):
        (folder / f"class{label}").mkdir(parents=True)
        for number in range(each):
            pixels = generator.integers(0, 256, (size, size, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"class{label}" / f"{number}.png")
    return folder


def children_of_this_test():
    found = warm.running()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(CHILD_MARK) == os.environ[CHILD_MARK]:
                found.append(process)
    return found


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def make_job(command, **flags):
    return Job(WorkloadOptions(), Outputs(), Budget(0, strict=False), command, **flags)


def make_config(**settings):
    return Config(**{"batch_size": 4, "workers": 0} | settings).placed(place("cpu", None, 0, 1))


def make_trainer(data, *plugins, model="convnet", device="cpu", check=None, **settings):
    """A trainer in this process, on the arrays in `data`."""
    config = make_config(model=model, **settings)
    training = Training(torch.device(device), "workload")
    stack = Stack([p if isinstance(p, Plugin) else built_in(p) for p in plugins], training)
    return Trainer(config, data, 100, Phases(stack), check and check(training))


def built_in(name):
    name, _, choice = name.partition("=")
    return Plugin(BUILT_IN[name], choice or None)


def make_rounds(pairs):
    """From a list of pairs, each a list of (reference_ms, candidate_ms)."""
    return [
        Round(
            pair=number,
            candidate_first=False,
            reference_ms=reference,
            candidate_ms=candidate,
            reference_steps=1,
            candidate_steps=1,
        )
        for number, pair in enumerate(pairs)
        for reference, candidate in pair
    ]
