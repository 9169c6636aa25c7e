"""Put samples of about the same length into each batch, so that little of it is padding.

Every epoch keeps its samples, but they are grouped into different batches.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from perfadvisor import Optimization, Training, hookimpl

#: The lengths of about this many samples are compared, to decide whether bucketing can help.
COMPARED_SAMPLES = 32


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="bucket_by_length",
        summary="batches of samples of about the same length",
        aliases=("group_by_length", "length_bucketing"),
        after=("trim_padding",),
        changes="batches",
        hurts="A batch is no longer a random sample, and a loss that is averaged over tokens "
        "gives short texts more weight.",
        edit="in a batch_sampler, sort the samples of every 48 batches by length, and split them "
        "into batches again",
        saves={"forward": 0.4, "backward": 0.4, "padding": 0.8},
        settings={"pool": 48},
        order=7,
        default_for=(),
    )


def _length(sample: Any) -> int:
    """Return the length of the sample's longest sequence, without any padding that it has."""
    if isinstance(sample, Mapping):
        mask = sample.get("attention_mask")
        return _length(list(sample.values())) if mask is None else int(torch.as_tensor(mask).sum())
    if isinstance(sample, str):
        return len(sample.split())
    if getattr(sample, "ndim", 0) > 1:
        return int(max(sample.shape))
    values = sample.tolist() if hasattr(sample, "tolist") else sample
    if not (isinstance(values, (tuple, list)) and values):
        return 0
    if type(values[0]) in (int, float) and type(values[-1]) in (int, float):
        return len(values) - len(list(next(itertools.groupby(reversed(values)))[1]))
    return max(map(_length, values))


class _Buckets:
    """A batch sampler that regroups the loader's own batches by length, a pool at a time.

    Samples never leave their pool, so each rank and each epoch keeps the samples that it had.
    """

    def __init__(self, batches: Any, dataset: Any, pool: int) -> None:
        self._batches, self._dataset, self._pool = batches, dataset, pool
        self._lengths: dict[Any, int] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:  # such as `set_epoch` and `batch_size`
        return getattr(object.__getattribute__(self, "_batches"), name)

    def _length_of(self, index: Any) -> int:
        if index not in self._lengths:
            self._lengths[index] = _length(self._dataset[index])
        return self._lengths[index]

    def _regrouped(self, pool: list[list[Any]]) -> list[list[Any]]:
        # A short last batch stays last, where trainers expect it.
        last = [pool.pop()] if len(pool[-1]) < len(pool[0]) else []
        by_length = iter(sorted(itertools.chain(*pool), key=self._length_of))
        regrouped = [list(itertools.islice(by_length, len(batch))) for batch in pool]
        # The pool seeds the shuffle, so that the script's own random numbers are unchanged.
        random.Random(repr(pool)).shuffle(regrouped)
        return regrouped + last

    def __iter__(self) -> Iterator[list[Any]]:
        batches = map(list, self._batches)
        pool = list(itertools.islice(batches, self._pool))
        while pool:
            ready, pool = self._regrouped(pool), []
            for batch in ready:
                yield batch
                # The next pool's lengths are read bit by bit, so that a short timing sees the cost.
                for upcoming in itertools.islice(batches, 1):
                    pool.append(sorted(upcoming, key=self._length_of))


def _can_regroup(loader: DataLoader[Any]) -> bool:
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in workload's images are all the same size"
    loaders = list(filter(_can_regroup, training.loaders))
    if training.models and not loaders:
        return "it needs a DataLoader that makes batches from indices"
    if training.is_real_run:
        return None
    for loader in loaders:
        size = len(loader.dataset)  # type: ignore[arg-type]
        lengths = [
            _length(loader.dataset[n]) for n in range(0, size, max(1, size // COMPARED_SAMPLES))
        ]
        if min(lengths) > 0.9 * max(lengths) or not max(lengths):
            return "the samples all have about the same length"
    return None


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any], settings: Mapping[str, Any]) -> None:
    # DataLoader refuses a plain assignment to `batch_sampler`, so this goes through `vars`.
    if _can_regroup(loader):
        buckets = _Buckets(loader.batch_sampler, loader.dataset, max(1, settings["pool"]))
        vars(loader)["batch_sampler"] = buckets


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return any(isinstance(loader.batch_sampler, _Buckets) for loader in training.loaders)
