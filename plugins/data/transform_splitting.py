"""Takes the end of any data set's transforms out of its samples, for the batch to be given."""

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

from .batch_transforms import TO_TENSOR, Step, for_batches

#: Enough to meet a later transform that acts on few of them.
TRIED_SAMPLES = 24
#: A script's device is known only after its first batch.
_devices: list[Callable[[], torch.device]] = []


class _Pixels(Deferred):
    """An image that has yet to have the `rest` of its transforms."""

    def __init__(self, pixels: Tensor, rest: list[Any], as_written: Callable[[], Any]) -> None:
        super().__init__(Expression(), as_written)
        self.pixels, self.rest = pixels, rest

    @property
    def is_untouched(self) -> bool:
        return self._value is None


@dataclass
class _Later:
    """Stands in for the last transforms of a list."""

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
        return _Pixels(pixels, self.rest, lambda: self._as_written(image))


def _makes_a_tensor(transforms: list[Any]) -> bool:
    return any(type(each).__name__ in TO_TENSOR for each in transforms)


def _may_transform(holder: Any) -> bool:
    return type(holder).__name__ == "Compose" or isinstance(holder, Dataset)


def _swaps(holders: list[Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Where there are transforms that have a form for batches, and what is to stand there."""
    for holder in holders:
        own = getattr(holder, "__dict__", {})
        if type(holder).__name__ == "Compose" and isinstance(own.get("transforms"), list):
            first, rest = list(own["transforms"]), list[Any]()
            while first and for_batches(first[-1]):
                rest.insert(0, first.pop())
            if rest:
                yield own, "transforms", [*first, _Later(rest)]
        elif isinstance(holder, Dataset) and for_batches(own.get("transform")):
            yield own, "transform", _Later([own["transform"]])


@dataclass
class Waiting:
    """A batch whose images are still to be augmented."""

    leaves: list[Any]
    layout: Any
    place: int
    #: In one tensor, if they are of one size.
    images: list[Tensor]
    rest: list[Any]

    def finished(self, device: torch.device) -> Any:
        steps: list[Step] = list(filter(None, map(for_batches, self.rest)))
        images = [each.to(device) for each in self.images]
        while len({each.shape[1:] for each in images}) > 1 and steps:  # until a crop evens them
            images = list(map(steps.pop(0), images))
        batch = torch.cat(images) if len(images) > 1 else images[0]
        for step in steps:
            batch = step(batch)
        self.leaves[self.place] = batch.contiguous()
        return toolkit.tree_unflatten(self.leaves, self.layout)


def _split(samples: Sequence[Any], collate: Callable[[Any], Any]) -> Waiting | None:
    """None unless each sample has one image, which the data set has left as it was given."""
    flat = [toolkit.tree_flatten(sample) for sample in samples]
    place = next((n for n, each in enumerate(flat[0][0]) if isinstance(each, _Pixels)), None)
    if place is None or any(layout != flat[0][1] for _, layout in flat):
        return None
    found = [leaves[place] for leaves, _ in flat]
    if not all(
        isinstance(e, _Pixels) and e.is_untouched and e.rest is found[0].rest for e in found
    ):
        return None
    others = [each for n, each in enumerate(flat[0][0]) if n != place]
    # A mask or a second view may have been meant to get the same draws.
    if any(isinstance(each, _Pixels) for each in others):
        return None
    if not all(type(e) in (int, float, str, bool) or getattr(e, "ndim", 2) < 2 for e in others):
        return None
    images = [each.pixels[None] for each in found]
    images = [torch.cat(images)] if len({each.shape for each in images}) == 1 else images
    mark = torch.zeros(0, 0, 0)
    blanks = [([*own[:place], mark, *own[place + 1 :]], layout) for own, layout in flat]
    leaves, layout = toolkit.tree_flatten(
        collate([toolkit.tree_unflatten(*each) for each in blanks])
    )
    place = next(n for n, each in enumerate(leaves) if getattr(each, "ndim", 0) == 4)
    return Waiting(leaves, layout, place, images, found[0].rest)


class SplitDataset(Dataset[Any]):
    """Its batches are `Waiting`. Single samples, and other loaders' batches, are as they were."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        own = {"source": loader.dataset, "_collate": loader.collate_fn}
        vars(self).update(own, _holders=[e for _, e in holders_of(loader) if _may_transform(e)])

    def __setattr__(self, name: str, value: Any) -> None:  # such as another `transform`
        setattr(self.source, name, value)

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:  # a script may read `loader.dataset.classes`
        return getattr(object.__getattribute__(self, "source"), name)

    def __getitem__(self, index: Any) -> Any:
        return self.source[index]

    def _read(self, indices: Sequence[Any]) -> list[Any]:
        several = getattr(self.source, "__getitems__", None)
        return several(indices) if several else [self.source[index] for index in indices]

    def put_off(self, indices: Sequence[Any]) -> list[Any]:
        with contextlib.ExitStack() as swapped:
            # Looked for each time, since a script may change its transforms as it goes.
            for own, name, replacement in list(_swaps(self._holders)):
                swapped.callback(own.__setitem__, name, own[name])
                own[name] = replacement
            return self._read(indices)

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        waiting = _split(self.put_off(indices), self._collate)
        return waiting or self._collate(self._read(indices))

    def gives_the_same(self, index: int) -> bool:
        """A later transform of v2's would pass over an image that is put off, and say nothing."""
        found = []
        for read in (self.put_off, self._read):
            torch.default_generator.manual_seed(index)
            random.seed(index)
            np.random.seed(index)
            leaves = computed(toolkit.tree_leaves(read([index])))
            found.append([each for each in leaves if isinstance(each, Tensor)])
        return len(found[0]) == len(found[1]) and all(map(torch.equal, *found))


def finish(batch: Any) -> Any:
    return batch.finished(_devices[-1]()) if isinstance(batch, Waiting) else batch


def split(loader: DataLoader[Any], training: Training) -> SplitDataset | None:
    """If some samples show that it can be. The script's random numbers stay as they are."""
    is_plain = loader.collate_fn is torch.utils.data.default_collate
    if not is_plain or isinstance(loader.dataset, IterableDataset):
        return None
    states = random.getstate(), np.random.get_state()
    with contextlib.suppress(Exception), torch.random.fork_rng([]):  # its indices may be no numbers
        try:
            dataset = SplitDataset(loader)
            can_wait = isinstance(dataset.__getitems__([0]), Waiting)
            tried = range(0, len(dataset), max(1, len(dataset) // TRIED_SAMPLES))
            _devices[:] = [lambda: training.device]
            return dataset if can_wait and all(map(dataset.gives_the_same, tried)) else None
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
    return None
