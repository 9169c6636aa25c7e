"""Drop the columns of a batch that are padding in every row, so that the model computes less."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from perfadvisor import Optimization, Training, hookimpl, toolkit

#: Widths are rounded up to a multiple of this, which suits Tensor Cores and gives fewer shapes.
MULTIPLE = 8
_INTEGER_TYPES = (torch.int32, torch.int64)


@dataclass
class _Trimmer:
    multiple: int = MULTIPLE
    #: The padding value of each padded tensor, taken from the first batch that has padding.
    pad_values: dict[Any, Tensor] = field(default_factory=dict)
    pads_left: bool = False
    columns: int = 0
    dropped: int = 0

    def trimmed(self, batch: Any) -> Any:
        """Return the trimmed batch, or None if it has nothing to drop."""
        if isinstance(batch, MutableMapping):
            parts = dict(batch)
        else:
            leaves, layout = toolkit.tree_flatten(batch)
            parts = dict(enumerate(leaves))
        if not (sequences := _token_tensors(parts)):
            return None
        width = next(iter(sequences.values())).shape[1]
        kept = self._needed(sequences, width)
        self.columns += width
        self.dropped += width - kept
        if kept == width:
            return None
        for key, tensor in sequences.items():
            parts[key] = (tensor[:, -kept:] if self.pads_left else tensor[:, :kept]).contiguous()
            parts[key] = parts[key].pin_memory() if tensor.is_pinned() else parts[key]
        if not isinstance(batch, MutableMapping):
            return toolkit.tree_unflatten(list(parts.values()), layout)
        batch = copy.copy(batch)
        batch.update(parts)
        return batch

    def _needed(self, sequences: dict[Any, Tensor], width: int) -> int:
        """Return how many columns to keep. Until the padding is known, try both sides."""
        if self.pad_values.keys() == sequences.keys():
            return _columns_needed(sequences, self.pad_values, self.pads_left, width, self.multiple)
        for pads_left in (False, True):
            pad_values = {
                key: tensor[0, 0 if pads_left else -1] for key, tensor in sequences.items()
            }
            masks = (
                pad_value for key, pad_value in pad_values.items() if "attention_mask" in str(key)
            )
            kept = _columns_needed(sequences, pad_values, pads_left, width, self.multiple)
            if kept < width and not any(map(Tensor.any, masks)):
                self.pad_values = {key: value.clone() for key, value in pad_values.items()}
                self.pads_left = pads_left
                return kept
        return width


_trimmers: WeakKeyDictionary[Training, _Trimmer] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="trim_padding",
        summary="drop the columns that are padding in every row of a batch",
        aliases=("dynamic_padding", "trim"),
        hurts="It changes the results of a model that does not ignore its padding. Compiled code "
        "sees more shapes, and may recompile.",
        edit='pad each batch only to its longest row: tokenizer.pad(rows, padding="longest", '
        "pad_to_multiple_of=8), in the loader's collate_fn",
        saves={"forward": 0.4, "backward": 0.4},
        own_options=("pad_to_max_length=false",),
        order=7,
        default_for=("script",),
    )


def _token_tensors(parts: dict[Any, Any]) -> dict[Any, Tensor]:
    """Return the tensors with a column per token, or none if any has tokens on another axis."""
    tensors = {k: v for k, v in parts.items() if isinstance(v, Tensor) and v.dim() > 1}
    ids = next(
        (
            tensor
            for tensor in tensors.values()
            if tensor.dim() == 2 and tensor.dtype in _INTEGER_TYPES
        ),
        None,
    )
    if ids is None or not ids.numel() or ids.layout != torch.strided:
        return {}
    if any(ids.shape[1] in tensor.shape[2:] for tensor in tensors.values() if tensor.dim() < 4):
        return {}
    return {key: tensor for key, tensor in tensors.items() if tensor.shape[:2] == ids.shape}


def _columns_needed(
    sequences: dict[Any, Tensor], pad_values: Any, pads_left: bool, width: int, multiple: int
) -> int:
    used = torch.zeros(width, dtype=torch.bool)
    for key, tensor in sequences.items():
        counts_up = (
            tensor.dim() == 2
            and tensor.dtype in _INTEGER_TYPES
            and bool((tensor.diff() == 1).all())
        )
        if not counts_up:  # position ids count up through the padding too
            used |= (tensor != pad_values[key]).transpose(0, 1).flatten(1).any(1).cpu()
    used_columns = (used.flip(0) if pads_left else used).nonzero()
    if not len(used_columns):
        return width
    # One column of padding is kept: it may mark the end of a text, or predict its first token.
    needed = int(used_columns[-1]) + 2
    return min(width, math.ceil(needed / multiple) * multiple)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in workload's images have no padding"
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    has_padding = any(_Trimmer().trimmed(batch) is not None for batch in training.batches)
    is_discovery_run = training.models and not training.is_real_run
    return (
        "no column of its batches is all padding" if is_discovery_run and not has_padding else None
    )


@hookimpl
def perfadvisor_batch(batch: Any, training: Training) -> Any:
    # The numerics check gets the hardest case, with no rounding up. Sooner or later, a real batch
    # ends exactly at a multiple.
    trimmer = _Trimmer(1 if training.is_checked else MULTIPLE)
    return _trimmers.setdefault(training, trimmer).trimmed(batch)


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], object]:
    return lambda: _trimmers.pop(training, None)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(_trimmers.get(training, _Trimmer()).dropped)


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    trimmer = _trimmers.get(training, _Trimmer())
    return f"{trimmer.dropped / max(1, trimmer.columns):.0%} of the columns were dropped"
