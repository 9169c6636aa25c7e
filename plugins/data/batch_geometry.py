"""Augments batches for `batch_augment` when all images are in one array.

Padding, cropping, flipping and PIL's nearest-neighbour rotation only choose which stored pixel goes
where. So each output pixel's index is a table entry for its flip and angle, plus its crop's offset.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from perfadvisor import Training

from .unread import UnreadSamples

#: The number of distinct angles. At ±15°, neighbouring ones move a corner by 0.01 pixels.
ANGLES = 1024
_BLACK = -(2**31)  # clamped to index 0, which holds a black pixel


@dataclass
class Recipe:
    """The parameters of the crop, flip, rotation and normalisation. The defaults do nothing."""

    padding: int = 0
    flip: float = 0.0
    degrees: Sequence[float] = (0.0, 0.0)
    mean: Sequence[float] = (0.0, 0.0, 0.0)
    std: Sequence[float] = (1.0, 1.0, 1.0)


def _uniform(seeds: NDArray[np.uint64], count: int) -> NDArray[np.float64]:
    """Return `count` uniform numbers per seed by SplitMix64, the same in any batch or rank."""
    state = (seeds * np.uint64(count) + np.arange(1, count + 1, dtype=np.uint64)[:, None]) * (
        np.uint64(0x9E3779B97F4A7C15)
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((state >> np.uint64(11)) / 2**53)


class Batches(Dataset[Any]):
    """Wraps a data set, keeps its images on the device, and returns whole augmented batches."""

    def __init__(self, dataset: Any, recipe: Recipe, training: Training) -> None:
        self.source, self.recipe, self._training = dataset, recipe, training
        self._move_to(training.device)

    def __len__(self) -> int:
        return len(self.source)

    def __getattr__(self, name: str) -> Any:  # a script may read `loader.dataset.classes`
        return getattr(object.__getattribute__(self, "source"), name)

    def __getitem__(self, index: int) -> Any:
        return self.source[index]

    def _move_to(self, device: torch.device) -> None:
        recipe, pad = self.recipe, self.recipe.padding
        count, height, width, _ = self.source.data.shape
        self._device, self._size = device, (height, width)
        self._row_pixels = width + 2 * pad
        self._image_pixels = self._row_pixels * (height + 2 * pad)
        # Each pixel takes four bytes, so that one gather moves all three colours.
        pixels = np.zeros((1 + count * self._image_pixels, 4), np.uint8)
        padded = pixels[1:].reshape(count, -1, self._row_pixels, 4)
        padded[:, pad : pad + height, pad : pad + width, :3] = self.source.data
        self._pixels = torch.from_numpy(pixels).view(torch.int32).view(-1).to(device)
        self._labels = np.asarray(self.source.targets, np.int64)
        low, high = recipe.degrees
        angles = np.radians(low + (high - low) * (np.arange(ANGLES) + 0.5) / ANGLES)[:, None, None]
        y, x = np.mgrid[:height, :width] + 0.5 - np.array([height, width])[:, None, None] / 2
        from_x = np.floor(np.cos(angles) * x - np.sin(angles) * y + width / 2).astype(np.int64)
        from_y = np.floor(np.sin(angles) * x + np.cos(angles) * y + height / 2).astype(np.int64)
        inside = (from_x >= 0) & (from_x < width) & (from_y >= 0) & (from_y < height)
        table = np.where(inside, from_y * self._row_pixels + [from_x, width - 1 - from_x], _BLACK)
        self._table = torch.from_numpy(table.reshape(2 * ANGLES, -1).astype(np.int32)).to(device)
        mean, std = (torch.as_tensor(v).float().view(-1, 1, 1) for v in (recipe.mean, recipe.std))
        # The shift and scale are expanded to whole images in each layout, because a loop over three
        # colours at a time is mostly overhead.
        self._normalising = {
            layout: [
                values.expand(1, 3, height, width).to(device).contiguous(memory_format=layout)
                for values in (-mean / std, 1 / (255 * std))
            ]
            for layout in (torch.contiguous_format, torch.channels_last)
        }

    def augment(self, indices: NDArray[np.int64], uniforms: NDArray[np.float64]) -> list[Any]:
        """Return images and labels. `uniforms` has each image's top, left, flip and angle."""
        # A script's device is known only after its first batch.
        if self._device != self._training.device:
            self._move_to(self._training.device)
        top, left = (uniforms[:2] * (2 * self.recipe.padding + 1)).astype(np.int64)
        is_flipped = uniforms[2] < self.recipe.flip
        table_rows = is_flipped * ANGLES + (uniforms[3] * ANGLES).astype(np.int64)
        offsets = 1 + indices * self._image_pixels + top * self._row_pixels + left
        per_image = torch.from_numpy(np.stack([table_rows, offsets, self._labels[indices]]))
        if self._pixels.is_cuda:
            per_image = per_image.pin_memory().to(self._pixels.device, non_blocking=True)
        pixel_indices = (
            self._table.index_select(0, per_image[0])
            .add_(per_image[1, :, None].int())
            .clamp_(min=0)
        )
        gathered = self._pixels.index_select(0, pixel_indices.view(-1)).view(torch.uint8)
        colours = gathered.view(len(indices), *self._size, 4)[..., :3].permute(0, 3, 1, 2)
        layout = self._layout()
        images = colours.to(torch.float32, memory_format=layout)
        shift, scale = self._normalising[layout]
        return [torch.addcmul(shift, images, scale, out=images), per_image[2]]

    def _layout(self) -> torch.memory_format:
        """Return the model's layout, since channels-last inputs would silently turn `nhwc` on."""
        weights = (w for model in self._training.models for w in model.parameters() if w.dim() == 4)
        first = next(weights, None)
        is_contiguous = first is None or first.is_contiguous()
        return torch.contiguous_format if is_contiguous else torch.channels_last

    def __getitems__(self, indices: Sequence[Any]) -> UnreadSamples:
        return UnreadSamples(self, indices)

    def whole_batch(self, indices: Sequence[Any]) -> list[Any]:
        keys = np.asarray(indices, np.int64)
        if keys.ndim == 2:  # the built-in workload gives each index its own seed
            return self.augment(keys[:, 0], _uniform(keys[:, 1].astype(np.uint64), 4))
        return self.augment(keys, torch.rand(4, len(keys), dtype=torch.float64).numpy())
