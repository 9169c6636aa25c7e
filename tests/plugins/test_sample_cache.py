"""`cache_samples` must give exactly the batches that the script would have got."""

import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import built_in, perfadvisor, result_of, rungs_of, write_images
from perfadvisor_plugins.data.fixed_parts import SampleReader, try_caching
from perfadvisor_plugins.data.sample_store import SampleStore
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import transforms as v1
from torchvision.datasets import MNIST, ImageFolder
from torchvision.transforms import v2

from perfadvisor import Training

COMMAND = ["--", sys.executable, "train.py"]


@pytest.fixture
def folder():
    return write_images(Path("images"), each=8)


@pytest.mark.parametrize(
    ("steps", "cut"),
    [
        ([v1.Resize(16), v1.ToTensor()], None),
        ([v1.Resize(16), v1.RandomCrop(12), v1.ToTensor()], 1),
        ([v1.RandomCrop(24), v1.Resize(16), v1.ToTensor()], 0),
        ([v2.Resize(16), v2.ToImage(), v2.RandomErasing(p=0.2, inplace=True)], 2),
    ],
)
def test_only_what_comes_before_the_first_random_transform_is_kept(folder, steps, cut):
    loader = DataLoader(ImageFolder(folder, v1.Compose(steps)), 4)
    reader = SampleReader(loader)
    reader.cuts = try_caching(loader).cuts
    assert reader.cuts.get(0) == cut
    fixed_part = reader.read(3)[1]
    for seed in range(12):
        torch.manual_seed(seed)
        expected = loader.dataset[3]
        torch.manual_seed(seed)
        torch.testing.assert_close(reader.finish(fixed_part), expected, rtol=0, atol=0)


class Own(torch.utils.data.Dataset):
    def __init__(self, read):
        self.read, self.seen = read, []
        self.transform = v1.Compose([v1.Resize(4), v1.RandomHorizontalFlip()])

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return self.read(self, torch.full([1, 8, 8], float(index)))


@pytest.mark.parametrize(
    "read",
    [
        lambda _, image: image + np.random.rand(),
        lambda self, image: self.transform(image + torch.rand(1)),
        lambda self, image: self.transform(image) * 2,
        lambda self, image: self.transform(image).mul_(2),
        lambda _, image: image * (np.random.default_rng().random() > 0.001),
        lambda self, image: self.seen.append(1) or image,
    ],
)
def test_a_sample_with_no_fixed_part_is_refused(read):
    assert isinstance(try_caching(DataLoader(Own(read), 4)), str)
    assert not isinstance(try_caching(DataLoader(Own(lambda s, image: s.transform(image)), 4)), str)


def test_the_store_keeps_to_its_capacity():
    store = SampleStore(count=4, capacity=10)
    for index in range(4):
        store.put(index, bytes([index]) * 4)
    assert [store.get(index) for index in range(4)] == [b"\0" * 4, b"\1" * 4, None, None]


SCRIPT = """
import os, pathlib, time, torch
from torchvision import transforms
class Slow(torch.utils.data.Dataset):
    def __init__(self):
        self.labels = torch.zeros(24)
        self.transform = transforms.Compose([transforms.Resize(6), transforms.RandomCrop(4)])
    def __len__(self):
        return 24
    def __getitem__(self, index):
        time.sleep({seconds})
        os.write(reads, b".")
        image = torch.arange(64.0).view(1, 8, 8) * float(pathlib.Path("scale").read_text()) + index
        return self.transform(image), self.labels[index].item()
torch.manual_seed(0)
reads = os.open("reads", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC)
pathlib.Path("scale").write_text("1")
data = Slow()
loader = torch.utils.data.DataLoader(data, 4, shuffle=True, {options})
model = torch.nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-5)
for epoch in range({epochs}):
    for step, (images, labels) in enumerate(loader):
        optimizer.zero_grad()
        (model(images.flatten(1))[:, 0] - labels).square().mean().backward()
        optimizer.step()
        {in_step}
    {after_epoch}
print("weights", model.weight.tolist())
"""


def write_script(options="", in_step="", after_epoch="", epochs=8, seconds=0.001):
    Path("train.py").write_text(textwrap.dedent(SCRIPT.format(**locals())))


