"""The optimizations that act on a script's batches."""

import numpy as np
import pytest
import torch
from helpers import built_in
from perfadvisor_plugins.data import batch_transforms
from PIL import Image
from scipy import stats
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset
from torchvision import transforms as v1
from torchvision.transforms import v2

from perfadvisor import Training
from perfadvisor.worker.profiling.padding import Tokens


def script(**more):
    return Training(torch.device("cpu"), "script", **more)


def padded(lengths, width=32, fill=0, left=False):
    rows = torch.arange(width) < torch.tensor(lengths)[:, None]
    rows = rows.flip(1) if left else rows
    return torch.randint(5, 99, rows.shape).where(rows, fill), rows.long()


@pytest.mark.parametrize("left", [False, True])
def test_padding_is_trimmed_from_every_tensor_but_no_token_or_label_is(left):
    plugin, training = built_in("trim_padding"), script()
    for lengths, labelled, kept in (
        ([3, 9], [3, 9], 16),
        ([3, 4], [3, 20], 24),
        ([32, 2], [1, 1], 32),
    ):
        ids, mask = padded(lengths, left=left)
        batch = {"input_ids": ids, "attention_mask": mask, "class": torch.tensor([0, 1])}
        batch["labels"] = padded(labelled, fill=-100, left=left)[0]
        batch["position_ids"] = torch.arange(32).expand(2, 32)
        trimmed = plugin.call("batch", batch=batch, training=training) or batch
        for key in batch.keys() - {"class"}:
            assert torch.equal(
                trimmed[key], batch[key][:, -kept:] if left else batch[key][:, :kept]
            )
    assert plugin.call("detail", training=training) == "25% of the columns were dropped"


def test_a_text_that_ends_in_repeats_is_no_padding():
    plugin, ids = built_in("trim_padding"), padded([3], fill=7)[0]
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert plugin.call("batch", batch=batch, training=script()) is None
    assert plugin.call("batch", batch=(ids, torch.tensor([1])), training=script())[0].shape == (
        1,
        8,
    )
    training = script(models=[None], loaders=[None], batches=[batch])
    assert "no column" in plugin.call("unavailable", training=training)


def test_buckets_keep_each_ranks_samples_and_leave_little_padding():
    lengths = np.random.default_rng(0).integers(2, 100, 403)
    texts = [([index, *range(length)], 1) for index, length in enumerate(lengths)]
    sampler = DistributedSampler(texts, 2, 1)
    loader = DataLoader(texts, 8, sampler=sampler, collate_fn=lambda rows: [r[0][0] for r in rows])
    before, plugin = list(loader), built_in("bucket_by_length")
    assert not plugin.call("unavailable", training=script(loaders=[loader]))
    plugin.call("loader", loader=loader)
    after = list(loader)
    assert list(map(len, after)) == list(map(len, before)) and len(loader) == len(before)
    assert sorted(np.concatenate(after)) == sorted(np.concatenate(before))
    widths = [[lengths[batch].max() for batch in epoch] for epoch in (before, after)]
    assert sum(widths[1]) < 0.7 * sum(widths[0]) and widths[1][:16] != sorted(widths[1][:16])
    sampler.set_epoch(1)
    assert list(loader) != after
    even = script(loaders=[DataLoader([torch.arange(9)] * 50, 4)])
    assert "same length" in plugin.call("unavailable", training=even)


def test_tokens_are_counted_without_padding_also_where_little_of_it_shows():
    tokens = Tokens()
    tokens.start(script(models=[torch.nn.Embedding(1, 1)]))
    tokens.saw(dict(zip(("input_ids", "attention_mask"), padded([3, 9]), strict=True)))
    tokens.saw(padded([32, 5, 9])[0])
    tokens.saw(padded([32, 31, 30])[0])
    tokens.saw_loaded(padded([32, 5, 9])[0])
    assert (tokens.stop(), tokens.padded) == (12 + 46 + 93, 96)
    tokens.start(script(models=[torch.nn.Linear(1, 1)]))
    tokens.saw(padded([32, 5, 9])[0])
    assert tokens.stop() == 0


class Pictures(Dataset):
    def __init__(self, transform, sizes=(12,), then=lambda image, index: (image, index)):
        self.change, self.then = transform, then
        colours = np.random.default_rng(0).integers(30, 226, (14, 14, 3), dtype=np.uint8)
        self.images = [Image.fromarray(colours[:size, :size]) for size in sizes]

    def __len__(self):
        return 1500

    def __getitem__(self, index):
        return self.then(self.change(self.images[index % len(self.images)]), index)


