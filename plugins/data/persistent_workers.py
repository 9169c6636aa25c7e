"""Keep the loader's workers from one epoch to the next, instead of starting them again.

Workers hold a copy of the data set. If the script changes it between epochs, the plugin falls back
to starting new workers.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.datasets import first_change, state_of

from .dataset_writes import line_that_changes

#: For each loader that was made persistent, the state of the data set that its workers copied.
_worker_state: WeakKeyDictionary[DataLoader[Any], dict[str, object]] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="persistent_workers",
        summary="keep the loader's workers between epochs",
        after=("workers",),
        changes="nothing",
        hurts="In an edited script, the workers will miss any change to the data set between "
        "epochs that you add later.",
        patch=(Edit("loader", "persistent_workers=True"),),
        saves={"epoch_start": 0.9},
        own_options=("persistent_workers=true", "dataloader_persistent_workers=true"),
        order=6,
        default_for=("script",),
    )


def _is_safe(loader: DataLoader[Any]) -> bool:
    return not _tracks_epoch(loader.dataset)


def _tracks_epoch(dataset: Any) -> bool:
    """Whether the data set, or one that it wraps, keeps track of the epoch."""
    attributes = getattr(dataset, "__dict__", {})
    inner = [
        attributes.get("dataset"),
        *(attributes["datasets"] if isinstance(attributes.get("datasets"), list) else ()),
    ]
    has_epoch = hasattr(type(dataset), "set_epoch") or any("epoch" in name for name in attributes)
    return has_epoch or any(_tracks_epoch(wrapped) for wrapped in inner if wrapped is not None)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    if not all(map(_is_safe, training.loaders)):
        return "the data set tracks the epoch, and persistent workers would miss its changes"
    if training.host != "script" or training.is_real_run:
        return None
    for loader in training.loaders:
        if loader.persistent_workers:
            continue
        if line := line_that_changes(loader, within_an_epoch=False):
            return f"{line} changes the data set, which persistent workers would miss"
    return None


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any]) -> None:
    if loader.num_workers and not loader.persistent_workers and _is_safe(loader):
        _worker_state[loader] = {}
        vars(loader)["persistent_workers"] = True  # a plain assignment would raise an error


@hookimpl
def perfadvisor_epoch(loader: DataLoader[Any], training: Training) -> None:
    if loader not in _worker_state:
        return
    before, _worker_state[loader] = _worker_state[loader], state_of(loader)
    if before and (name := first_change(before, _worker_state[loader])):
        del _worker_state[loader]
        vars(loader)["persistent_workers"] = False
        toolkit.shut_down_loader_workers(loader)
        why = f"the script changed {name}, which persistent workers would miss"
        training.step_aside("persistent_workers", why)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return all(loader.persistent_workers for loader in training.loaders)
