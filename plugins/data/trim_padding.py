"""Drop the columns of a batch that are padding in every row."""

from __future__ import annotations

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from perfadvisor import Optimization, Training, hookimpl, toolkit

#: Widths are multiples of this, which suits Tensor Cores and makes for fewer shapes.
MULTIPLE = 8
_WHOLE = (torch.int32, torch.int64)


@dataclass
class _Trimmer:
    multiple: int = MULTIPLE
    #: For each tensor of a batch that is padded: with what. The first batch to show it decides.
    fillers: dict[Any, Tensor] = field(default_factory=dict)
    is_left: bool = False
    columns: int = 0
    dropped: int = 0

    def trimmed(self, batch: Any) -> Any:
        """None if it has nothing to drop."""
        if isinstance(batch, MutableMapping):
            parts = dict(batch)
        else:
            leaves, layout = toolkit.tree_flatten(batch)
            parts = dict(enumerate(leaves))
        if not (rows := _rows(parts)):
            return None
        width = next(iter(rows.values())).shape[1]
        kept = self._needed(rows, width)
        self.columns, self.dropped = self.columns + width, self.dropped + width - kept
        if kept == width:
            return None
        for key, each in rows.items():
            parts[key] = (each[:, -kept:] if self.is_left else each[:, :kept]).contiguous()
            parts[key] = parts[key].pin_memory() if each.is_pinned() else parts[key]
        if not isinstance(batch, MutableMapping):
            return toolkit.tree_unflatten(list(parts.values()), layout)
        batch = copy.copy(batch)
        batch.update(parts)
        return batch

    def _needed(self, rows: dict[Any, Tensor], width: int) -> int:
        if self.fillers.keys() == rows.keys():
            return _columns_needed(rows, self.fillers, self.is_left, width, self.multiple)
        for is_left in (False, True):
            fillers = {key: each[0, 0 if is_left else -1] for key, each in rows.items()}
            masks = (filler for key, filler in fillers.items() if "attention_mask" in str(key))
            kept = _columns_needed(rows, fillers, is_left, width, self.multiple)
            if kept < width and not any(map(Tensor.any, masks)):
                self.fillers, self.is_left = {k: v.clone() for k, v in fillers.items()}, is_left
                return kept
        return width


_trimmers: WeakKeyDictionary[Training, _Trimmer] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="trim_padding",
        summary="drop the columns that are padding in every row of a batch",
        aliases=("dynamic_padding", "trim"),
        hurts="it changes a model that looks at its padding; and compiled code meets more shapes",
        edit='pad each batch only to its longest row: tokenizer.pad(rows, padding="longest", '
        "pad_to_multiple_of=8), in the loader's collate_fn",
        saves={"forward": 0.4, "backward": 0.4},
        own_options=("pad_to_max_length=false",),
        order=7,
        default_for=("script",),
    )


def _rows(parts: dict[Any, Any]) -> dict[Any, Tensor]:
    """The tensors that have a column for each token. None do, if any has them elsewhere."""
    tensors = {k: v for k, v in parts.items() if isinstance(v, Tensor) and v.dim() > 1}
    ids = next(
        (each for each in tensors.values() if each.dim() == 2 and each.dtype in _WHOLE), None
    )
    if ids is None or not ids.numel() or ids.layout != torch.strided:
        return {}
    if any(ids.shape[1] in each.shape[2:] for each in tensors.values() if each.dim() < 4):
        return {}
    return {key: each for key, each in tensors.items() if each.shape[:2] == ids.shape}


def _columns_needed(
    rows: dict[Any, Tensor], fillers: Any, is_left: bool, width: int, multiple: int
) -> int:
    used = torch.zeros(width, dtype=torch.bool)
    for key, each in rows.items():
        counts_up = each.dim() == 2 and each.dtype in _WHOLE and bool((each.diff() == 1).all())
        if not counts_up:  # as positions do
            used |= (each != fillers[key]).transpose(0, 1).flatten(1).any(1).cpu()
    places = (used.flip(0) if is_left else used).nonzero()
    # One column of padding stays: it may be the end of a text, or what predicts its first token.
    return min(width, -(-(int(places[-1]) + 2) // multiple) * multiple) if len(places) else width


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "images have no padding"
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    has_some = any(_Trimmer().trimmed(batch) is not None for batch in training.batches)
    is_discovery_run = training.models and not training.is_real_run
    return "no column of its batches is all padding" if is_discovery_run and not has_some else None


@hookimpl
def perfadvisor_batch(batch: Any, training: Training) -> Any:
    # The check gets the hardest case. Sooner or later, a real batch ends just at a multiple.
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