def by_the_batch(dataset, size):
    plugin, loader = built_in("batch_augment"), DataLoader(dataset, size)
    plugin.call("loader", loader=loader, training=script())
    assert loader.dataset is not dataset
    return next(iter(loader))


def tensor(kind):
    return [v1.ToTensor()] if kind is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


RANDOM = {
    "crop": lambda t: [t.RandomCrop(10, (2, 1), padding_mode="reflect"), t.RandomVerticalFlip(0.3)],
    "rotation": lambda t: [t.RandomHorizontalFlip(), t.RandomRotation((5, 40))],
    "colour": lambda t: [t.ColorJitter(0.4, 0.4, 0.4, 0.1), t.RandomGrayscale(0.2)],
    "erasing": lambda t: [t.Resize(10)],
}


@pytest.mark.parametrize("kind", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("form", RANDOM)
def test_any_data_sets_transforms_draw_by_the_batch_as_they_do_one_by_one(kind, form):
    last = [kind.Normalize([0.5] * 3, [0.2] * 3), *[kind.RandomErasing(0.7)] * (form == "erasing")]
    transform = kind.Compose([*RANDOM[form](kind), *tensor(kind), *last])
    dataset = Subset(Pictures(transform, (12, 14) if form == "crop" else (12,)), range(1500))
    torch.manual_seed(0)
    ours, theirs = by_the_batch(dataset, 1500), next(iter(DataLoader(dataset, 1500)))
    assert torch.equal(ours[1], theirs[1]) and ours[0].shape == theirs[0].shape
    for images in (ours, theirs):
        x = images[0]
        images[:] = (
            x.mean((1, 2, 3)),
            x.std((1, 2, 3)),
            x[:, 0, 2, 3],
            x[:, 2, 7, 1] - x[:, 1, 7, 1],
        )
    for mine, other in zip(ours, theirs, strict=True):
        # PIL rounds down after each change of colour, which moves it by a level or two of 255.
        assert stats.wasserstein_distance(mine, other) < 0.12 * other.std() + 0.03 * (
            form == "colour"
        )


@pytest.mark.parametrize("kind", ["brightness", "contrast", "saturation", "hue", "rotation"])
def test_each_change_is_torchvisions_own(kind):
    images, factors = torch.rand(3, 3, 9, 13), torch.tensor([0.11, 0.32, 0.47])
    if kind == "rotation":
        ours = batch_transforms.rotate(images, 100 * factors, "nearest")
        theirs = [
            v2.functional.rotate(i, 100 * float(f)) for i, f in zip(images, factors, strict=True)
        ]
    else:
        ours = batch_transforms.adjust(kind, images, factors.view(-1, 1, 1, 1))
        adjust = getattr(v2.functional, f"adjust_{kind}")
        theirs = [adjust(i, float(f)) for i, f in zip(images, factors, strict=True)]
    torch.testing.assert_close(ours, torch.stack(theirs), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "then",
    [
        lambda image, _: (image.flatten(), 0),
        lambda image, _: (image, torch.zeros(12, 12)),
        lambda image, _: (2 * image, image),
        lambda image, _: (v2.RandomInvert(0.5)(image), 0),
    ],
    ids=["changed afterwards", "with a mask", "used twice", "passed over by v2"],
)
def test_a_data_set_that_does_more_with_its_image_is_left_alone(then):
    loader = DataLoader(Pictures(v1.Compose([v1.RandomHorizontalFlip(), v1.ToTensor()]), then=then))
    training = script(loaders=[loader])
    assert "one image in each sample" in built_in("batch_augment").call(
        "unavailable", training=training
    )


def test_transforms_that_are_changed_later_are_followed():
    dataset = Pictures(v1.Compose([v1.Resize(8), v1.ToTensor()]))
    built_in("batch_augment").call(
        "loader", loader=(loader := DataLoader(dataset, 2)), training=script()
    )
    dataset.change.transforms[0] = v1.Resize(6)
    assert next(iter(loader))[0].shape == (2, 3, 6, 6)
    loader.dataset.change = v1.Compose([v1.Resize(4), v1.ToTensor()])
    assert next(iter(loader))[0].shape == (2, 3, 4, 4)
