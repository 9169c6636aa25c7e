import sys
import types

import pytest
import torch
from helpers import built_in, make_trainer
from perfadvisor_plugins.precision import loss_scaling

from perfadvisor import Training
from perfadvisor.worker.checking.check import Check

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.usefixtures("undo_check_patches")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", ["amp", "bf16", "amp_o2", "nhwc", "fused_sgd", "set_to_none", "cudnn_benchmark"]
)
def test_each_is_off_in_the_baseline_and_takes_effect(arrays, monkeypatch, name, device):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    for stack, expected in (([], False), ([name], True)):
        trainer = make_trainer(arrays, *stack, device=device, check=Check)
        trainer.step(), trainer.step()
        assert built_in(name).call("in_effect", training=trainer.stack.training) is expected


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.bfloat16), pytest.param("cuda", torch.float16, marks=pytest.mark.gpu)],
)
def test_the_convolutions_really_get_half_precision_and_channels_last(arrays, device, dtype):
    trainer = make_trainer(arrays, "amp", "nhwc", device=device)
    seen = []
    trainer.model[0].register_forward_hook(lambda _, inputs, output: seen.extend([*inputs, output]))
    trainer.step()
    assert seen[0].is_contiguous(memory_format=torch.channels_last)
    assert seen[1].dtype == dtype


@pytest.mark.parametrize("device", DEVICES)
def test_o2_has_half_weights_and_fp32_batch_norm_and_masters(arrays, device):
    trainer = make_trainer(arrays, "amp_o2=bf16", "nhwc", "fused_sgd", device=device, lr=1e-5)
    kernel, norm = trainer.model[0].weight, trainer.model[1].weight
    master = trainer.stack.training.masters[kernel]
    before = master.detach().clone()
    trainer.step()
    assert (kernel.dtype, norm.dtype, master.dtype) == (torch.bfloat16, *[torch.float32] * 2)
    assert master.stride() == kernel.stride() == master.grad.stride()
    assert trainer.optimizer.param_groups[0]["fused"]
    # An update too small for 16 bits is not lost.
    assert (master != before).float().mean() > 0.9 > (kernel != before.bfloat16()).float().mean()
    assert torch.equal(kernel, master.bfloat16())


def test_the_baseline_pins_torchs_newer_defaults_off(arrays):
    trainer = make_trainer(arrays)
    trainer.step()
    gradient = trainer.parameters[0].grad
    trainer.step()
    assert trainer.parameters[0].grad is gradient
    assert trainer.optimizer.param_groups[0]["foreach"] is False


@pytest.mark.parametrize("device", DEVICES)
def test_fused_sgd_survives_an_overflow_in_the_first_step(arrays, device):
    # Fills new memory with NaN, so that an uninitialised momentum buffer cannot pass by luck.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        weights = []
        for stack in (["amp=fp16"], ["amp=fp16", "fused_sgd"]):
            scaler = torch.amp.GradScaler(device, init_scale=2.0**30, backoff_factor=2.0**-24)
            trainer = make_trainer(arrays, *stack, device=device)
            loss_scaling._scalers[trainer.stack.training] = scaler
            first = trainer.parameters[-2].detach().clone()
            trainer.step()
            assert torch.equal(trainer.parameters[-2], first)
            trainer.step()
            assert not torch.equal(trainer.parameters[-2], first)
            weights.append(trainer.parameters)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)


def test_cudnn_benchmark_says_why_it_cannot_run_on_a_cpu():
    training = Training(torch.device("cpu"), "workload")
    assert "needs CUDA" in built_in("cudnn_benchmark").call("unavailable", training=training)


@pytest.mark.parametrize(
    ("extensions", "detail"), [(True, "Apex FusedSGD"), (False, "torch's fused SGD")]
)
def test_apex_is_chosen_only_with_its_extensions(monkeypatch, extensions, detail):
    """A fake stands for Apex."""
    fused = type("FusedSGD", (torch.optim.SGD,), {})
    applier = types.SimpleNamespace(
        multi_tensor_applier=types.SimpleNamespace(available=extensions)
    )
    monkeypatch.setitem(sys.modules, "apex", types.ModuleType("apex"))
    monkeypatch.setitem(sys.modules, "apex.optimizers", types.SimpleNamespace(FusedSGD=fused))
    monkeypatch.setitem(sys.modules, "apex.multi_tensor_apply", applier)
    plain = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.3, momentum=0.8)
    training = Training(torch.device("cuda"), "workload")
    chosen = built_in("fused_sgd").call("optimizer", optimizer=plain, training=training) or plain
    training.optimizers.append(chosen)
    assert built_in("fused_sgd").call("detail", training=training) == detail
    assert (chosen.param_groups[0]["lr"], chosen.param_groups[0]["momentum"]) == (0.3, 0.8)


@pytest.mark.gpu
def test_real_apex_takes_the_same_steps(arrays):
    pytest.importorskip("amp_C", reason="needs NVIDIA Apex with its CUDA extensions")
    plain, fused = (make_trainer(arrays, *s, device="cuda") for s in ([], ["fused_sgd"]))
    plain.step(), fused.step()
    assert type(fused.optimizer).__module__.startswith("apex")
    torch.testing.assert_close(fused.parameters, plain.parameters, atol=1e-4, rtol=1e-3)
