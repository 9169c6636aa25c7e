"""Finds how much of a model's input is padding, from its mask or else from its ids."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from perfadvisor.hooks import Training
from perfadvisor.worker.profiling.messages import Padding

Named = list[tuple[str, Tensor]]
_NOT_PADDING = re.compile(r"label|loss|target|type|segment|special|position|causal|index|indices")
_INTEGER_TYPES = (torch.bool, torch.uint8, torch.int32, torch.int64)
_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_MAX_VALUES = 2**20
_MIN_ROW_LENGTH = 4


def candidates(name: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that may be masks or token ids. This reads no values, so it is cheap."""
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not value.is_nested
        has_fitting_type = value.dtype in _INTEGER_TYPES or (
            "mask" in name and value.dtype in _FLOAT_TYPES
        )
        if is_dense and has_fitting_type and value.dim() >= 2 and not _NOT_PADDING.search(name):
            is_rows = 0 < value.numel() == value.shape[0] * value.shape[-1] <= _MAX_VALUES
            if is_rows and value.shape[-1] >= _MIN_ROW_LENGTH:
                yield name, value.detach()
    elif depth and isinstance(value, Mapping):
        for key, part in value.items():
            yield from candidates(str(key).lower(), part, depth - 1)
    elif depth and isinstance(value, (tuple, list)):
        for part in value[:8]:
            yield from candidates(name, part, depth - 1)


def _lengths(is_padding: Tensor) -> Tensor | None:
    """Return the rows' lengths, or None unless all padding is at one end and no row is empty."""
    steps = is_padding.int().diff(dim=1)
    lengths = (~is_padding).sum(1)
    return lengths if lengths.all() and ((steps >= 0).all() or (steps <= 0).all()) else None


def _by_mask(name: str, mask: Tensor) -> Tensor | None:
    if len(values := mask.unique()) > 2 or (len(values) == 2 and 0 not in values):
        return None
    is_zero, count = mask == 0, mask.shape[1]
    if len(values) == 1:
        return torch.full([len(mask)], count)
    if len(mask) == count and len(is_zero.sum(1).unique()) == count:
        return None  # a causal mask
    # Non-zero means padding in the masks of torch's own layers, and in additive masks.
    marks_padding = "pad" in name or bool(values[0] < 0)
    if not marks_padding and mask.dtype == torch.bool and "attention" not in name:
        marks_padding = bool(is_zero[:, 0].all())
    return _lengths(~is_zero if marks_padding else is_zero)


def _by_ids(ids: Tensor) -> Tensor | None:
    if ids.dtype not in (torch.int32, torch.int64) or len(ids.unique()) <= _MIN_ROW_LENGTH:
        return None
    # The sequence dimension may come first, as in torch's own layers.
    for rows in (ids, ids.flip(1), ids.T, ids.T.flip(1)) if len(ids) > 1 else (ids, ids.flip(1)):
        pad = rows[:, -1].mode().values
        at_the_end = (rows == pad).flip(1).cumprod(1).sum(1)
        # The same id may also start or end a text, and so appear once or twice elsewhere in a row.
        is_rare = (rows == pad).sum() - at_the_end.sum() <= 2 * len(rows)
        if is_rare and _MIN_ROW_LENGTH <= at_the_end.max() < rows.shape[1]:
            return rows.shape[1] - at_the_end
    return torch.full([len(ids)], ids.shape[1])


def _interpretations(inputs: Named) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Yield (source, tensor, row lengths) for each way to find the padding, most reliable first."""
    flat = [(name, rows.reshape(len(rows), -1).cpu()) for name, rows in inputs]
    yield from (("its mask", rows, _by_mask(name, rows)) for name, rows in flat if "mask" in name)
    texts = [(rows, lengths) for _, rows in flat if (lengths := _by_ids(rows)) is not None]
    yield from (
        ("its pad id", rows, lengths) for rows, lengths in texts if lengths.sum() < rows.numel()
    )
    # Next to ids without padding, an unnamed tensor of zeros and ones is likely segment ids.
    if not texts:
        for name, rows in flat:
            if rows.dtype == torch.bool or not name:
                yield "its mask", rows, _by_mask(name, rows)
    yield from (("", rows, lengths) for rows, lengths in texts)


def add_padding(total: Padding, inputs: Named) -> None:
    """Add the counts of one forward pass to `total`. `inputs` come from `candidates`."""
    for source, rows, lengths in _interpretations(inputs):
        if lengths is not None:
            width = rows.numel() // len(lengths)
            total.source = source if lengths.min() < width else total.source
            total.tokens += rows.numel()
            total.real += int(lengths.sum())
            total.trimmed += int(lengths.max()) * len(lengths)
            total.pairs += rows.numel() * width
            total.real_pairs += int(lengths.square().sum())
            return


class Tokens:
    """Counts the tokens of a timed block. Their values are read only after the clock stops."""

    def __init__(self) -> None:
        self._batches: list[Named] | None = None
        self._pad_id: int | None = None
        #: The tokens with their padding, as the loader gave them.
        self.padded = 0

    def start(self, training: Training) -> None:
        layers = (layer for model in training.models for layer in model.modules())
        is_text = any(isinstance(layer, torch.nn.Embedding) for layer in layers)
        self._batches, self.padded = [] if is_text else None, 0

    def saw_loaded(self, batch: Any) -> None:
        if self._batches is not None:
            self.padded += max((rows.numel() for _, rows in candidates("", batch)), default=0)

    def saw(self, batch: Any) -> None:
        if self._batches is not None:
            self._batches.append(list(candidates("", batch)))

    def stop(self) -> int:
        batches, self._batches = self._batches or [], None
        return sum(map(self._count, batches))

    def _count(self, inputs: Named) -> int:
        for source, rows, lengths in _interpretations(inputs):
            if source == "its pad id" and lengths is not None and len(lengths) == len(rows):
                shortest = rows[lengths.argmin()]
                if (
                    self._pad_id is None
                    and (commonest := shortest.mode().values) in shortest[[0, -1]]
                ):
                    self._pad_id = int(commonest)
            # Reuse the pad id once it is known, since a batch with little padding does not show it.
            if source != "its mask" and self._pad_id is not None:
                return int((rows != self._pad_id).sum())
            if lengths is not None:
                return int(lengths.sum())
        return 0
