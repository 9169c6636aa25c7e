"""Compute the fixed part of each sample once, such as decoding, resizing or tokenizing it.

Random augmentation stays fresh, and gets the random numbers that it would have got. The cache is
dropped if the script changes the data set, or if a sample that is read again turns out to differ.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader

from perfadvisor import Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.datasets import first_change, reads_every_sample, state_of, watch

from .dataset_writes import line_that_changes
from .fixed_parts import CacheTrial, SampleReader, try_caching
from .sample_store import SampleStore

NAME = "cache_samples"
#: A cache may take this share of the memory that is free when it is created.
MAX_MEMORY_SHARE = 0.4
#: Samples that were not tried may be this many times as large.
_SIZE_MARGIN = 1.5
#: A cached sample must save this share of its time, and at least these seconds.
MIN_SAVED_SHARE, MIN_SAVED_SECONDS = 0.3, 30e-6
#: One cached sample in this many is read again and compared, beginning with each epoch's first.
AUDIT_PERIOD = 100
#: Older caches are released, since a script may create a data set for every epoch.
_MAX_CACHES = 4


@dataclass
class _Cache:
    reader: SampleReader
    store: SampleStore
    training: Training
    state: dict[str, object]
    #: Returns the name of what has changed in the data set during this epoch, or None.
    changed: Callable[[], str | None] = lambda: None
    holders: list[Any] = field(default_factory=list)
    epochs: int = 0
    process: int = field(default_factory=os.getpid)

    def drop(self, why: str) -> None:
        self.store.close()
        self.training.step_aside(NAME, why)


#: By the data set's id: the data set, and its cache if it has one.
_caches: dict[int, tuple[Any, _Cache | None]] = {}
_trials: WeakKeyDictionary[DataLoader[Any], CacheTrial | str] = WeakKeyDictionary()
_trainings: list[Training] = []


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name=NAME,
        summary="decode, resize or tokenize each sample once, and keep it in memory",
        aliases=("cache_dataset", "sample_cache"),
        changes="nothing",
        conflicts=("batch_augment", "prefetch"),
        hurts="The first epoch is no faster. A few files that change during the run may be missed.",
        edit="compute each sample once, up to its first random transform, and keep the result",
        saves={"data": 0.85, "epoch_start": 0.6},
        fills_a_cache=True,
        order=4,
        default_for=("script",),
    )


class _CachedDataset:
    """What a loader reads from in place of the data set. It lasts for one epoch in one process."""

    def __init__(self, cache: _Cache) -> None:
        self._cache, self._hits = cache, 0

    def __getitem__(self, index: Any) -> Any:
        return self._cache.reader.dataset[index]  # an unbatched loader's samples are not cached

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        cache, dataset = self._cache, self._cache.reader.dataset
        # A worker has its own copy of the data set, which the script cannot change.
        if not cache.store.is_closed and os.getpid() == cache.process and (name := cache.changed()):
            cache.drop(f"the script changed {name}")
        length = len(dataset)  # type: ignore[arg-type]
        if not cache.store.is_closed and all(type(n) is int and 0 <= n < length for n in indices):
            return list(map(self._sample, indices))
        read_batch = getattr(dataset, "__getitems__", None)
        return read_batch(indices) if read_batch else [dataset[index] for index in indices]

    def _sample(self, index: int) -> Any:
        cache = self._cache
        stored = None if cache.store.is_closed else cache.store.get(index)
        self._hits += stored is not None
        if stored and (cache.training.is_checked or self._hits % AUDIT_PERIOD != 1):
            return cache.reader.finish(stored)
        if cache.training.is_checked and self._store_ahead(index):
            return self._sample(index)
        sample, fixed_part = cache.reader.read(index)
        if stored and fixed_part != stored:
            cache.drop("a sample differed when it was read again")
        elif fixed_part:
            cache.store.put(index, fixed_part)
        return sample

    def _store_ahead(self, index: int) -> bool:
        """Store a sample before its first use, so that the numerics check sees cached samples."""
        with toolkit.keeping_random_state():
            fixed_part = self._cache.reader.read(index)[1]
        if fixed_part:
            self._cache.store.put(index, fixed_part)
        return self._cache.store.get(index) is not None


def _trial_of(loader: DataLoader[Any], training: Training) -> CacheTrial | str:
    """Return the result of trying the loader's samples, or why it gets no cache."""
    if loader not in _trials:
        trial = try_caching(loader)
        _trials[loader] = (
            trial if isinstance(trial, str) else _why_not(trial, loader, training) or trial
        )
    return _trials[loader]


def _room(training: Training) -> int:
    return int(MAX_MEMORY_SHARE * toolkit.free_bytes(torch.device("cpu"), training.ranks))


