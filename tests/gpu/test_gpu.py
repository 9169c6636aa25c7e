import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, make_trainer, result_of, rungs_of

pytestmark = pytest.mark.gpu
FIVE = "amp,nhwc,fused_sgd,set_to_none,cudnn_benchmark"


def test_queued_gpu_work_is_charged_to_the_phase_that_queued_it(arrays):
    phases = make_trainer(arrays, device="cuda").phases
    phases.clock.start(by_phase=True)
    with phases.forward:
        torch.cuda._sleep(400_000_000)
    assert not torch.cuda.current_stream().query(), "a phase must not synchronise"
    reading = phases.clock.stop()
    assert torch.cuda.current_stream().query()
    assert reading.phases["forward"] > 0.8 * reading.seconds


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_ranks_on_their_own_gpus_and_on_shared_ones(monkeypatch, backend):
    ranks = min(2, torch.cuda.device_count())
    if backend == "gloo":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        ranks = 2
    result, _ = result_of("run", "--gpus", ranks, "--opt", FIVE, "--model", "convnet", "--steps", 5)
    environment = result["environment"]
    assert (environment["device"], environment["ranks"], environment["backend"]) == (
        "cuda",
        ranks,
        backend,
    )
    assert None not in result["losses"]


def test_every_classic_rung_runs_and_keeps_the_numerics():
    result, _ = result_of("ladder", "--model", "convnet", "--opt", FIVE, "--keep-all")
    for name in FIVE.split(","):
        rung = rungs_of(result)[name]
        assert (rung["kept"], rung["numerics"]) == (True, "same"), rung["reason"]
        assert rung["phases_ms"]["backward"] > 0


def test_the_script_plugins_take_effect_on_a_gpu():
    source = (ROOT / "examples/scripts/classifier.py").read_text()
    source = source.replace("Net()\n", "Net().cuda()\n").replace("optim.SGD", "optim.AdamW")
    source = source.replace(", momentum=0.9", "").replace("model(images)", "model(images.cuda())")
    source = source.replace(", labels)", ", labels.cuda())").replace(
        "== labels", "== labels.cuda()"
    )
    Path("train.py").write_text(source)
    names = ["pin_memory", "tf32", "amp", "fused_adam", "cudnn_benchmark", "compile"]
    flags = ["--opt", ",".join(names), "--keep-all", "--timeout", 300]
    result, _ = result_of("ladder", *flags, "--allow-unprotected", "--", sys.executable, "train.py")
    assert result["environment"]["device"] == "cuda"
    for name in names:
        rung = rungs_of(result)[name]
        assert (rung["kept"], rung["numerics"]) == (True, "same"), rung["reason"]
