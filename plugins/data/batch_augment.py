"""Augment a whole batch at once on the device, instead of one image at a time in the loader.

If all images are in one array, as CIFAR's are, that array moves to the device and each batch takes
a single gather (see `batch_geometry`). Any other data set is read as before, and only its last
transforms move to the device (see `transform_splitting`).
"""

from __future__ import annotations

import sys
import timeit
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader

from perfadvisor import Optimization, Training, hookimpl, toolkit

from .unread import collate

MAX_BYTES = 4 * 2**30  # a pixel's index then fits in 32 bits
#: It is not worth a trial if this share of a sample's time stays, and a sample takes this long.
MAX_SHARE_LEFT, MIN_JUDGED_SECONDS = 0.8, 0.001
_TRANSFORM_ORDER = ("RandomCrop", "RandomHorizontalFlip", "RandomRotation", "ToTensor", "Normalize")
#: The latest `Batches`, so that a new loader need not move the same images to the device again.
_latest: list[Any] = []
_validating: WeakSet[DataLoader[Any]] = WeakSet()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="batch_augment",
        summary="augment whole batches on the device",
        aliases=("gpu_augment", "batched_augmentation"),
        changes="random_draws",
        conflicts=("workers", "persistent_workers", "pin_memory"),
        hurts="The augmentation uses different random numbers. A data set that is one array stays "
        "on the device, which takes 305 MiB for CIFAR.",
        edit="load the images as uint8, and augment each batch on the device, with separate "
        "random numbers for each image",
        saves={"data": 0.9, "epoch_start": 1.0},
        order=55,
        default_for=("script",),
    )


def _read_recipe(loader: DataLoader[Any]) -> Any:
    """Return the loader's transforms as a `Recipe`, or None if no recipe does the same."""
    dataset: Any = loader.dataset
    reader = type(dataset).__getitem__.__qualname__
    if reader not in ("CIFAR10.__getitem__", "AugmentedImages.__getitem__"):
        return None
    if loader.collate_fn is not torch.utils.data.default_collate or dataset.target_transform:
        return None
    transforms = getattr(dataset.transform, "transforms", [dataset.transform])
    names = [type(transform).__qualname__ for transform in transforms]
    is_torchvision = all(
        type(transform).__module__ == "torchvision.transforms.transforms"
        for transform in transforms
    )
    expected = [name for name in _TRANSFORM_ORDER if name in names or name == "ToTensor"]
    if not is_torchvision or names != expected:
        return None
    # This import is late because it needs numpy, which a script without torchvision may lack.
    from .batch_geometry import Recipe

    recipe = Recipe()
    for name, transform in zip(names, transforms):
        if name == "RandomCrop":
            crop = (transform.fill, transform.padding_mode, tuple(transform.size))
            if (
                crop != (0, "constant", dataset.data.shape[1:3])
                or type(transform.padding) is not int
            ):
                return None
            recipe.padding = transform.padding
        elif name == "RandomHorizontalFlip":
            recipe.flip = transform.p
        elif name == "RandomRotation":
            if (
                transform.interpolation.value != "nearest"
                or transform.expand
                or transform.center
                or transform.fill
            ):
                return None
            recipe.degrees = transform.degrees
        elif name == "Normalize":
            recipe.mean, recipe.std = (
                torch.as_tensor(v).tolist() for v in (transform.mean, transform.std)
            )
    return recipe


def _fits(loader: DataLoader[Any], recipe: Any) -> bool:
    count, height, width, _ = loader.dataset.data.shape  # type: ignore[attr-defined]
    return bool(
        4 * count * (height + 2 * recipe.padding) * (width + 2 * recipe.padding) <= MAX_BYTES
    )


def _split(loader: DataLoader[Any], training: Training) -> Any:
    if "torchvision" not in sys.modules:
        return None
    from .transform_splitting import split

    return split(loader, training)


def _share_left_in_the_loader(loader: DataLoader[Any], split_dataset: Any) -> float:
    """Return the share of a sample's time, such as decoding it, that the split does not move."""
    indices = range(min(len(split_dataset), 8))
    reads = (
        lambda: split_dataset.whole_batch(list(indices)),
        lambda: [loader.dataset[index] for index in indices],
    )
    with toolkit.keeping_random_state():
        rounds = [[timeit.timeit(read, number=1) for read in reads] for _ in range(3)]
    left, whole = map(min, zip(*rounds))
    return float(left / whole) if whole > len(indices) * MIN_JUDGED_SECONDS else 0.0


def _why_not(loader: DataLoader[Any], training: Training) -> str | None:
    if (recipe := _read_recipe(loader)) and _fits(loader, recipe):
        return None
    if dataset := _split(loader, training):
        # On a GPU it also makes the copies smaller, which only a trial can weigh.
        is_judged = training.device.type == "cpu" and not training.is_real_run
        if is_judged and _share_left_in_the_loader(loader, dataset) > MAX_SHARE_LEFT:
            return "the transforms that it could move are a small part of loading a sample"
        return None
    return "it needs one image in each sample, and transforms that end with common torchvision ones"


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    untouched = (loader for loader in training.loaders if loader.collate_fn is not collate)
    return next(filter(None, (_why_not(loader, training) for loader in untouched)), None)


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any], training: Training) -> None:
    if (recipe := _read_recipe(loader)) and _fits(loader, recipe):
        from .batch_geometry import Batches

        # Some scripts build a new loader for every epoch.
        if not _latest or (_latest[0].source, _latest[0].recipe) != (loader.dataset, recipe):
            _latest[:] = [Batches(loader.dataset, recipe, training)]
        # DataLoader refuses a plain assignment to some of these, so this goes through `vars`.
        vars(loader).update(
            dataset=_latest[0],
            collate_fn=collate,
            num_workers=0,
            prefetch_factor=None,
            persistent_workers=False,
            pin_memory=False,
            timeout=0,
        )
    elif training.host == "script" and (dataset := _split(loader, training)):
        from .transform_splitting import finish

        # `perfadvisor_batch` would not do, because the script may also validate on this loader.
        toolkit.postprocess_batches(finish)
        vars(loader).update(dataset=dataset, collate_fn=collate)


@hookimpl
def perfadvisor_validation_loader(loader: DataLoader[Any]) -> None:
    """Workers may hide all of validation's loading, so only a loader without any is changed."""
    if loader.num_workers or loader in _validating or "torchvision" not in sys.modules:
        return
    from .transform_splitting import for_validation

    _validating.add(loader)
    if dataset := for_validation(loader):
        vars(loader).update(dataset=dataset, collate_fn=collate)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(training.loaders) and all(
        loader.collate_fn is collate for loader in training.loaders
    )
