import copy
import sys
from pathlib import Path

import pytest
import torch
from helpers import built_in, result_of
from perfadvisor_plugins.precision import loss_scaling
from torch import nn

from perfadvisor import Training


def backward_passes(training, plugin, batches, factor):
    for batch in batches:
        with plugin.call("phase", name="forward", training=training):
            output = training.models[0](batch)
        assert output.dtype == torch.float16
        loss = output.float().square().mean() * factor
        assert plugin.call("backward", loss=loss, retain_graph=False, training=training)


@pytest.fixture
def training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    return Training(torch.device("cpu"), "script", models=[model])


def test_the_script_sees_true_gradients_that_fp16_alone_would_lose(training):
    exact, batches = copy.deepcopy(training.models[0]), torch.randn(3, 4, 8, requires_grad=True)
    backward_passes(training, built_in("amp=fp16"), batches, factor=1e-7)
    found = [batches.grad, *(weight.grad for weight in training.models[0].parameters())]
    loss = sum(exact(batch).square().mean() for batch in batches) * 1e-7
    expected = torch.autograd.grad(loss, [batches, *exact.parameters()])
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine - theirs).norm() < 0.01 * theirs.norm()


def test_an_overflow_skips_the_update_until_the_scale_fits(training):
    plugin, model = built_in("amp=fp16"), training.models[0]
    optimizer, skips = torch.optim.SGD(model.parameters()), []
    for _ in range(8):
        optimizer.zero_grad()
        backward_passes(training, plugin, torch.randn(1, 4, 8), factor=1000)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        skips.append(plugin.call("optimizer_step", optimizer=optimizer, training=training))
    assert skips[0] and not skips[-1] and training.skipped_updates == skips.count(True)


def test_a_real_run_leaves_fp16_when_no_scale_helps(training, capsys):
    training.is_real_run, plugin = True, built_in("amp=fp16")
    backward_passes(training, plugin, torch.full((11, 4, 8), 1e6), factor=1)
    assert plugin.call("phase", name="forward", training=training) is None
    assert capsys.readouterr().err.count("amp falls back") == 1


@pytest.mark.parametrize(("has_bf16", "kind"), [(True, torch.bfloat16), (False, torch.float16)])
def test_fp16_is_the_default_on_a_gpu_without_bf16(monkeypatch, has_bf16, kind):
    monkeypatch.setattr("perfadvisor.worker.devices.CudaDevice.has_bf16", lambda device: has_bf16)
    training, plugin = Training(torch.device("cuda"), "script"), built_in("amp")
    assert loss_scaling.half_type(training, None) == kind and not plugin.why_unavailable(training)
    assert plugin.call("choices", training=training) == ["fp16"] * (not has_bf16)


def test_a_real_run_never_shows_the_scale_to_a_gradient_hook(training):
    training.is_real_run, model = True, training.models[0]
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    given = {"loss": model(torch.ones(8)).sum(), "retain_graph": False, "training": training}
    assert built_in("amp=fp16").call("backward", **given) is None
    assert "hooks" in training.stepped_aside["amp"]


@pytest.mark.slow
def test_fp16_passes_the_check_when_its_first_update_is_a_checked_step():
    # The loss is so large that the scale needs the whole lead-up to come down.
    Path("train.py").write_text("""import time, torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for step in range(12):
    optimizer.zero_grad()
    (8 * (model(torch.randn(4, 8) / 8) * torch.randn(4, 8).sign()).sum()).backward()
    optimizer.step()
    time.sleep(0.6)
""")
    flags = ["--opt", "amp=fp16", "--no-measure", "--allow-unprotected"]
    result, _ = result_of("ladder", *flags, "--", sys.executable, "train.py")
    assert result["rungs"][1]["numerics"] == "same"
