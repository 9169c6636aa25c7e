"""Augment a whole batch at once, on the device.

Images that are in one array, as CIFAR's are, move there for good, and take a single gather. Any
other data set is read as it was, but for the last of its transforms.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils.data import DataLoader

from perfadvisor import Optimization, Training, hookimpl, toolkit

MOST_BYTES = 4 * 2**30  # a pixel's index then fits in 32 bits
_ORDER = ("RandomCrop", "RandomHorizontalFlip", "RandomRotation", "ToTensor", "Normalize")
_latest: list[Any] = []


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="batch_augment",
        summary="augmentation by the batch, on the device",
        aliases=("gpu_augment", "batched_augmentation"),
        changes="random_draws",
        conflicts=("workers", "persistent_workers", "pin_memory"),
        hurts="its draws are other ones; CIFAR is held on the device whole, in 305 MiB",
        edit="load the images as uint8, and augment each batch on the device, with a draw for "
        "each image",
        saves={"data": 0.9, "epoch_start": 1.0},
        order=55,
        default_for=("script",),
    )


def _read_recipe(loader: DataLoader[Any]) -> Any:
    """None unless the loader does exactly what this plugin would."""
    dataset: Any = loader.dataset
    reader = type(dataset).__getitem__.__qualname__
    if reader not in ("CIFAR10.__getitem__", "AugmentedImages.__getitem__"):
        return None
    if loader.collate_fn is not torch.utils.data.default_collate or dataset.target_transform:
        return None
    steps = getattr(dataset.transform, "transforms", [dataset.transform])
    names = [type(step).__qualname__ for step in steps]
    ours = all(type(step).__module__ == "torchvision.transforms.transforms" for step in steps)
    if not ours or names != [name for name in _ORDER if name in names or name == "ToTensor"]:
        return None
    from .batch_geometry import (
        Recipe,  # it needs numpy, which a script without torchvision may lack
    )

    recipe = Recipe()
    for name, step in zip(names, steps):
        if name == "RandomCrop":
            plain = (step.fill, step.padding_mode, tuple(step.size))
            if plain != (0, "constant", dataset.data.shape[1:3]) or type(step.padding) is not int:
                return None
            recipe.padding = step.padding
        elif name == "RandomHorizontalFlip":
            recipe.flip = step.p
        elif name == "RandomRotation":
            if step.interpolation.value != "nearest" or step.expand or step.center or step.fill:
                return None
            recipe.degrees = step.degrees
        elif name == "Normalize":
            recipe.mean, recipe.std = (torch.as_tensor(v).tolist() for v in (step.mean, step.std))
    return recipe


def _fits(loader: DataLoader[Any], recipe: Any) -> bool:
    count, height, width, _ = loader.dataset.data.shape  # type: ignore[attr-defined]
    return bool(
        4 * count * (height + 2 * recipe.padding) * (width + 2 * recipe.padding) <= MOST_BYTES
    )


def _split(loader: DataLoader[Any], training: Training) -> Any:
    if "torchvision" not in sys.modules:
        return None
    from .transform_splitting import split

    return split(loader, training)


def _why_not(loader: DataLoader[Any], training: Training) -> str | None:
    if ((recipe := _read_recipe(loader)) and _fits(loader, recipe)) or _split(loader, training):
        return None
    return "it needs samples of one image whose last transforms are torchvision's usual ones"


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    untouched = (each for each in training.loaders if each.collate_fn is not _as_it_is)
    return next(filter(None, (_why_not(each, training) for each in untouched)), None)


def _as_it_is(batch: Any) -> Any:
    return batch


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any], training: Training) -> None:
    if (recipe := _read_recipe(loader)) and _fits(loader, recipe):
        from .batch_geometry import Batches

        # Some scripts build a new loader for every epoch.
        if not _latest or (_latest[0].source, _latest[0].recipe) != (loader.dataset, recipe):
            _latest[:] = [Batches(loader.dataset, recipe, training)]
        # Through vars: the loader refuses a plain assignment.
        vars(loader).update(
            dataset=_latest[0],
            collate_fn=_as_it_is,
            num_workers=0,
            prefetch_factor=None,
            persistent_workers=False,
            pin_memory=False,
            timeout=0,
        )
    elif training.host == "script" and (dataset := _split(loader, training)):
        from .transform_splitting import finish

        # Not in `perfadvisor_batch`: the script may also validate on this loader.
        toolkit.finish_batches(finish)
        vars(loader).update(dataset=dataset, collate_fn=_as_it_is)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(training.loaders) and all(each.collate_fn is _as_it_is for each in training.loaders)
