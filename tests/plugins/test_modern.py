import copy

import fake_graphs
import numpy as np
import pytest
import torch
import torchvision
from helpers import built_in, make_trainer
from perfadvisor_plugins.data import batch_augment, batch_geometry
from PIL import Image
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import functional as pil

from perfadvisor import Training
from perfadvisor.worker import limits

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def unit(inputs, outputs, side=3, stride=1):
    return [nn.Conv2d(inputs, outputs, side, stride, side // 2), nn.BatchNorm2d(outputs), nn.ReLU()]


@pytest.mark.parametrize(
    ("name", "layers", "shape"),
    [
        ("matmul_conv", [nn.Conv2d(4, 6, 1, 2), nn.Conv2d(6, 64, 3, (2, 1), 1)], (2, 4, 7, 5)),
        ("winograd", [nn.Conv2d(64, 72, 3, padding=1)], (16, 64, 13, 13)),
        ("winograd", [nn.Conv2d(64, 64, 3, padding=1)], (16, 64, 7, 7)),
        ("pool_first", [*unit(3, 5), nn.MaxPool2d(2), nn.Conv2d(5, 2, 1)], (4, 3, 9, 7)),
        (
            "pool_first",
            [*unit(3, 5), nn.MaxPool2d(3, 2, 1), nn.LeakyReLU(inplace=True)],
            (4, 3, 8, 8),
        ),
        ("activation_checkpointing", [*unit(3, 4), *unit(4, 4)], (4, 3, 6, 6)),
        ("activation_checkpointing", [torchvision.models.resnet.BasicBlock(4, 4)], (4, 4, 6, 6)),
    ],
)
def test_a_rewritten_layer_has_the_same_outputs_gradients_and_buffers(name, layers, shape):
    torch.manual_seed(0)
    plain = nn.Sequential(*layers)
    changed = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    training, plugin = Training(torch.device("cpu"), "script", models=[changed]), built_in(name)
    assert not plugin.call("unavailable", training=training)
    assert not plugin.call("in_effect", training=training)
    plugin.call("model", model=changed, training=training)
    images, found = torch.randn(shape), []
    for model in (plain, changed):
        inputs = images.clone().requires_grad_()
        outputs = model(inputs)
        for _ in range(2):  # as a gradient penalty would
            outputs.sin().mean().backward(retain_graph=True)
        gradients = [inputs.grad, *(weight.grad for weight in model.parameters())]
        found.append([outputs, [100 * each for each in gradients], model.state_dict()])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert plugin.call("in_effect", training=training)


def test_pool_first_falls_back_for_a_negative_scale():
    plain = nn.Sequential(*unit(3, 4), nn.MaxPool2d(2))
    plain[1].weight.data[0] = -1
    changed, images = copy.deepcopy(plain), torch.randn(2, 3, 4, 4)
    built_in("pool_first").call("model", model=changed)
    assert torch.equal(plain(images), changed(images))


def test_activation_checkpointing_keeps_far_fewer_activations(arrays):
    kept = []
    for stack in ([], ["activation_checkpointing"]):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, sizes=sizes: (sizes.append(t.numel()), t)[1], lambda t: t
        ):
            make_trainer(arrays, *stack, batch_size=64).step()
        kept.append(sum(sizes))
    assert kept[1] < kept[0] / 3


def test_activation_checkpointing_does_not_fill_a_decoders_cache_twice():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 2, "num_heads": 2, "vocab_size": 20}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    plain = transformers.T5ForConditionalGeneration(config)
    changed, plugin = copy.deepcopy(plain), built_in("activation_checkpointing")
    training = Training(torch.device("cpu"), "script", models=[changed])
    plugin.call("model", model=changed, training=training)
    tokens = torch.arange(12).view(2, 6)
    for model in (plain, changed):
        model(tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (plain, changed)))
    assert plugin.call("in_effect", training=training)


@pytest.mark.parametrize("device", DEVICES)
def test_batch_augment_puts_each_pixel_where_pil_does(arrays, device):
    trainer = make_trainer(arrays, "batch_augment", device=device)
    batches, config = trainer.loader.dataset, trainer.config
    chance = np.random.default_rng(0).random((4, 64))
    images, labels = batches.augment(np.arange(64), chance)
    assert images.is_contiguous() and labels.tolist() == batches.targets[:64].tolist()
    agreement = []
    for image, pixels, (top, left, flip, turn) in zip(images, batches.data, chance.T, strict=False):
        theirs = pil.crop(pil.pad(Image.fromarray(pixels), 4), int(9 * top), int(9 * left), 32, 32)
        theirs = pil.rotate(pil.hflip(theirs) if flip < 0.5 else theirs, 30 * turn - 15)
        theirs = pil.normalize(pil.to_tensor(theirs), config.mean, config.std)
        agreement.append(float(((image.cpu() - theirs).abs() < 1e-5).float().mean()))
    assert min(agreement) > 0.97 and np.mean(agreement) > 0.99


