"""The whole check, worker half and judge, on trainers in this process."""

import functools
from dataclasses import replace

import pytest
import torch
import torchvision
from helpers import ROOT, make_trainer, write_plugin
from perfadvisor_plugins.precision import loss_scaling

from perfadvisor.measure import numerics
from perfadvisor.protocol import CheckReport, CheckSteps, Distance
from perfadvisor.worker.checking import samples
from perfadvisor.worker.checking.check import Check
from perfadvisor.worker.plugin import Plugin
from perfadvisor.workload.models import BUILDERS

pytestmark = pytest.mark.usefixtures("undo_check_patches")
FAULTS = {
    "halved": "gradients are 0.5×",
    "frozen": "is not updated",
    "rate": "lr is 0.0189 where the baseline has 0.018",
    "hidden_rate": "updates are 1.05×",
    "momentum": "momentum is 0 where the baseline has 0.9",
    "hidden_momentum": "updates are 0.",
    "stale": "gradients are",
    "backward": "gradient",
    "flipped": "the gradient of ",
    "statistics": "buffers change by",
    "dropped": "samples are dropped",
    "repeated": "samples are repeated",
    "nan": "NaN",
    "no_statistics": "is missing",
    "split": "weight_decay is 0 for 1 tensors and 0.0005 for 10 tensors",
}


class Bench:
    def __init__(self, arrays, folder, model, device="cpu", lead=1, spare_bytes=2**30):
        self.arrays, self.folder, self.model = arrays, str(folder), model
        self.device, self.lead = device, lead
        self.check = functools.partial(Check, spare_bytes=spare_bytes)
        self.baseline = self.report(record=True)

    def report(self, *plugins, noise=0.0, record=False):
        trainer = make_trainer(
            self.arrays, *plugins, model=self.model, device=self.device, check=self.check
        )
        for _ in range(self.lead):
            trainer.step()
        steps = trainer.check.steps(CheckSteps(self.folder, record, noise))
        try:
            while True:
                next(steps)
                trainer.step()
        except StopIteration as finished:
            return finished.value

    def judge(self, *plugins):
        report = self.report(*plugins)
        flawless = numerics.noise_free_control(self.baseline, report)
        if (judgement := numerics.judge(self.baseline, report, flawless)).answer == "same":
            return judgement
        control = self.report(noise=numerics.NOISE[report.precision])
        return numerics.judge(self.baseline, report, control)


def wrong(fault):
    return Plugin(str(ROOT / "tests/wrong_plugin.py"), fault)


@pytest.mark.parametrize("lead", [1, 12])
@pytest.mark.parametrize(
    "stack", ["amp", "nhwc", "fused_sgd", "set_to_none", "amp nhwc fused_sgd set_to_none"]
)
def test_built_ins_pass(arrays, tmp_path, stack, lead):
    bench = Bench(arrays, tmp_path, "convnet", lead=lead)
    assert bench.judge(*stack.split()) == numerics.Judgement("same")


@pytest.mark.parametrize(("fault", "reason"), FAULTS.items())
def test_a_planted_fault_is_caught_and_named(arrays, tmp_path, fault, reason):
    judgement = Bench(arrays, tmp_path, "convnet", lead=3).judge(wrong(fault))
    assert judgement.answer == "differs"
    assert reason in judgement.reason


@pytest.mark.slow
@pytest.mark.parametrize("spare_bytes", [0, 2**30], ids=["repeats", "first weights"])
def test_samples_of_large_tensors_tell_the_same_and_keep_the_record_small(
    arrays, tmp_path, monkeypatch, spare_bytes
):
    monkeypatch.setattr(samples, "SAMPLED_VALUES", 0)
    bench = Bench(arrays, tmp_path, "convnet", lead=3, spare_bytes=spare_bytes)
    weights = bench.baseline.settings["the number of weights"]
    assert (tmp_path / "0-0.pt").stat().st_size < weights
    for stack in (["nhwc", "fused_sgd"], ["amp"], ["amp_o2"]):
        assert bench.judge(*stack) == numerics.Judgement("same")
    assert [fault for fault in FAULTS if bench.judge(wrong(fault)).answer != "differs"] == []


