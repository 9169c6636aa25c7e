"""The input pipeline: per-image PIL transforms in loader workers."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import transforms

from perfadvisor.hooks import Training
from perfadvisor.worker.process import die_with_parent
from perfadvisor.workload.config import Config
from perfadvisor.workload.images import SIDE, read_split

SeededIndex = tuple[int, int]  # an image's index, and the seed of its augmentation
Sample = tuple[torch.Tensor, int]


class AugmentedImages(Dataset[Sample]):
    def __init__(self, folder: Path, config: Config) -> None:
        # Named as in torchvision's CIFAR, so that a plugin can treat both alike.
        self.data, self.targets = read_split(folder)
        self.target_transform = None
        steps = []
        if config.augment:
            steps.append(transforms.RandomCrop(SIDE, padding=config.crop_padding))
            if config.flip:
                steps.append(transforms.RandomHorizontalFlip())
            if config.rotation_degrees:
                steps.append(transforms.RandomRotation(config.rotation_degrees))
        steps += [transforms.ToTensor(), transforms.Normalize(config.mean, config.std)]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, item: SeededIndex) -> Sample:
        index, seed = item
        torch.default_generator.manual_seed(seed)
        return self.transform(Image.fromarray(self.data[index])), int(self.targets[index])

    def __getitems__(self, items: Sequence[SeededIndex]) -> list[Sample]:
        """Load a batch, and restore the random state afterwards.

        Without workers this runs in the trainer's process, where it must not affect dropout.
        """
        state = torch.default_generator.get_state()
        samples = [self[item] for item in items]
        torch.default_generator.set_state(state)
        return samples


class SeedingSampler(DistributedSampler[Any]):
    """Gives each sample a seed, so that a global batch does not depend on ranks or workers."""

    #: The number of this rank's samples in this epoch that were used before a resume.
    skip = 0

    def __iter__(self) -> Iterator[SeededIndex]:
        first_seed = (self.seed + self.epoch) * len(self.dataset)  # type: ignore[arg-type]
        order = itertools.islice(super().__iter__(), self.skip, None)
        return ((index, first_seed + index) for index in order)


def training_loader(
    folder: Path, config: Config, training: Training
) -> tuple[DataLoader[Any], SeedingSampler]:
    images = AugmentedImages(folder, config)
    sampler = SeedingSampler(
        images, training.ranks, training.rank, seed=config.seed, drop_last=True
    )
    loader = DataLoader(
        images,
        batch_size=config.batch_size // training.ranks,
        sampler=sampler,
        drop_last=config.drop_last,
        num_workers=config.workers,
        pin_memory=training.device.type == "cuda",
        worker_init_fn=die_with_parent,
        # Without its own generator, starting the loader would change that step's random numbers.
        generator=torch.Generator(),
    )
    return loader, sampler
