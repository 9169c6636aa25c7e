"""The notebook by hand: each image decoded and resized once, no workers, and channels-last."""

import functools

import torch
from PIL.Image import Image
from shared import run_script
from torch.utils.data import DataLoader
from torchvision.datasets.folder import ImageFolder, default_loader
from torchvision.transforms import Resize

make_dataset, make_loader = ImageFolder.__init__, DataLoader.__init__
make_convolution = torch.nn.Conv2d.__init__


@functools.cache
def resized(path: str, size: tuple[int, int]) -> Image:
    return Resize(size)(default_loader(path))


def resized_once(self: ImageFolder, *arguments: object, **options: object) -> None:
    make_dataset(self, *arguments, **options)
    first = self.transform.transforms[0]
    if isinstance(first, Resize):  # which then finds nothing left to do
        self.loader = functools.partial(resized, size=tuple(first.size))


def without_workers(self: DataLoader, *arguments: object, **options: object) -> None:
    make_loader(self, *arguments, **options | {"num_workers": 0})


def channels_last(self: torch.nn.Conv2d, *arguments: object, **options: object) -> None:
    make_convolution(self, *arguments, **options)
    self.to(memory_format=torch.channels_last)


ImageFolder.__init__ = resized_once
DataLoader.__init__ = without_workers
torch.nn.Conv2d.__init__ = channels_last
run_script()
