"""Keep a loader's iterator, in a script that calls `next(iter(loader))` for each batch."""

from __future__ import annotations

import linecache
import re
import traceback
from typing import Any

from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from perfadvisor import Optimization, Training, hookimpl, toolkit

_ONE_BATCH = re.compile(r"next\(\s*iter\(")
_reuses: list[bool] = []


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="keep_iterator",
        summary="one loader iterator for each epoch, in place of next(iter(loader)) for each batch",
        changes="batches",
        conflicts=("persistent_workers",),
        hurts="A sample now comes once in each epoch. Before, each batch was drawn independently.",
        edit="create the iterator once, and again when it ends",
        saves={"epoch_start": 0.95},
        order=6,
        default_for=(),
    )


def _takes_one_batch() -> bool:
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    caller = next((place for place in lines if toolkit.is_user_file(place[0])), None)
    _reuses[:] = [bool(caller and _ONE_BATCH.search(linecache.getline(*caller)))]
    return _reuses[0]


def _can_keep(loader: DataLoader[Any]) -> bool:
    is_shuffled = isinstance(loader.sampler, (RandomSampler, WeightedRandomSampler))
    return is_shuffled and not loader.persistent_workers


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not any(map(_can_keep, training.loaders)):
        return "it needs a DataLoader that shuffles, and has no persistent workers"
    return None


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any]) -> None:
    if _can_keep(loader):
        toolkit.reuse_iterator(loader, _takes_one_batch)


@hookimpl
def perfadvisor_in_effect() -> bool:
    return any(_reuses)
