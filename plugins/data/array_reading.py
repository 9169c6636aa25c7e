"""Reads a whole batch at once from torchvision's data sets that keep their images in one array."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from .batch_transforms import TO_TENSOR, for_batches

#: The sample `n` of each is the image `data[n]`, through `transform`, and the label `targets[n]`.
_READERS = {
    ("torchvision.datasets.mnist", "MNIST.__getitem__"),
    ("torchvision.datasets.cifar", "CIFAR10.__getitem__"),
}


def _source(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the innermost data set that holds this sample, and the sample's index there."""
    while type(dataset) in (Subset, ConcatDataset):
        if type(dataset) is Subset:
            dataset, index = dataset.dataset, int(dataset.indices[index])
        else:
            number = bisect.bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[number - 1] if number else 0
            dataset = dataset.datasets[number]
    return dataset, index


def _transforms(dataset: Any) -> list[Any] | None:
    """Return the data set's transforms, if it is one array and they all have a batched form."""
    reader = type(dataset).__getitem__
    if (reader.__module__, reader.__qualname__) not in _READERS or dataset.target_transform:
        return None
    is_compose = type(dataset.transform).__name__ == "Compose"
    transforms: list[Any] = dataset.transform.transforms if is_compose else [dataset.transform]
    makes_a_tensor = any(type(transform).__name__ in TO_TENSOR for transform in transforms)
    return transforms if makes_a_tensor and all(map(for_batches, transforms)) else None


def read_batch(dataset: Any, indices: Sequence[Any]) -> tuple[Tensor, Tensor, list[Any]] | None:
    """Return the batch's uint8 images, its labels, and the transforms to apply, or else None."""
    if not all(type(index) is int and index >= 0 for index in indices):
        return None
    sources = [_source(dataset, index) for index in indices]
    owners = {id(owner): owner for owner, _ in sources}
    transforms, *others = map(_transforms, owners.values())
    if transforms is None or any(other != transforms for other in others):
        return None
    arrays = {key: (np.asarray(owner.data), owner.targets) for key, owner in owners.items()}
    arrays = {key: (a, t.numpy() if torch.is_tensor(t) else t) for key, (a, t) in arrays.items()}
    images = torch.from_numpy(np.stack([arrays[id(owner)][0][n] for owner, n in sources]))
    labels = [arrays[id(owner)][1][n] for owner, n in sources]
    if images.dtype != torch.uint8 or not isinstance(labels[0], (int, np.integer)):
        return None
    images = images[:, None] if images.dim() == 3 else images.permute(0, 3, 1, 2)
    return images, torch.tensor(list(map(int, labels))), transforms
