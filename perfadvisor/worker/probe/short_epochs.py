"""Cuts a script's epochs to a few batches, for a rehearsal of its whole run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler

from perfadvisor.protocol import ShortEpochs


def shorten_epochs(cut: ShortEpochs) -> None:
    """Patch `BatchSampler`, so that every trainer and wrapper sees the short length too.

    The training's sampler is recognized by its length. Validation keeps all its batches.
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
