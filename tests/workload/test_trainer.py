import json

import pytest
import torch
from helpers import ROOT, SMALL, python, result_of, squeezed, write_plugin

from perfadvisor.workload.config import Config
from perfadvisor.workload.models import BUILDERS, build
from perfadvisor.workload.placement import place
from perfadvisor.workload.target import OWN_MODELS, SAMPLE_MODEL


@pytest.mark.parametrize(
    ("name", "classes", "count"),
    [("resnet50", 100, 23_712_932), ("convnet", 100, 126_196), ("fastresnet", 10, 6_573_130)],
)
def test_the_models_are_the_published_ones(name, classes, count):
    assert sum(p.numel() for p in build(name, classes).parameters()) == count


@pytest.mark.parametrize(
    "name", [*OWN_MODELS, "wide_resnet50_2", "alexnet", "googlenet", "inception_v3", "vit_b_32"]
)
def test_every_kind_of_model_takes_small_images(name):
    assert {*OWN_MODELS, SAMPLE_MODEL} == set(BUILDERS)
    with torch.device("meta"):
        assert build(name, 7)(torch.empty(2, 3, 32, 32)).shape == (2, 7)


@pytest.mark.parametrize(
    ("asked", "gpus", "backend", "words", "batch", "workers"),
    [
        (None, 0, None, "one process on the CPU", 4, 2),
        (1, 1, "nccl", "1 DDP rank over NCCL", 256, 6),
        (2, 4, "nccl", "2 DDP ranks over NCCL, one GPU each", 256, 4),
        (3, 1, "gloo", "3 DDP ranks sharing 1 GPU over gloo", 258, 2),
        (2, 0, "gloo", "2 DDP ranks on the CPU over gloo, 4 cores each", 8, 1),
    ],
)
def test_ranks_go_where_the_hardware_allows(asked, gpus, backend, words, batch, workers):
    placement = place("auto", asked, gpus, cores=8)
    config = Config().placed(placement)
    assert (placement.backend, config.batch_size, config.workers) == (backend, batch, workers)
    assert words in placement.describe()


@pytest.mark.parametrize(("batch", "lr"), [(128, 0.1), (256, 0.14), (1024, 0.28), (2048, 0.4)])
def test_the_learning_rate_follows_the_recipe(batch, lr):
    assert Config(batch_size=batch).placed(place("cpu", None, 0, 1)).lr == lr


def test_run_gives_the_losses_of_the_plain_loop(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = ["--model", "convnet", "--seed", "3", "--steps", "6"]
    ours, done = result_of("run", *flags, "--workers", 2, "--data", "synthetic")
    plain = python(ROOT / "examples/plain_loop.py", *flags).stdout
    assert ours["losses"] == json.loads(plain)["losses"]
    assert (ours["schema"], ours["parameters"], len(ours["losses"])) == (1, 126_196, 6)
    assert ours["samples_per_second"] == pytest.approx(4000 / ours["step_ms"])
    assert "generated images" in done.stdout and "pinned off" in squeezed(done.stdout)


@pytest.mark.slow
def test_two_ranks_reach_the_weights_of_one_and_listen_only_on_loopback(images):
    body = """
        import psutil, torch

        @hookimpl
        def perfadvisor_model(model):
            for index, layer in enumerate(model):
                if isinstance(layer, torch.nn.BatchNorm2d):
                    model[index] = torch.nn.Identity()
            model.double()  # so that no rounding error grows large enough to hide a real one

        @hookimpl
        def perfadvisor_input(tensor):
            return tensor.double()

        @hookimpl
        def perfadvisor_detail(training):
            torch.save(training.models[0].state_dict(), f"{training.rank}of{training.ranks}.pt")
            ours = [psutil.Process(), psutil.Process().parent()]
            listening = [c for p in ours for c in p.net_connections() if c.status == "LISTEN"]
            return " ".join({connection.laddr.ip for connection in listening})
    """
    flags = [*SMALL, "--plugin", write_plugin("plain", body), "--opt", "plain", "--data", images]
    one, _ = result_of("run", *flags, "--batch-size", 64)
    two, done = result_of("run", *flags, "--batch-size", 64, "--gpus", 2)
    for rank in ("0of2.pt", "1of2.pt"):
        torch.testing.assert_close(torch.load(rank), torch.load("0of1.pt"), atol=1e-10, rtol=0)
    assert two["losses"] == pytest.approx(one["losses"], abs=1e-10)
    assert (two["environment"]["ranks"], two["environment"]["backend"]) == (2, "gloo")
    assert two["details"]["plain"] in ("127.0.0.1", "::1")
    assert "2 DDP ranks on the CPU over gloo" in done.stdout