def weights_and_reads(name):
    done = perfadvisor("run", "--opt", name, *COMMAND)
    [line] = [line for line in done.stdout.splitlines() if line.startswith("weights")]
    return line, len(Path("reads").read_bytes())


@pytest.mark.parametrize("options", ["num_workers=2", pytest.param("", marks=pytest.mark.slow)])
def test_the_workers_share_one_cache_and_the_training_is_identical(options):
    write_script(options, epochs=16)
    (usual, all_reads), (cached, reads) = map(weights_and_reads, ("none", "cache_samples"))
    assert cached == usual and all_reads == 16 * 24 and reads < all_reads / 2 + 40


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"after_epoch": "data.labels += epoch", "options": "num_workers=2"},
        {"after_epoch": "data.transform.transforms[0].size = 6 + epoch"},
        {"after_epoch": "pathlib.Path('scale').write_text(str(epoch % 2))"},
        {"in_step": "if epoch > 2: data.labels[step] += 1"},
    ],
)
def test_a_data_set_that_changes_trains_as_it_would_without_the_cache(change):
    write_script(**change)
    assert weights_and_reads("cache_samples")[0] == weights_and_reads("none")[0]


@pytest.mark.slow
def test_the_check_sees_cached_samples():
    write_script(epochs=1000)
    flags = ["--no-measure", "--allow-unprotected", "--opt", "cache_samples"]
    assert rungs_of(result_of("ladder", *flags, *COMMAND)[0])["cache_samples"]["numerics"] == "same"


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [1, 3])
def test_no_gain_is_promised_for_the_first_epoch(epochs):
    write_script(epochs=epochs, seconds=0.01)
    Path("train.py").write_text(Path("train.py").read_text().replace("24", "400"))
    flags = ["--allow-unprotected", "--opt", "cache_samples", "--budget", 70]
    result, _ = result_of("optimize", *flags, *COMMAND)
    assert result["recommended"] == (["cache_samples"] if epochs > 1 else [])
    assert result["run_seconds"]["after"] > 400 * 0.01


def test_a_data_set_that_is_one_array_is_read_a_batch_at_a_time():
    digits = MNIST.__new__(MNIST)
    digits.data, digits.targets = (
        torch.randint(256, (20, 28, 28), dtype=torch.uint8),
        torch.arange(20),
    )
    digits.transform, digits.target_transform = (
        v1.Compose([v1.ToTensor(), v1.Normalize(0.1, 0.3)]),
        None,
    )
    loader = DataLoader(Subset(ConcatDataset([digits, digits]), range(5, 35)), 8)
    expected = list(loader)
    built_in("batch_augment").call(
        "loader", loader=loader, training=Training(torch.device("cpu"), "script")
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("PIL.Image.fromarray", None)
        torch.testing.assert_close(list(loader), expected)


@pytest.mark.parametrize(
    ("read", "is_refused"),
    [
        (lambda self, image: self.transform(image), False),
        (lambda self, _: self.table.add_(1).clone(), True),
        (lambda _, image: torch.manual_seed(0) and image, True),
    ],
)
def test_workers_stay_if_they_keep_a_side_effect_from_the_training(read, is_refused):
    dataset = Own(read)
    dataset.table = torch.zeros(4)
    loader = DataLoader(dataset, 4, num_workers=1)
    built_in("no_workers").call("loader", loader=loader)
    assert loader.num_workers == is_refused and not dataset.table.any()


@pytest.mark.slow
def test_no_gain_is_promised_if_the_data_set_is_new_in_each_epoch():
    write_script(after_epoch="loader = torch.utils.data.DataLoader(Slow(), 4)", seconds=0.01)
    Path("train.py").write_text(Path("train.py").read_text().replace("24", "400"))
    flags = ["--allow-unprotected", "--opt", "cache_samples", "--budget", 70]
    assert result_of("optimize", *flags, *COMMAND)[0]["recommended"] == []


@pytest.mark.slow
def test_an_unbatched_loader_can_read_a_cached_data_set():
    write_script(after_epoch="list(torch.utils.data.DataLoader(data, None))")
    assert weights_and_reads("cache_samples")[0] == weights_and_reads("none")[0]
