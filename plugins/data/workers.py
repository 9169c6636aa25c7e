"""Load batches in worker processes, so that the step does not wait for them.

Workers hold a copy of the data set. If the script changes it within an epoch, the plugin falls back
to loading in the main process.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, IterableDataset

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.datasets import watch, why_workers_would_harm

from .dataset_writes import line_that_changes

# More than this rarely helps, and each worker holds its own copy of the data set's index.
MAX_WORKERS = 16
_refusals: WeakKeyDictionary[Training, str] = WeakKeyDictionary()
#: In a real run, each loader that had no workers has a function here that names what has changed in
#: its data set during this epoch.
_changes: WeakKeyDictionary[DataLoader[Any], tuple[Training, Callable[[], str | None]]]
_changes = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="workers",
        summary="more loader workers; a ladder finds the count, or give workers=N",
        aliases=("num_workers", "loader_workers"),
        hurts="An IterableDataset that does not shard itself repeats its data in every worker.",
        changes="nothing",
        patch=(Edit("loader", "num_workers={choice}"),),
        saves={"data": 0.8},
        own_options=("num_workers={choice}", "workers={choice}", "dataloader_num_workers={choice}"),
        order=4,
        default_for=("script",),
    )


def _default_count(training: Training) -> int:
    return max(2, min(training.cores, MAX_WORKERS))


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    if training.host == "script" and not training.is_real_run:
        for loader in training.loaders:
            if not loader.num_workers and (why := _would_miss(loader, only_arrays=False)):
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
    # Counts go up to twice the cores, since a worker that waits for a disk needs no core.
    current = min((loader.num_workers for loader in training.loaders), default=0)
    return [
        str(count) for count in (2, 4, 8, 16) if current < count <= 2 * _default_count(training)
    ]


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any], training: Training, choice: str | None) -> None:
    if choice is not None and not choice.isdecimal():
        raise ValueError(f"workers={choice} is not a count; write it like workers=4")
    adds_workers = training.host == "script" and not loader.num_workers and choice != "0"
    if adds_workers and (refusal := why_workers_would_harm(loader)):
        _refusals[training] = refusal
        return
    is_stream = isinstance(loader.dataset, IterableDataset)
    # The check after each batch skips streams and large arrays, so the source is searched for
    # writes.
    if (
        adds_workers
        and training.is_real_run
        and (why := _would_miss(loader, only_arrays=not is_stream))
    ):
        training.step_aside("workers", why)
        return
    if adds_workers and training.is_real_run and not is_stream:
        if "workers" in training.stepped_aside:
            return
        _changes[loader] = training, lambda: None
        toolkit.allow_bypassing_workers(_is_out_of_date)
    loader.num_workers = (
        int(choice) if choice else max(loader.num_workers, _default_count(training))
    )
    loader.prefetch_factor = (loader.prefetch_factor or 2) if loader.num_workers else None


@hookimpl
def perfadvisor_epoch(loader: DataLoader[Any], training: Training) -> None:
    if loader not in _changes:
        return
    _changes[loader] = training, watch(loader)
    if "workers" in training.stepped_aside:
        loader.num_workers, loader.prefetch_factor = 0, None
        toolkit.shut_down_loader_workers(loader)


def _is_out_of_date(dataset: Any) -> bool:
    """Whether the workers' copy of the data set is out of date. If so, fall back."""
    for loader, (training, changed) in _changes.items():
        if loader.dataset is dataset and ("workers" in training.stepped_aside or changed()):
            why = f"the script changed {changed()} within an epoch, which workers would miss"
            training.step_aside("workers", why)
            return True
    return False


@hookimpl
def perfadvisor_in_effect(training: Training, choice: str | None) -> bool:
    counts = [loader.num_workers for loader in training.loaders]
    return all(
        str(count) == choice if choice else count >= _default_count(training) for count in counts
    )
