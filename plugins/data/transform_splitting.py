"""Moves the last transforms of any data set from each sample to the whole batch.

`batch_augment` uses this when the images are not in one array.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from perfadvisor import Training, toolkit
from perfadvisor.toolkit.datasets import holders_of
from perfadvisor.toolkit.deferred import Deferred, Expression, computed

from .array_reading import read_batch
from .batch_transforms import TO_TENSOR, Step, for_batches
from .unread import UnreadSamples

#: This many samples are enough to run into a later transform that acts on only a few of them.
TRIED_SAMPLES = 24
_PAIR = toolkit.tree_flatten([0, 0])[1]
#: A script's device is known only after its first batch.
_devices: list[Callable[[], torch.device]] = []


class _DeferredImage(Deferred):
    """An image whose remaining transforms, `rest`, have not been applied yet."""

    def __init__(self, pixels: Tensor, rest: list[Any], as_written: Callable[[], Any]) -> None:
        super().__init__(Expression(), as_written)
        self.pixels, self.rest = pixels, rest

    @property
    def is_untouched(self) -> bool:
        return self._value is None


@dataclass
class _DeferredTransforms:
    """Replaces the last transforms of a list, and defers them where it can."""

    rest: list[Any]

    def _as_written(self, *inputs: Any) -> Any:
        for transform in self.rest:
            output = transform(*inputs)
            inputs = output if len(inputs) > 1 else (output,)
        return output

    def __call__(self, image: Any, *others: Any) -> Any:
        is_bytes = getattr(image, "mode", None) in ("L", "RGB") and not isinstance(image, Tensor)
        is_bytes |= isinstance(image, np.ndarray) and image.dtype == np.uint8
        if is_bytes and not others and _makes_a_tensor(self.rest):
            pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
        elif type(image) is Tensor and image.dim() == 3 and not others:
            pixels = image
        else:
            return self._as_written(image, *others)
        return _DeferredImage(pixels, self.rest, lambda: self._as_written(image))


def _makes_a_tensor(transforms: list[Any]) -> bool:
    return any(type(transform).__name__ in TO_TENSOR for transform in transforms)


def _may_transform(holder: Any) -> bool:
    return type(holder).__name__ == "Compose" or isinstance(holder, Dataset)


def _swaps(holders: list[Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yield each attribute that ends in batchable transforms, as (dict, name, replacement)."""
    for holder in holders:
        attributes = getattr(holder, "__dict__", {})
        if type(holder).__name__ == "Compose" and isinstance(attributes.get("transforms"), list):
            first, rest = list(attributes["transforms"]), list[Any]()
            while first and for_batches(first[-1]):
                rest.insert(0, first.pop())
            if rest:
                yield attributes, "transforms", [*first, _DeferredTransforms(rest)]
        elif isinstance(holder, Dataset) and for_batches(attributes.get("transform")):
            yield attributes, "transform", _DeferredTransforms([attributes["transform"]])


@dataclass
class Waiting:
    """A batch whose images are still to be augmented."""

    leaves: list[Any]
    layout: Any
    image_index: int
    #: This holds a single tensor if the images are all the same size.
    images: list[Tensor]
    rest: list[Any]

    def finished(self, device: torch.device) -> Any:
        steps: list[Step] = list(filter(None, map(for_batches, self.rest)))
        images = [image.to(device) for image in self.images]
        # Images of different sizes are transformed one by one, until a crop makes them equal.
        while len({image.shape[1:] for image in images}) > 1 and steps:
            images = list(map(steps.pop(0), images))
        batch = torch.cat(images) if len(images) > 1 else images[0]
        for step in steps:
            batch = step(batch)
        self.leaves[self.image_index] = batch.contiguous()
        return toolkit.tree_unflatten(self.leaves, self.layout)


def _split(samples: Sequence[Any], collate: Callable[[Any], Any]) -> Waiting | None:
    """Collate the samples with their image deferred, or return None if that is not possible.

    Each sample must have exactly one image, which the data set has not used since its transforms.
    """
    flat = [toolkit.tree_flatten(sample) for sample in samples]
    image_index = next(
        (index for index, leaf in enumerate(flat[0][0]) if isinstance(leaf, _DeferredImage)), None
    )
    if image_index is None or any(layout != flat[0][1] for _, layout in flat):
        return None
    deferred = [leaves[image_index] for leaves, _ in flat]
    if not all(
        isinstance(image, _DeferredImage) and image.is_untouched and image.rest is deferred[0].rest
        for image in deferred
    ):
        return None
    others = [leaf for index, leaf in enumerate(flat[0][0]) if index != image_index]
    # A mask or a second view may need the same random numbers as the image.
    if any(isinstance(leaf, _DeferredImage) for leaf in others):
        return None
    if not all(
        type(leaf) in (int, float, str, bool) or getattr(leaf, "ndim", 2) < 2 for leaf in others
    ):
        return None
    images = [image.pixels[None] for image in deferred]
    images = [torch.cat(images)] if len({image.shape for image in images}) == 1 else images
    # An empty tensor takes each image's place, to show where collating puts the images.
    placeholder = torch.zeros(0, 0, 0)
    blanks = [
        ([*values[:image_index], placeholder, *values[image_index + 1 :]], layout)
        for values, layout in flat
    ]
    leaves, layout = toolkit.tree_flatten(
        collate([toolkit.tree_unflatten(*blank) for blank in blanks])
    )
    image_index = next(index for index, leaf in enumerate(leaves) if getattr(leaf, "ndim", 0) == 4)
    return Waiting(leaves, layout, image_index, images, deferred[0].rest)


