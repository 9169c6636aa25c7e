"""Load batches in worker processes, so that the step does not wait for them."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from perfadvisor import Edit, Optimization, Training, hookimpl

from ._datasets import why_workers_would_harm

# More than this rarely helps, and each worker holds its own copy of the data set's index.
MOST_WORKERS = 16
_refusals: WeakKeyDictionary[Training, str] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="workers",
        summary="more loader workers; a ladder finds the count, or give workers=N",
        aliases=("num_workers", "loader_workers"),
        hurts="an IterableDataset that is not sharded repeats its data in every worker",
        changes="nothing",
        edit="DataLoader(..., num_workers=N)",
        patch=(Edit("loader", "num_workers={choice}"),),
        framework_options={"transformers": "TrainingArguments(dataloader_num_workers={choice})"},
        saves={"data": 0.8},
        order=4,
        default_for=("script",),
    )


def _usual(training: Training) -> int:
    return max(2, min(training.cores, MOST_WORKERS))


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    return _refusals.get(training)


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
    loader.num_workers = int(choice) if choice else max(loader.num_workers, _usual(training))
    loader.prefetch_factor = (loader.prefetch_factor or 2) if loader.num_workers else None


@hookimpl
def perfadvisor_in_effect(training: Training, choice: str | None) -> bool:
    counts = [loader.num_workers for loader in training.loaders]
    return all(str(count) == choice if choice else count >= _usual(training) for count in counts)
