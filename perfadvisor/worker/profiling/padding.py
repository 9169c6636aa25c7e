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
_WHOLE = (torch.bool, torch.uint8, torch.int32, torch.int64)
_REAL = (torch.float32, torch.float16, torch.bfloat16)
_MOST_VALUES = 2**20
_SHORTEST_ROW = 4


def candidates(name: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    """It reads no value, so it costs a step nothing."""
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not value.is_nested
        may_be = value.dtype in _WHOLE or ("mask" in name and value.dtype in _REAL)
        if is_dense and may_be and value.dim() >= 2 and not _NOT_PADDING.search(name):
            is_rows = 0 < value.numel() == value.shape[0] * value.shape[-1] <= _MOST_VALUES
            if is_rows and value.shape[-1] >= _SHORTEST_ROW:
                yield name, value.detach()
    elif depth and isinstance(value, Mapping):
        for key, part in value.items():
            yield from candidates(str(key).lower(), part, depth - 1)
    elif depth and isinstance(value, (tuple, list)):
        for part in value[:8]:
            yield from candidates(name, part, depth - 1)


def _lengths(is_padding: Tensor) -> Tensor | None:
    """Of the rows, if the padding is all at one end, and leaves something of each."""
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
    # torch's own layers mark the padding, and so does a mask that is added to the scores.
    marks_padding = "pad" in name or bool(values[0] < 0)
    if not marks_padding and mask.dtype == torch.bool and "attention" not in name:
        marks_padding = bool(is_zero[:, 0].all())
    return _lengths(~is_zero if marks_padding else is_zero)


def _by_ids(ids: Tensor) -> Tensor | None:
    if ids.dtype not in (torch.int32, torch.int64) or len(ids.unique()) <= _SHORTEST_ROW:
        return None
    # Sequences may come first, as in torch's own layers.
    for rows in (ids, ids.flip(1), ids.T, ids.T.flip(1)) if len(ids) > 1 else (ids, ids.flip(1)):
        pad = rows[:, -1].mode().values
        at_the_end = (rows == pad).flip(1).cumprod(1).sum(1)
        # The same id may also start or end a text, and so stand once or twice elsewhere in a row.
        is_rare = (rows == pad).sum() - at_the_end.sum() <= 2 * len(rows)
        if is_rare and _SHORTEST_ROW <= at_the_end.max() < rows.shape[1]:
            return rows.shape[1] - at_the_end
    return torch.full([len(ids)], ids.shape[1])


def _readings(inputs: Named) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """The surest first: its source, the tensor, and the lengths of its rows."""
    flat = [(name, each.reshape(len(each), -1).cpu()) for name, each in inputs]
    yield from (("its mask", each, _by_mask(name, each)) for name, each in flat if "mask" in name)
    texts = [(each, lengths) for _, each in flat if (lengths := _by_ids(each)) is not None]
    yield from (("its pad id", each, own) for each, own in texts if own.sum() < each.numel())
    # Beside ids with no padding, zeros and ones without a name are segments, or the like.
    for name, each in [] if texts else flat:
        if each.dtype == torch.bool or not name:
            yield "its mask", each, _by_mask(name, each)
    yield from (("", each, lengths) for each, lengths in texts)


def add_padding(total: Padding, inputs: Named) -> None:
    """`inputs` are the candidates of one forward pass."""
    for source, each, lengths in _readings(inputs):
        if lengths is not None:
            width = each.numel() // len(lengths)
            total.source = source if lengths.min() < width else total.source
            total.tokens += each.numel()
            total.real += int(lengths.sum())
            total.trimmed += int(lengths.max()) * len(lengths)
            total.pairs += each.numel() * width
            total.real_pairs += int(lengths.square().sum())
            return


class Tokens:
    """Counts a turn's tokens without their padding, once its clock has stopped."""

    def __init__(self) -> None:
        self._batches: list[Named] | None = None
        self._pad_id: int | None = None

    def start(self, training: Training) -> None:
        layers = (layer for model in training.models for layer in model.modules())
        is_text = any(isinstance(layer, torch.nn.Embedding) for layer in layers)
        self._batches = [] if is_text else None

    def saw(self, batch: Any) -> None:
        if self._batches is not None:
            self._batches.append(list(candidates("", batch)))

    def stop(self) -> int:
        batches, self._batches = self._batches or [], None
        return sum(map(self._count, batches))

    def _count(self, inputs: Named) -> int:
        for source, rows, lengths in _readings(inputs):
            if source == "its pad id" and lengths is not None and len(lengths) == len(rows):
                shortest = rows[lengths.argmin()]
                if self._pad_id is None and (usual := shortest.mode().values) in shortest[[0, -1]]:
                    self._pad_id = int(usual)
            # Once it is known, since a batch with little padding does not show its pad id.
            if source != "its mask" and self._pad_id is not None:
                return int((rows != self._pad_id).sum())
            if lengths is not None:
                return int(lengths.sum())
        return 0
