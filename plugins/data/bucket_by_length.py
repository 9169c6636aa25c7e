"""Put samples of about the same length into a batch, so that little of it is padding."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from perfadvisor import Optimization, Training, hookimpl

#: The samples whose lengths are compared before a ladder tries it.
TRIED_SAMPLES = 32


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="bucket_by_length",
        summary="batches of samples of about the same length",
        aliases=("group_by_length", "length_bucketing"),
        after=("trim_padding",),
        changes="batches",
        hurts="a batch is no random sample any more, and a mean over tokens favours short texts",
        edit="sort each 16 batches' samples by length and cut them into batches again, in a "
        "batch_sampler",
        saves={"forward": 0.4, "backward": 0.4},
        settings={"pool": 16},
        order=7,
        default_for=(),
    )


def _length(sample: Any) -> int:
    """Of its longest sequence, without the padding that it may have already."""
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
    """The loader's own batches, dealt again in pools. So each rank and epoch keeps its samples."""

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

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self._batches)
        while pool := [list(batch) for batch in itertools.islice(batches, self._pool)]:
            # A short last batch stays last, where trainers expect it.
            last = [pool.pop()] if len(pool[-1]) < len(pool[0]) else []
            by_length = iter(sorted(itertools.chain(*pool), key=self._length_of))
            dealt = [list(itertools.islice(by_length, len(batch))) for batch in pool]
            # Seeded by the pool, so that the script's own random numbers stay as they are.
            random.Random(repr(pool)).shuffle(dealt)
            yield from dealt + last


def _can_deal(loader: DataLoader[Any]) -> bool:
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "images are all of one size"
    loaders = list(filter(_can_deal, training.loaders))
    if training.models and not loaders:
        return "it needs a DataLoader that makes batches from indices"
    for loader in [] if training.is_real_run else loaders:
        size = len(loader.dataset)  # type: ignore[arg-type]
        lengths = [
            _length(loader.dataset[n]) for n in range(0, size, max(1, size // TRIED_SAMPLES))
        ]
        if min(lengths) > 0.9 * max(lengths) or not max(lengths):
            return "its samples are all of about one length"
    return None


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any], settings: Mapping[str, Any]) -> None:
    if _can_deal(loader):  # through vars: the loader refuses a plain assignment
        buckets = _Buckets(loader.batch_sampler, loader.dataset, max(1, settings["pool"]))
        vars(loader)["batch_sampler"] = buckets


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return any(isinstance(loader.batch_sampler, _Buckets) for loader in training.loaders)
