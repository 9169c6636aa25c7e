"""Load batches in the training process, where starting workers costs more than they save."""

from __future__ import annotations

import functools
import time
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, IterableDataset, default_collate

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.datasets import in_a_fork

from .cache_samples import seconds_to_read_from_cache
from .fixed_parts import has_side_effects, try_caching

_needs_isolation: WeakKeyDictionary[DataLoader[Any], bool] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="no_workers",
        summary="no loader workers, which take longer to start than they save",
        after=("cache_samples",),
        changes="nothing",
        conflicts=("workers", "persistent_workers"),
        hurts="Loading no longer overlaps the step. Augmentation uses different random numbers.",
        patch=(Edit("loader", "num_workers=0"),),
        saves={"epoch_start": 0.7},
        own_options=("num_workers=0", "workers=0", "dataloader_num_workers=0"),
        order=5,
        default_for=("script",),
    )


def _why_it_needs_workers(loader: DataLoader[Any]) -> str | None:
    if not loader.num_workers:
        return None
    if loader.persistent_workers:
        return "the workers start only once"
    if isinstance(loader.dataset, IterableDataset) or loader.worker_init_fn:
        return "a stream or a worker_init_fn may give other samples without workers"
    if loader not in _needs_isolation:
        _needs_isolation[loader] = has_side_effects(loader)
    if _needs_isolation[loader]:
        return "reading a sample changes the data set or a seed, which only a worker keeps apart"
    return None


@functools.cache
def _seconds_to_fork() -> float:
    began = time.perf_counter()
    in_a_fork(lambda: None, None)
    return time.perf_counter() - began


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    return next(filter(None, map(_why_it_needs_workers, training.loaders)), None)


@hookimpl
def perfadvisor_saving(training: Training) -> float | None:
    """Once the samples are cached, reading them all may be quicker than starting the workers."""
    seconds = 0.0
    for loader in (loader for loader in training.loaders if loader.num_workers):
        has_own_collate = loader.collate_fn is not default_collate  # its time is unknown
        if has_own_collate or isinstance(trial := try_caching(loader), str):
            return None
        starting = _seconds_to_fork() * loader.num_workers / max(1, len(loader))
        seconds += starting - trial.cached_seconds * (toolkit.batch_size_of(loader) or 1)
    return max(0.0, seconds)


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any]) -> None:
    if not _why_it_needs_workers(loader):
        loader.num_workers, loader.prefetch_factor, loader.timeout = 0, None, 0


@hookimpl
def perfadvisor_validation_loader(loader: DataLoader[Any]) -> None:
    """No benchmark times validation, so its workers go only if the gain is certain."""
    if loader.num_workers and loader.collate_fn is default_collate:
        reading = seconds_to_read_from_cache(loader)
        if reading is not None and reading < _seconds_to_fork() * loader.num_workers:
            perfadvisor_loader(loader)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return not any(loader.num_workers for loader in training.loaders)
