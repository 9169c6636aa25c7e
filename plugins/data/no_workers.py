"""Load batches in the training process, where starting workers costs more than they save."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from perfadvisor import Edit, Optimization, Training, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="no_workers",
        summary="no loader workers, which take longer to start than they save",
        changes="nothing",
        conflicts=("workers", "persistent_workers"),
        hurts="Loading no longer overlaps the step. Augmentation uses different random numbers.",
        patch=(Edit("loader", "num_workers=0"),),
        saves={"epoch_start": 0.7},
        own_options=("num_workers=0", "workers=0", "dataloader_num_workers=0"),
        order=5,
        default_for=("script",),
    )


def _needs_workers(loader: DataLoader[Any]) -> bool:
    is_stream = isinstance(loader.dataset, IterableDataset)
    return bool(loader.num_workers and (is_stream or loader.worker_init_fn))


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    if any(map(_needs_workers, training.loaders)):
        return "a stream or a worker_init_fn may give other samples without workers"
    if any(loader.persistent_workers for loader in training.loaders):
        return "the workers start only once"
    return None


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any]) -> None:
    if not (_needs_workers(loader) or loader.persistent_workers):
        loader.num_workers, loader.prefetch_factor, loader.timeout = 0, None, 0


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return not any(loader.num_workers for loader in training.loaders)
