"""Cuts a script's epochs to a few batches, for a rehearsal of its whole run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler

from perfadvisor.protocol import ShortEpochs


def shorten_epochs(cut: ShortEpochs) -> None:
    """At the batch sampler, so that every trainer and every wrapper sees the short length too.

    The training's sampler is told by its length. Validation keeps all its batches.
    """
    length, batches = BatchSampler.__len__, BatchSampler.__iter__

    def is_cut(sampler: Any) -> bool:
        try:
            return length(sampler) == cut.batches
        except TypeError:  # a stream's
            return False

    def short_length(sampler: Any) -> int:
        return cut.kept if is_cut(sampler) else length(sampler)

    def short_batches(sampler: Any) -> Iterator[list[int]]:
        if not is_cut(sampler):
            yield from batches(sampler)
            return
        *full, last = itertools.islice(batches(sampler), cut.kept)
        yield from full
        # The last one is as short as the real last batch, which a model may treat otherwise.
        rest = 0 if sampler.drop_last else len(sampler.sampler) % sampler.batch_size
        yield last[: rest or None]

    BatchSampler.__len__ = short_length  # type: ignore[method-assign,assignment]
    BatchSampler.__iter__ = short_batches  # type: ignore[method-assign,assignment]