def test_a_table_of_which_the_sample_misses_every_used_row_is_still_checked(
    arrays, tmp_path, monkeypatch
):
    class Lookup(torch.nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(10**6, 3), torch.nn.Linear(3, classes)

        def forward(self, images):
            return self.head(images.mean((2, 3)) * self.table(torch.tensor([7])))

    monkeypatch.setitem(BUILDERS, "convnet", Lookup)
    monkeypatch.setattr(samples, "SAMPLED_VALUES", 0)
    body = (
        "@hookimpl\ndef perfadvisor_model(model): model.table.weight.register_hook(lambda g: g / 2)"
    )
    bench = Bench(arrays, tmp_path, "convnet")
    assert bench.judge("amp").answer == "same"
    assert "table.weight" in bench.judge(Plugin(str(write_plugin("halves", body)))).reason


@pytest.mark.parametrize("fault", ["halved", "frozen", "rate", "nan"])
def test_bf16_does_not_hide_a_gross_fault(arrays, tmp_path, fault):
    assert Bench(arrays, tmp_path, "convnet").judge("amp", wrong(fault)).answer == "differs"


@pytest.mark.slow
def test_resnet50_is_chaotic_yet_rounding_passes_and_five_percent_does_not(
    arrays, tmp_path, monkeypatch
):
    # Its chaos comes from its depth, so a thinner one will do.
    thin = functools.partial(torchvision.models.resnet50, width_per_group=8)
    monkeypatch.setattr(torchvision.models, "resnet50", thin)
    bench = Bench(arrays, tmp_path, "resnet50")
    control = bench.report(noise=numerics.NOISE["fp32"])
    answers = [
        numerics.judge(bench.baseline, bench.report(*stack), control).answer
        for stack in (["nhwc", "fused_sgd", "set_to_none"], [wrong("hidden_rate")])
    ]
    assert answers == ["same", "differs"]
    updates = [each for each in control.steps[0] if each.group == "update"]
    assert max(each.error / each.expected for each in updates) > 1000 * numerics.NOISE["fp32"]


def test_sums_that_cancel_between_batch_norms_are_not_taken_for_faults(
    arrays, tmp_path, monkeypatch
):
    def shufflenet_unit(classes):
        nn = torch.nn
        layers = [nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()]
        for _ in range(3):
            layers += [nn.Conv2d(32, 32, 3, groups=32, bias=False), nn.BatchNorm2d(32)]
            layers += [nn.Conv2d(32, 32, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))

    monkeypatch.setitem(BUILDERS, "convnet", shufflenet_unit)
    bench = Bench(arrays, tmp_path, "convnet", lead=3)
    assert [bench.judge(name) for name in ("nhwc", "amp")] == [numerics.Judgement("same")] * 2
    assert bench.judge(wrong("flipped")).answer == "differs"


@pytest.mark.parametrize(("gradient", "answer"), [(1e-9, "same"), (None, "differs")])
def test_noise_may_move_a_weight_whose_true_gradient_is_zero_but_not_a_frozen_one(gradient, answer):
    """In fp32, the update of a bias in front of a batch norm can round to nothing at all."""

    def report(moved):
        sizes = [("gradient", 1, 1), ("gradient", 2, 1), ("update", 1, 1), ("update", 2, 1)]
        sizes += [("gradient", 0, gradient)] if gradient else []
        step = [Distance(g, index, "", "w", size, size=8, actual=size) for g, index, size in sizes]
        step.append(Distance("update", 0, "", "bias", 0.0, size=8, actual=moved, error=moved))
        return CheckReport([step, step], [False, False], True, [1], [1], {}, "bf16")

    assert numerics.judge(report(0), report(1e-4), report(0)).answer == answer


def test_a_loss_scaler_does_not_hide_nan(arrays, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scaling, "half_type", lambda *_: torch.float16)
    assert (
        "overflow in every step"
        in Bench(arrays, tmp_path, "convnet").judge("amp", wrong("nan")).reason
    )


def test_a_baseline_that_cannot_repeat_itself_gives_unclear(arrays, tmp_path):
    bench = Bench(arrays, tmp_path, "convnet")
    control = replace(bench.report(noise=numerics.NOISE["fp32"]), loaded=[1, 2])
    assert numerics.judge(bench.baseline, bench.report("nhwc"), control).answer == "unclear"


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["convnet", "resnet50"])
def test_on_a_gpu(arrays, tmp_path, model):
    bench = Bench(arrays, tmp_path, model, device="cuda", lead=21)
    assert bench.judge("amp", "nhwc", "fused_sgd", "set_to_none").answer == "same"
    assert [fault for fault in FAULTS if bench.judge(wrong(fault)).answer != "differs"] == []


def test_compiled_code_must_draw_alike_only_if_the_baseline_draws(arrays, tmp_path, monkeypatch):
    assert not Bench(arrays, tmp_path, "convnet").baseline.drew
    relu = torch.nn.functional.relu
    monkeypatch.setattr(torch.nn.functional, "relu", lambda x, **_: relu(x) * torch.rand(()))
    assert Bench(arrays, tmp_path, "convnet").baseline.drew
