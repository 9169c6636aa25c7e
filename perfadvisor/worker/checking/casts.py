"""Finds values that a cast to 16 bits destroys before they reach any weight.

Positions, times and coordinates are large compared with their differences. A cast damages them
alike in every step, which can be too little to show in the first gradients. So every value that is
computed from such a cast, and from no weight, gets a "shadow": the same computation in fp32. The
two are compared where they meet the weights.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from perfadvisor.hooks import Training
from perfadvisor.protocol import CastLoss, Site
from perfadvisor.worker import torch_compat
from perfadvisor.worker.torch_compat import tree_leaves, tree_map_only

_HALVES = (torch.float16, torch.bfloat16)
_SKIPPED_FOLDERS = tuple(
    f"{Path(file).parent}/" for file in (torch.__file__, torch_compat.__file__)
)
#: Values that vary by less than this share of their size count as constant, even in fp32.
_CONSTANT = 1e-6


@dataclass
class _Shadow:
    exact: Tensor
    #: The place of the cast that the value descends from.
    site: Site
    module: str


def share_lost(rounded: Tensor, exact: Tensor, are_rows: bool) -> float:
    """Return the rounding error as a share of the rows' spread, or else of the values' size.

    The size is used for values that are only element-wise factors, and for constant rows.
    """
    columns = exact.shape[-1] if exact.dim() > 1 and exact.shape[-1] < exact.numel() else 1
    rounded, exact = (item.reshape(-1, columns).float() for item in (rounded, exact))
    # Ignore a mask's "minus infinity", which is often its type's lowest number, or overflows.
    is_counted = rounded.isfinite() & (exact.abs() < 1e15)
    rounded, exact = rounded.where(is_counted, 0), exact.where(is_counted, 0)
    size, spread = float(exact.norm()), float((exact - exact.mean(0)).norm())
    scale = spread if are_rows and spread > _CONSTANT * size else size
    return float((rounded - exact).norm()) / scale if scale else 0.0


class _CastObserver(torch_compat.DispatchMode):
    def __init__(self, training: Training) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {
            id(module): name for model in training.models for name, module in model.named_modules()
        }
        self._learned, self._shadows = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.losses: dict[tuple[str, int], CastLoss] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(torch_compat.is_distributed_type, types)):
            return NotImplemented  # DTensor then dispatches again, on this rank's local shards
        inputs = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
        shadowed = [item for item in inputs if item in self._shadows]
        is_learned = any(self._is_learned(item) for item in inputs)
        in_place = torch_compat.writes_in_place(op)
        target = inputs[0] if in_place and inputs else None
        # Values cannot be followed once they are written into a tensor that has no shadow.
        if is_learned or (target is not None and target not in self._shadows):
            for tensor in shadowed:
                self._compare(tensor, are_rows=not in_place and torch.Tag.pointwise not in op.tags)
        result = op(*args, **kwargs)
        outputs = [item for item in tree_leaves(result) if isinstance(item, Tensor)]
        if is_learned:
            for tensor in outputs:
                self._learned[tensor] = True
        is_repeatable = (
            torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in op.name()
        )
        if target is None or target in self._shadows:
            if is_repeatable and not is_learned:
                self._follow(op, args, kwargs, outputs, shadowed)
            elif target is not None:  # the shadows of its views are stale too
                self._shadows.clear()
        return result

    def _is_learned(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or isinstance(tensor, nn.Parameter) or tensor in self._learned

    def _follow(
        self, op: Any, args: Any, kwargs: Any, outputs: list[Tensor], shadowed: list[Tensor]
    ) -> None:
        if shadowed:
            origin = self._shadows[shadowed[0]]
            args, kwargs = tree_map_only((Tensor, torch.dtype), self._widened, (args, kwargs))
            results = (
                item for item in tree_leaves(op(*args, **kwargs)) if isinstance(item, Tensor)
            )
            for tensor, exact in zip(outputs, results):
                if tensor.is_floating_point() and tensor.shape == exact.shape:
                    self._shadows[tensor] = _Shadow(exact, origin.site, origin.module)
        elif (
            op is torch_compat.CAST and outputs[0].dtype in _HALVES and _is_dense_and_wide(args[0])
        ):
            exact = args[0].to(outputs[0].device, torch.float32, copy=True)
            self._shadows[outputs[0]] = _Shadow(exact, *self._where())

    def _widened(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch.float32 if value in _HALVES else value
        if value in self._shadows:
            return self._shadows[value].exact
        return value.float() if value.dtype in _HALVES else value

    def _where(self) -> tuple[Site, str]:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        caller = next(f for f in frames if not f.f_code.co_filename.startswith(_SKIPPED_FOLDERS))
        modules = (frame.f_locals.get("self") for frame in frames)
        module = next((item for item in modules if id(item) in self._names), None)
        name = "" if module is None else self._names[id(module)] or type(module).__name__
        return Site(os.path.realpath(caller.f_code.co_filename), caller.f_lineno), name

    def _compare(self, tensor: Tensor, are_rows: bool) -> None:
        shadow = self._shadows[tensor]
        share = share_lost(tensor, shadow.exact, are_rows) if tensor.numel() else 0.0
        key = shadow.site.file, shadow.site.line
        if key not in self.losses or share > self.losses[key].share:
            self.losses[key] = CastLoss(shadow.site, shadow.module, share)


def _is_dense_and_wide(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.dtype not in _HALVES and not tensor.is_nested


def watch_casts(training: Training) -> Generator[None, None, list[CastLoss]]:
    """Observe one step, and return the worst loss at each cast."""
    with _CastObserver(training) as observer:
        yield
    return list(observer.losses.values())
