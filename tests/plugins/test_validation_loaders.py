"""Optimizations of loading reach validation and later trainings, and keep their batches."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import built_in, perfadvisor, write_images
from torch.utils.data import DataLoader, Subset, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder

FIXED = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.2] * 3)]


@pytest.mark.parametrize(
    ("steps", "workers", "is_batched"),
    [(FIXED, 0, True), (FIXED, 1, False), ([transforms.RandomCrop(24), *FIXED], 0, False)],
)
def test_validation_is_batched_only_where_that_gives_the_same(steps, workers, is_batched):
    dataset = ImageFolder(write_images(Path("images"), each=5), transforms.Compose(steps))
    loader = DataLoader(dataset, 4, num_workers=workers)
    built_in("batch_augment").call("validation_loader", loader=loader)
    assert (loader.collate_fn is not default_collate) == is_batched
    if is_batched:
        torch.testing.assert_close(list(loader), list(DataLoader(dataset, 4)))
        rebuilt = DataLoader(Subset(loader.dataset, range(6)), 3)
        torch.testing.assert_close(list(rebuilt), list(DataLoader(dataset, 3))[:2])


TWO_TRAININGS = """
import time, torch
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 16
    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.full([4], float(index))
def load():
    return torch.utils.data.DataLoader(Slow(), 4, num_workers=1)
for training in range(2):
    model, training_loader, validation_loader = torch.nn.Linear(4, 1), load(), load()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for epoch in range(2):
        model.train()
        for x in training_loader:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        if epoch == 0:
            print("training", training_loader.num_workers)
        model.eval()
        with torch.no_grad():
            total = sum(x.sum().item() for x in validation_loader)
        print("validation", validation_loader.num_workers, total)
"""


@pytest.mark.parametrize(("names", "later"), [("cache_samples,no_workers", 0), ("no_workers", 1)])
def test_each_training_loses_its_workers_and_validation_does_once_it_is_cached(names, later):
    Path("train.py").write_text(TWO_TRAININGS)
    done = perfadvisor("run", "--opt", names, "--", sys.executable, "train.py")
    expected = ["training 0", "validation 1 480.0", f"validation {later} 480.0"]
    assert done.stdout.splitlines() == 2 * expected
