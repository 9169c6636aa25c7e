"""Changes which samples a script's loaders put into each batch, for special measuring runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from perfadvisor.protocol import ShortEpochs
from perfadvisor.worker.recognition.sample_trials import sample_sizes
from perfadvisor.worker.settings import batch_size_of
from perfadvisor.worker.torch_compat import change_indices

#: Few enough for a warm-up to see them all.
REPEATED_BATCHES = 4
#: The time for finding the largest samples.
SIZING_SECONDS = 3.0


def shorten_epochs(cut: ShortEpochs) -> None:
    """Cut each epoch to a few batches, for a rehearsal of the whole run.

    `BatchSampler` is patched, so that every trainer and wrapper sees the short length too. The
    training's sampler is recognized by its length. Validation keeps all its batches.
    """
    length, batches = BatchSampler.__len__, BatchSampler.__iter__

    def is_cut(sampler: Any) -> bool:
        try:
            return length(sampler) == cut.batches
        except TypeError:  # a streaming data set has no length
            return False

    def short_length(sampler: Any) -> int:
        return cut.kept if is_cut(sampler) else length(sampler)

    def short_batches(sampler: Any) -> Iterator[list[int]]:
        if not is_cut(sampler):
            yield from batches(sampler)
            return
        *full, last = itertools.islice(batches(sampler), cut.kept)
        yield from full
        # Make the last batch as small as the real last batch, which a model may treat differently.
        remainder = 0 if sampler.drop_last else len(sampler.sampler) % sampler.batch_size
        yield last[: remainder or None]

    BatchSampler.__len__ = short_length  # type: ignore[method-assign,assignment]
    BatchSampler.__iter__ = short_batches  # type: ignore[method-assign,assignment]


def shrink_batches(divisor: int) -> None:
    """Keep one sample in `divisor` of every batch, so that a script which does not fit can run."""
    change_indices(lambda _, __, indices: indices[::divisor])


def repeat_batches() -> None:
    """Go round the first few batches for ever, so that a cache is full after a warm-up."""
    by_dataset: dict[tuple[int, int], list[Any]] = {}

    def repeated(dataset: Any, number: int, indices: Any) -> Any:
        batches = by_dataset.setdefault((id(dataset), len(dataset)), [])
        if len(batches) < REPEATED_BATCHES:
            batches.append(indices)
            return indices
        return batches[number % REPEATED_BATCHES][: len(indices)]

    change_indices(repeated)


class LargestBatch:
    """Puts the largest samples into one batch of each epoch, which then needs the most memory.

    Two are enough to give a padded batch its largest shape. A whole batch of them would overstate
    the need of a collator that joins samples without padding.
    """

    def __init__(self, number: int) -> None:
        """`number` is that batch's position in its epoch, from 0."""
        #: False if a data set was too large or too slow for all its samples to be measured.
        self.is_certain = True
        self._largest: dict[int, tuple[Any, list[int]]] = {}

        def replaced(dataset: Any, position: int, indices: Any) -> Any:
            largest = self._largest.get(id(dataset), (None, []))[1]
            if position != number or not largest:
                return indices
            return [*largest, *indices[len(largest) :]][: len(indices)]

        change_indices(replaced)

    def prepare(self, loader: DataLoader[Any]) -> None:
        if id(loader.dataset) in self._largest:
            return
        sizes, is_complete = sample_sizes(loader, SIZING_SECONDS)
        self.is_certain &= is_complete
        order = sorted(sizes, key=sizes.__getitem__, reverse=True)
        batch = batch_size_of(loader) or 0
        varies = len(set(sizes.values())) > 1
        # A sampler that fills batches up to a number of tokens has batches of its own making.
        self.is_certain &= bool(batch) or not varies
        self._largest[id(loader.dataset)] = loader.dataset, order[:2] if varies and batch else []
