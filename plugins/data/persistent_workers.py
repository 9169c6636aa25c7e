"""Keep the loader's workers from one epoch to the next, instead of starting them again."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.datasets import first_change, state_of

from .dataset_writes import line_that_changes

#: For each loader that we made persistent: what its workers have a copy of.
_copied: WeakKeyDictionary[DataLoader[Any], dict[str, object]] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="persistent_workers",
        summary="keep the loader's workers between epochs",
        after=("workers",),
        changes="nothing",
        hurts="as an edit, the workers miss any change to the data set that you add later",
        patch=(Edit("loader", "persistent_workers=True"),),
        saves={"epoch_start": 0.9},
        own_options=("persistent_workers=true", "dataloader_persistent_workers=true"),
        order=6,
        default_for=("script",),
    )


def _is_safe(loader: DataLoader[Any]) -> bool:
    return not _follows_epochs(loader.dataset)


def _follows_epochs(dataset: Any) -> bool:
    own = getattr(dataset, "__dict__", {})
    inner = [
        own.get("dataset"),
        *(own["datasets"] if isinstance(own.get("datasets"), list) else ()),
    ]
    keeps_count = hasattr(type(dataset), "set_epoch") or any("epoch" in name for name in own)
    return keeps_count or any(_follows_epochs(each) for each in inner if each is not None)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    if not all(map(_is_safe, training.loaders)):
        return "the data set is told the epoch, which persistent workers would miss"
    is_measured = training.host == "script" and not training.is_real_run
    for loader in training.loaders if is_measured else ():
        if not loader.persistent_workers and (line := line_that_changes(loader, False)):
            return f"{line} changes the data set, which persistent workers would miss"
    return None


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any]) -> None:
    if loader.num_workers and not loader.persistent_workers and _is_safe(loader):
        _copied[loader] = {}
        vars(loader)["persistent_workers"] = True  # the loader refuses a plain assignment


@hookimpl
def perfadvisor_epoch(loader: DataLoader[Any], training: Training) -> None:
    if loader not in _copied:
        return
    before, _copied[loader] = _copied[loader], state_of(loader)
    if before and (name := first_change(before, _copied[loader])):
        del _copied[loader]
        vars(loader)["persistent_workers"] = False
        toolkit.end_loader_workers(loader)
        why = f"the script changed {name}, which workers that stay would miss"
        training.step_aside("persistent_workers", why)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return all(loader.persistent_workers for loader in training.loaders)
