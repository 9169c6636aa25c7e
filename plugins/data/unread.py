"""Lets one loader read a data set by whole batches, while any other loader gets its samples."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch.utils.data import default_collate


class UnreadSamples(Sequence[Any]):
    """A batch's samples, which are read one by one only if anything but `collate` gets them.

    A script may build another loader on `loader.dataset`, with a `collate_fn` of its own.
    """

    def __init__(self, dataset: Any, indices: Sequence[Any]) -> None:
        self.dataset, self.indices = dataset, indices

    @cached_property
    def _samples(self) -> list[Any]:
        return [self.dataset[index] for index in self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: Any) -> Any:
        return self._samples[position]


def collate(samples: Any) -> Any:
    """Take the place of `default_collate`, and have the data set make the whole batch at once."""
    if isinstance(samples, UnreadSamples):
        return samples.dataset.whole_batch(samples.indices)
    return default_collate(samples)
