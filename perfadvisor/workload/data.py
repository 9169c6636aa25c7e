"""The input pipeline: per-image PIL transforms in loader workers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import transforms

from perfadvisor.hooks import Training
from perfadvisor.worker.process import die_with_parent
from perfadvisor.workload.config import Config

Draw = tuple[int, int]  # an image's index, and the seed of its augmentation


class AugmentedImages(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, folder: Path, config: Config) -> None:
        self.pixels = np.load(folder / "pixels.npy", mmap_mode="r").view(np.ndarray)
        self.labels = np.load(folder / "labels.npy")
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=config.crop_padding),
                transforms.RandomHorizontalFlip(),
                transforms.RandomRotation(config.rotation_degrees),
                transforms.ToTensor(),
                transforms.Normalize(config.mean, config.std),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, draw: Draw) -> tuple[torch.Tensor, int]:
        index, seed = draw
        torch.default_generator.manual_seed(seed)
        return self.transform(Image.fromarray(self.pixels[index])), int(self.labels[index])


class SeedingSampler(DistributedSampler[Any]):
    """Gives each draw its own seed, so that no count of ranks or workers changes a global batch."""

    def __iter__(self) -> Iterator[Draw]:
        first_seed = (self.seed + self.epoch) * len(self.dataset)  # type: ignore[arg-type]
        return ((index, first_seed + index) for index in super().__iter__())


def training_loader(folder: Path, config: Config, training: Training) -> DataLoader[Any]:
    images = AugmentedImages(folder, config)
    sampler = SeedingSampler(
        images, training.ranks, training.rank, seed=config.seed, drop_last=True
    )
    return DataLoader(
        images,
        batch_size=config.batch_size // training.ranks,
        sampler=sampler,
        drop_last=True,
        num_workers=config.workers,
        pin_memory=training.device.type == "cuda",
        worker_init_fn=die_with_parent,
    )
