"""Load batches in worker processes, so that the step does not wait for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, IterableDataset

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.datasets import watch, why_workers_would_harm

from .dataset_writes import line_that_changes

# More than this rarely helps, and each worker holds its own copy of the data set's index.
MOST_WORKERS = 16
_refusals: WeakKeyDictionary[Training, str] = WeakKeyDictionary()
#: In a real run, for each loader that had no workers: what has changed in this epoch.
_changes: WeakKeyDictionary[DataLoader[Any], tuple[Training, Callable[[], str | None]]]
_changes = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="workers",
        summary="more loader workers; a ladder finds the count, or give workers=N",
        aliases=("num_workers", "loader_workers"),
        hurts="an IterableDataset that is not sharded repeats its data in every worker",
        changes="nothing",
        patch=(Edit("loader", "num_workers={choice}"),),
        saves={"data": 0.8},
        own_options=("num_workers={choice}", "workers={choice}", "dataloader_num_workers={choice}"),
        order=4,
        default_for=("script",),
    )


def _usual(training: Training) -> int:
    return max(2, min(training.cores, MOST_WORKERS))


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    if training.host == "script" and not training.is_real_run:
        for loader in (each for each in training.loaders if not each.num_workers):
            if why := _would_miss(loader, only_arrays=False):
                return why
    return _refusals.get(training)


def _would_miss(loader: DataLoader[Any], only_arrays: bool) -> str | None:
    line = line_that_changes(loader, within_an_epoch=True, only_arrays=only_arrays)
    return line and f"{line} changes the data set within an epoch, which workers would miss"


@hookimpl
def perfadvisor_detail(training: Training) -> str | None:
    return _refusals.get(training)


@hookimpl
def perfadvisor_choices(training: Training) -> list[str]:
    # Up to twice the cores, since workers that wait for a disk need none.
    now = min((loader.num_workers for loader in training.loaders), default=0)
    return [str(count) for count in (2, 4, 8, 16) if now < count <= 2 * _usual(training)]


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any], training: Training, choice: str | None) -> None:
    if choice is not None and not choice.isdecimal():
        raise ValueError(f"workers={choice} is not a count; write it like workers=4")
    is_new = training.host == "script" and not loader.num_workers and choice != "0"
    if is_new and (harm := why_workers_would_harm(loader)):
        _refusals[training] = harm
        return
    is_stream = isinstance(loader.dataset, IterableDataset)
    # What is watched batch by batch leaves out streams and large arrays.
    if is_new and training.is_real_run and (why := _would_miss(loader, only_arrays=not is_stream)):
        training.step_aside("workers", why)
        return
    if is_new and training.is_real_run and not is_stream:
        if "workers" in training.stepped_aside:
            return
        _changes[loader] = training, lambda: None
        toolkit.allow_bypassing_workers(_is_out_of_date)
    loader.num_workers = int(choice) if choice else max(loader.num_workers, _usual(training))
    loader.prefetch_factor = (loader.prefetch_factor or 2) if loader.num_workers else None


@hookimpl
def perfadvisor_epoch(loader: DataLoader[Any], training: Training) -> None:
    if loader not in _changes:
        return
    _changes[loader] = training, watch(loader)
    if "workers" in training.stepped_aside:
        loader.num_workers, loader.prefetch_factor = 0, None
        toolkit.end_loader_workers(loader)


def _is_out_of_date(dataset: Any) -> bool:
    """The workers' copy of it."""
    for loader, (training, changed) in _changes.items():
        if loader.dataset is dataset and ("workers" in training.stepped_aside or changed()):
            why = f"the script changed {changed()} within an epoch, which workers would miss"
            training.step_aside("workers", why)
            return True
    return False


@hookimpl
def perfadvisor_in_effect(training: Training, choice: str | None) -> bool:
    counts = [loader.num_workers for loader in training.loaders]
    return all(str(count) == choice if choice else count >= _usual(training) for count in counts)