def _why_not(trial: CacheTrial, loader: DataLoader[Any], training: Training) -> str | None:
    saved = trial.read_seconds - trial.cached_seconds
    if saved < max(MIN_SAVED_SECONDS, MIN_SAVED_SHARE * trial.read_seconds):
        return "a cached sample would be little quicker to load"
    length = len(loader.dataset)  # type: ignore[arg-type]
    if (needed := trial.stored_bytes * length) > (room := _room(training)):
        return f"the cache needs {needed / 2**30:.1f} GiB, and may take {room / 2**30:.1f} GiB"
    initializer = getattr(loader.worker_init_fn, "__code__", None)
    if loader.num_workers and initializer and "dataset" in initializer.co_names:
        return "its worker_init_fn may give each worker a different data set"
    if line := line_that_changes(loader, within_an_epoch=training.is_real_run):
        return f"{line} changes the data set"
    return None


def _new_cache(loader: DataLoader[Any], training: Training) -> _Cache | None:
    if isinstance(trial := _trial_of(loader, training), str):
        return None
    reader, length = SampleReader(loader), len(loader.dataset)  # type: ignore[arg-type]
    reader.cuts = trial.cuts
    capacity = min(_room(training), int(_SIZE_MARGIN * trial.stored_bytes * length) + 2**24)
    training.cache_bytes[NAME, id(loader.dataset)] = round(trial.stored_bytes * length)
    return _Cache(reader, SampleStore(length, capacity), training, {})


def _is_made_for_each_epoch(dataset: Any) -> bool:
    """Whether this is the third data set of its type and length, and none was read twice."""
    caches = [cache for _, cache in _caches.values() if cache]
    alike = [cache for cache in caches if type(cache.reader.dataset) is type(dataset)]
    alike = [cache for cache in alike if len(cache.reader.dataset) == len(dataset)]  # type: ignore[arg-type]
    return len(alike) >= 2 and all(cache.epochs < 2 for cache in alike)


def _before_epoch(loader: DataLoader[Any]) -> None:
    training = _trainings[-1]
    if id(loader.dataset) not in _caches:
        if hasattr(loader.dataset, "__len__") and _is_made_for_each_epoch(loader.dataset):
            training.step_aside(NAME, "the script creates its data set anew for each epoch")
            return
        if len(_caches) >= _MAX_CACHES:
            del _caches[next(iter(_caches))]
        _caches[id(loader.dataset)] = loader.dataset, _new_cache(loader, training)
    _, cache = _caches[id(loader.dataset)] = _caches.pop(id(loader.dataset))
    if cache and not cache.store.is_closed:
        cache.epochs += 1
        before, cache.state = cache.state, state_of(DataLoader(loader.dataset))
        if before and cache.store.used_bytes and (name := first_change(before, cache.state)):
            cache.drop(f"the script changed {name}")
        cache.changed = watch(DataLoader(loader.dataset), cache.holders)


def seconds_to_read_from_cache(loader: DataLoader[Any]) -> float | None:
    """Return how long reading all of the loader's samples takes, if they are cached whole."""
    _, cache = _caches.get(id(loader.dataset), (None, None))
    trial = _trials.get(loader)
    if not (cache and isinstance(trial, CacheTrial) and cache.store.is_complete) or trial.cuts:
        return None
    length: int = len(loader.dataset)  # type: ignore[arg-type]
    return trial.cached_seconds * length


def _substitute(dataset: Any) -> Any:
    _, cache = _caches.get(id(dataset), (None, None))
    return _CachedDataset(cache) if cache and not cache.store.is_closed else dataset


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in workload's images are decoded already"
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    for loader in training.loaders:
        if isinstance(trial := _trial_of(loader, training), str):
            return trial
        if not reads_every_sample(loader, training.ranks):
            return "an epoch reads only a part of the data set, so few samples would come again"
    return None


@hookimpl
def perfadvisor_saving(training: Training) -> float | None:
    """On a CPU, the workers take their time from the step's own threads, and no wait shows it."""
    if training.device.type != "cpu" or torch.get_num_threads() < training.cores:
        return None
    trials = [(toolkit.batch_size_of(each) or 0, _trials.get(each)) for each in training.loaders]
    seconds = sum(
        batch * (trial.read_seconds - trial.cached_seconds)
        for batch, trial in trials
        if isinstance(trial, CacheTrial)
    )
    return seconds * max(1, training.backward_passes) / training.cores


@hookimpl
def perfadvisor_loader(training: Training) -> None:
    if training.host == "script":
        _trainings[:] = [training]
        toolkit.substitute_datasets(_before_epoch, _substitute)  # for validation's loaders too


def _in_use(training: Training) -> list[_Cache]:
    caches = (_caches.get(id(loader.dataset), (None, None))[1] for loader in training.loaders)
    return [cache for cache in caches if cache and not cache.store.is_closed]


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return any(cache.store.has_hits for cache in _in_use(training))


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    return training.stepped_aside.get(NAME) or "the gain begins in the second epoch"
