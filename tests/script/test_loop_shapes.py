"""The probe on each kind of loop, through the numerics check, which needs all of it to be right."""

import contextlib
import shutil
import socket
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import ROOT, children_of_this_test, make_job, write_plugin

from perfadvisor.commands._setup import protected_script
from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.worker import Worker
from perfadvisor.protocol import Mode, RunBlock
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.registry.selection import select
from perfadvisor.script.editing.methods import advise

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]


@contextlib.contextmanager
def discovered(command, names, files=()):
    shutil.copytree(ROOT / "examples/scripts", ".", dirs_exist_ok=True)
    with Scratch() as scratch:
        chosen = select(read_catalog(scratch, files).plugins, names.split())
        target = protected_script(make_job(command, allow_unprotected=True), chosen, scratch)
        runner = Runner(scratch, target)
        discovery = runner.discover(chosen)
        yield runner, discovery, chosen, target.header(discovery.statuses[0])
    assert not children_of_this_test()


def line_of(file, text):
    lines = enumerate(Path(file).read_text().splitlines(), 1)
    return f"{file}:{next(number for number, line in lines if text in line)}"


def assert_passes(runner, stack):
    checked = runner.check(stack)
    assert (checked.judgement.answer, checked.in_effect) == ("same", True), checked


@pytest.mark.slow
def test_an_unseeded_classifier_with_dropout_as_a_module():
    command = [sys.executable, "-m", "classifier"]
    with discovered(command, "workers nhwc set_to_none fused_adam fused_sgd") as (
        runner,
        discovery,
        chosen,
        saw,
    ):
        assert saw["Model"].startswith(f"Net ({line_of('classifier.py', 'model = Net')})")
        assert saw["Optimizer"] == f"SGD ({line_of('classifier.py', 'optim.SGD')})"
        assert line_of("classifier.py", "train_loader = ") in saw["Loader"]
        assert line_of("classifier.py", "right = sum(") in saw["Left out"]
        assert "8 steps in an epoch" in saw["Step"] and discovery.samples_per_step == 16
        assert discovery.answers["set_to_none"].in_effect
        assert "not Adam" in discovery.answers["fused_adam"].unavailable
        assert_passes(runner, [chosen[0].choosing("2"), chosen[1], chosen[4]])


def test_a_gan_ends_its_step_with_the_last_optimizer_and_takes_bf16():
    with discovered([sys.executable, "gan.py"], "fused_adam amp") as (
        runner,
        _,
        chosen,
        saw,
    ):
        assert "3 backward passes" in saw["Step"]
        assert line_of("gan.py", "generator_optimizer.step") in saw["Step"]
        assert_passes(runner, chosen)


@pytest.mark.slow
def test_accumulation_without_a_loader_and_a_third_party_plugin():
    body = "@hookimpl\ndef perfadvisor_model(model):\n    model[2].requires_grad_(False)"
    files = [write_plugin("freeze", body)]
    with discovered([sys.executable, "accumulation.py"], "fused_adam freeze", files) as seen:
        runner, discovery, (fused, freeze), saw = seen
        assert "4 backward passes" in saw["Step"] and discovery.samples_per_step == 32
        assert "not observed" in saw["Loader"]
        assert_passes(runner, [fused])
        assert "is not updated" in runner.check([freeze]).judgement.reason


def test_an_update_by_hand():
    with discovered([sys.executable, "by_hand.py"], "set_to_none") as (
        runner,
        discovery,
        chosen,
        saw,
    ):
        assert "no optimizer object" in saw["Step"]
        assert not discovery.answers["set_to_none"].in_effect
        assert_passes(runner, chosen)


@pytest.mark.slow
def test_two_ranks_that_a_script_starts_itself_are_checked(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    forking = "torch.multiprocessing.start_processes(ddp.train, nprocs=2, start_method='fork')"
    Path("forks.py").write_text(f"import ddp, torch\n{forking}")
    with discovered([sys.executable, "forks.py"], "nhwc") as (runner, discovery, chosen, _):
        assert (len(discovery.statuses), discovery.samples_per_step) == (2, 16)
        assert_passes(runner, chosen)  # its control is alive at the same time, on the same port


@pytest.mark.slow
def test_ranks_under_torchrun_are_reached_though_their_port_is_taken(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shutil.copy(ROOT / "examples/scripts/ddp.py", ".")
    with Scratch() as scratch, socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--nproc-per-node", "2", "--master-port", str(taken.getsockname()[1])]
        job = make_job([*TORCHRUN, *flags, "ddp.py"], allow_unprotected=True)
        with Worker(scratch, protected_script(job, [], scratch), [], Mode()) as worker:
            worker.wait_until_ready(300)
            assert [reading.samples for reading in worker.ask(RunBlock(2), 300)] == [16, 16]
    assert not children_of_this_test()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "packages", "names", "option"),
    [
        (
            "lightning_module.py",
            "lightning",
            "anomaly_off fused_sgd nhwc",
            "Trainer(..., detect_anomaly=False)",
        ),
        ("hf_trainer.py", "transformers accelerate", "amp", "TrainingArguments(..., bf16=True)"),
    ],
)
def test_a_framework_gets_its_own_option(script, packages, names, option, monkeypatch):
    if not all(map(find_spec, packages.split())):
        pytest.skip(f"needs {packages}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with discovered([sys.executable, script], names) as (runner, discovery, chosen, _):
        assert_passes(runner, chosen)
        assert advise(discovery.statuses[0], chosen)[0][0].code == option
    assert not Path("checkpoints").exists()