def test_batch_augment_draws_as_the_pil_pipeline_does(tmp_path):
    # Each pixel's colour is its own place, so an output tells where it came from.
    y, x = np.mgrid[:32, :32]
    np.save(tmp_path / "pixels.npy", np.stack([y * 8, x * 8, 0 * x + 255], -1)[None].astype("u1"))
    np.save(tmp_path / "labels.npy", np.zeros(1, np.int64))
    draws, features = [(0, seed) for seed in range(3000)], []
    for stack in ([], ["batch_augment"]):
        loader = make_trainer(tmp_path, *stack, mean=(0, 0, 0), std=(1, 1, 1)).loader
        images = (loader.collate_fn(loader.dataset.__getitems__(draws))[0] * 255).round()
        across = images[:, :, 16, 24] - images[:, :, 16, 8]
        black = (images[:, 2] == 0).sum((1, 2))
        centre = images[:, :2, 16, 16].T
        features.append([*centre, *across.T[:2], black, centre.prod(0), across[:, 0] * centre[0]])
    for theirs, ours in zip(*features, strict=True):
        assert stats.ks_2samp(theirs, ours).pvalue > 0.001


def test_batch_augment_gives_an_image_the_same_draw_in_any_batch():
    seeds = np.arange(10, dtype=np.uint64)
    assert np.array_equal(
        batch_geometry._uniform(seeds, 4)[:, 7:], batch_geometry._uniform(seeds[7:], 4)
    )


def test_batch_augment_gathers_torchvisions_cifar_only_with_transforms_that_it_knows():
    dataset = object.__new__(torchvision.datasets.CIFAR100)
    dataset.data = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)
    dataset.targets, dataset.target_transform = [*range(6)], None
    dataset.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    loader = DataLoader(dataset, batch_size=4)
    expected = list(loader)
    batch_augment.perfadvisor_loader(loader, Training(torch.device("cpu"), "script"))
    torch.testing.assert_close(list(loader), expected)
    assert loader.dataset is not dataset and loader.dataset.targets == dataset.targets
    dataset.transform.transforms.insert(0, transforms.ColorJitter(0.1))
    assert batch_augment._read_recipe(DataLoader(dataset)) is None
    dataset.transform.transforms.append(transforms.Lambda(abs))
    assert "common torchvision ones" in batch_augment._why_not(DataLoader(dataset), None)


@pytest.mark.parametrize(
    ("device", "below"),
    [
        ("cpu", ["set_to_none"]),
        *(
            pytest.param("cuda", stack, marks=pytest.mark.gpu)
            for stack in ([], ["set_to_none"], ["amp", "nhwc", "set_to_none"], ["amp_o2"])
        ),
    ],
)
def test_cuda_graphs_follow_a_changing_rate_and_a_short_last_batch(
    arrays, monkeypatch, device, below
):
    if device == "cpu":
        fake_graphs.install(monkeypatch.setattr)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    found = []
    for top in ([], ["cuda_graphs"]):
        settings = {"device": device, "batch_size": 64, "drop_last": False}
        trainer = make_trainer(arrays, *below, "fused_sgd", *top, **settings)
        losses = []
        for step in range(19):
            trainer.set_learning_rate(0.001 * (step % 5))
            losses.append(trainer.step())
        found.append([losses, trainer.parameters, [weight.grad for weight in trainer.parameters]])
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-2)
    detail = built_in("cuda_graphs").call("detail", training=trainer.stack.training)
    assert detail == "13 steps ran without the graph"  # the first 11, and two short batches


def test_the_flops_of_resnet50_are_the_published_ones(arrays):
    trainer = make_trainer(arrays, model="resnet50", batch_size=2)
    counting = limits.count_flops()
    next(counting)
    trainer.step()
    with pytest.raises(StopIteration) as counted:
        next(counting)
    assert counted.value.value / 2 == pytest.approx(7.82e9, rel=0.002)
