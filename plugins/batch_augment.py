"""Hold the images on the device as uint8, and augment a whole batch with a single gather."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader

from perfadvisor import Optimization, Training, hookimpl

MOST_BYTES = 4 * 2**30  # a pixel's index then fits in 32 bits
_ORDER = ("RandomCrop", "RandomHorizontalFlip", "RandomRotation", "ToTensor", "Normalize")
_latest: list[Any] = []


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="batch_augment",
        summary="the data set on the device, and augmentation by the batch",
        aliases=("gpu_augment", "batched_augmentation"),
        changes="random_draws",
        conflicts=("workers", "persistent_workers", "pin_memory"),
        hurts="the padded images take 4 bytes a pixel on the device: 305 MiB for CIFAR",
        edit="keep the images in one uint8 tensor on the device; crop, flip and rotate by indexing",
        saves={"data": 0.9, "epoch_start": 1.0},
        order=55,
        default_for=(),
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
    from ._gathering import Recipe  # it needs numpy, which a script without torchvision may lack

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


def _why_not(loader: DataLoader[Any]) -> str | None:
    if (recipe := _read_recipe(loader)) is None:
        return f"it needs torchvision's CIFAR with only these transforms: {', '.join(_ORDER)}"
    count, height, width, _ = loader.dataset.data.shape  # type: ignore[attr-defined]
    size = 4 * count * (height + 2 * recipe.padding) * (width + 2 * recipe.padding)
    return f"the images would take over {MOST_BYTES >> 30} GiB" if size > MOST_BYTES else None


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    untouched = (each for each in training.loaders if each.collate_fn is not _as_it_is)
    return next(filter(None, map(_why_not, untouched)), None)


def _as_it_is(batch: Any) -> Any:
    return batch


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any], training: Training) -> None:
    if (recipe := _read_recipe(loader)) and not _why_not(loader):
        from ._gathering import Batches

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


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(training.loaders) and all(each.collate_fn is _as_it_is for each in training.loaders)
