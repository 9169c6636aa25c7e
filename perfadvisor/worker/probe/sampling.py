"""Changes which samples a script's loaders put into each batch, for special measuring runs."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from perfadvisor.worker.recognition.sample_trials import sample_sizes
from perfadvisor.worker.torch_compat import change_indices

#: Few enough for a warm-up to see them all.
REPEATED_BATCHES = 4
#: The time for finding the largest samples.
SIZING_SECONDS = 3.0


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
    """Fills one batch of each epoch with the largest samples, which need the most memory."""

    def __init__(self, number: int) -> None:
        """`number` is that batch's position in its epoch, from 0."""
        #: False if a data set was too large or too slow for all its samples to be measured.
        self.is_certain = True
        self._largest: dict[int, tuple[Any, list[int]]] = {}

        def replaced(dataset: Any, position: int, indices: Any) -> Any:
            largest = self._largest.get(id(dataset), (None, []))[1]
            return largest[: len(indices)] if position == number and largest else indices

        change_indices(replaced)

    def prepare(self, loader: DataLoader[Any]) -> None:
        if id(loader.dataset) in self._largest:
            return
        sizes, is_complete = sample_sizes(loader, SIZING_SECONDS)
        self.is_certain &= is_complete
        order = sorted(sizes, key=sizes.__getitem__, reverse=True)
        batch = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 0)
        varies = len(set(sizes.values())) > 1 and batch and len(order) >= batch
        self._largest[id(loader.dataset)] = loader.dataset, order[:batch] if varies else []