class SplitDataset(Dataset[Any]):
    """Wraps a data set so that its batches are `Waiting`.

    Single samples, and other loaders of the same data set, are unchanged.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        attributes = {"source": loader.dataset, "_collate": loader.collate_fn}
        vars(self).update(
            attributes,
            _holders=[holder for _, holder in holders_of(loader) if _may_transform(holder)],
        )

    def __setattr__(self, name: str, value: Any) -> None:  # such as another `transform`
        setattr(self.source, name, value)

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:  # a script may read `loader.dataset.classes`
        return getattr(object.__getattribute__(self, "source"), name)

    def __getitem__(self, index: Any) -> Any:
        return self.source[index]

    def _read(self, indices: Sequence[Any]) -> list[Any]:
        read_all = getattr(self.source, "__getitems__", None)
        return read_all(indices) if read_all else [self.source[index] for index in indices]

    def read_deferred(self, indices: Sequence[Any]) -> list[Any]:
        """Read samples with their last transforms deferred."""
        with contextlib.ExitStack() as swapped:
            # The transforms are looked up each time, since a script may change them as it runs.
            for attributes, name, replacement in list(_swaps(self._holders)):
                swapped.callback(attributes.__setitem__, name, attributes[name])
                attributes[name] = replacement
            return self._read(indices)

    def __getitems__(self, indices: Sequence[Any]) -> UnreadSamples:
        return UnreadSamples(self, indices)

    def whole_batch(self, indices: Sequence[Any]) -> Any:
        if from_array := read_batch(self.source, indices):
            images, labels, transforms = from_array
            return Waiting([None, labels], _PAIR, 0, [images], transforms)
        waiting = _split(self.read_deferred(indices), self._collate)
        return waiting or self._collate(self._read(indices))

    def gives_the_same(self, index: int) -> bool:
        """Whether deferring the transforms leaves this sample unchanged.

        It may not: a later v2 transform silently skips a deferred image.
        """
        results = []
        for read in (self.read_deferred, self._read):
            torch.default_generator.manual_seed(index)
            random.seed(index)
            np.random.seed(index)
            leaves = computed(toolkit.tree_leaves(read([index])))
            results.append([leaf for leaf in leaves if isinstance(leaf, Tensor)])
        return len(results[0]) == len(results[1]) and all(map(torch.equal, *results))


class ValidationDataset(SplitDataset):
    """Gives finished batches on the CPU, as the script's own loader does."""

    def whole_batch(self, indices: Sequence[Any]) -> Any:
        batch = super().whole_batch(indices)
        return batch.finished(torch.device("cpu")) if isinstance(batch, Waiting) else batch


def _is_same_batch(one: Any, other: Any) -> bool:
    (leaves, layout), (others, other_layout) = map(toolkit.tree_flatten, (one, other))
    for leaf, expected in zip(leaves, others):
        if isinstance(expected, Tensor):
            torch.testing.assert_close(leaf, expected, check_stride=True)
        elif leaf != expected:
            return False
    return bool(layout == other_layout)


def for_validation(loader: DataLoader[Any]) -> ValidationDataset | None:
    """Return a data set that gives the loader's own batches faster, if a trial batch shows that."""
    if not _may_split(loader):
        return None
    with contextlib.suppress(Exception), toolkit.keeping_random_state():  # as in `split`
        dataset, state = ValidationDataset(loader), toolkit.host_random_state()
        indices = list(range(0, len(dataset), max(1, len(dataset) // TRIED_SAMPLES)))
        if not isinstance(SplitDataset.whole_batch(dataset, indices[:1]), Waiting):
            return None
        expected = loader.collate_fn(dataset._read(indices))
        is_same = _is_same_batch(dataset.whole_batch(indices), expected)
        return dataset if is_same and state == toolkit.host_random_state() else None
    return None


def _may_split(loader: DataLoader[Any]) -> bool:
    collates_by_default = loader.collate_fn is torch.utils.data.default_collate
    return collates_by_default and not isinstance(loader.dataset, IterableDataset)


def finish(batch: Any) -> Any:
    """Apply the deferred transforms to a `Waiting` batch. Return any other batch unchanged."""
    return batch.finished(_devices[-1]()) if isinstance(batch, Waiting) else batch


def split(loader: DataLoader[Any], training: Training) -> SplitDataset | None:
    """Return a `SplitDataset` if trial samples show that it gives the same images, else None.

    The trial leaves the script's random state unchanged.
    """
    if not _may_split(loader):
        return None
    # The trial may fail in any way, for example if the indices are not integers. The loader is then
    # left alone, and `batch_augment` reports that it is unavailable.
    with contextlib.suppress(Exception), toolkit.keeping_random_state():
        dataset = SplitDataset(loader)
        can_defer = isinstance(dataset.whole_batch([0]), Waiting)
        indices = range(0, len(dataset), max(1, len(dataset) // TRIED_SAMPLES))
        _devices[:] = [lambda: training.device]
        return dataset if can_defer and all(map(dataset.gives_the_same, indices)) else None
    return None
