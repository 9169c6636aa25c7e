"""Finds values that a cast to 16 bits destroys before they reach any weight.

Positions, times and coordinates are large beside their differences. Their damage is the same in
every step, and can be too small to show in the first gradients. So whatever is computed from such a
cast, and from no weight, is computed again in fp32, and compared where it meets the weights.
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
_PASSED_OVER = tuple(f"{Path(file).parent}/" for file in (torch.__file__, torch_compat.__file__))
#: Values that vary by less than this share of their size are constant, also in fp32.
_CONSTANT = 1e-6


@dataclass
class _Shadow:
    exact: Tensor
    #: Of the cast that it descends from.
    site: Site
    module: str


def share_lost(rounded: Tensor, exact: Tensor, are_rows: bool) -> float:
    """The error, as a share of how much the rows differ; for mere factors, of their size."""
    columns = exact.shape[-1] if exact.dim() > 1 and exact.shape[-1] < exact.numel() else 1
    rounded, exact = (each.reshape(-1, columns).float() for each in (rounded, exact))
    # A mask's "minus infinity" is often the lowest number of its type, or one that overflows.
    counts = rounded.isfinite() & (exact.abs() < 1e15)
    rounded, exact = rounded.where(counts, 0), exact.where(counts, 0)
    size, spread = float(exact.norm()), float((exact - exact.mean(0)).norm())
    scale = spread if are_rows and spread > _CONSTANT * size else size
    return float((rounded - exact).norm()) / scale if scale else 0.0


class _Watch(torch_compat.DispatchMode):
    def __init__(self, training: Training) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {id(m): name for top in training.models for name, m in top.named_modules()}
        self._learned, self._shadows = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.losses: dict[tuple[str, int], CastLoss] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(torch_compat.is_distributed_type, types)):
            return NotImplemented  # and it comes again, on this rank's own parts
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        shadowed = [each for each in given if each in self._shadows]
        is_learned = any(self._is_learned(each) for each in given)
        in_place = torch_compat.writes_in_place(op)
        target = given[0] if in_place and given else None
        # Once written into a tensor that has no shadow, they cannot be followed any further.
        if is_learned or (target is not None and target not in self._shadows):
            for tensor in shadowed:
                self._compare(tensor, are_rows=not in_place and torch.Tag.pointwise not in op.tags)
        result = op(*args, **kwargs)
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if is_learned:
            for tensor in made:
                self._learned[tensor] = True
        repeats = torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in op.name()
        if target is None or target in self._shadows:
            if repeats and not is_learned:
                self._follow(op, args, kwargs, made, shadowed)
            elif target is not None:  # its views' shadows are out of date too
                self._shadows.clear()
        return result

    def _is_learned(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or isinstance(tensor, nn.Parameter) or tensor in self._learned

    def _follow(
        self, op: Any, args: Any, kwargs: Any, made: list[Tensor], shadowed: list[Tensor]
    ) -> None:
        if shadowed:
            origin = self._shadows[shadowed[0]]
            args, kwargs = tree_map_only((Tensor, torch.dtype), self._widened, (args, kwargs))
            results = (e for e in tree_leaves(op(*args, **kwargs)) if isinstance(e, Tensor))
            for tensor, exact in zip(made, results):
                if tensor.is_floating_point() and tensor.shape == exact.shape:
                    self._shadows[tensor] = _Shadow(exact, origin.site, origin.module)
        elif op is torch_compat.CAST and made[0].dtype in _HALVES and _is_plain(args[0]):
            exact = args[0].to(made[0].device, torch.float32, copy=True)
            self._shadows[made[0]] = _Shadow(exact, *self._where())

    def _widened(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch.float32 if value in _HALVES else value
        if value in self._shadows:
            return self._shadows[value].exact
        return value.float() if value.dtype in _HALVES else value

    def _where(self) -> tuple[Site, str]:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        own = next(f for f in frames if not f.f_code.co_filename.startswith(_PASSED_OVER))
        modules = (frame.f_locals.get("self") for frame in frames)
        module = next((each for each in modules if id(each) in self._names), None)
        name = "" if module is None else self._names[id(module)] or type(module).__name__
        return Site(os.path.realpath(own.f_code.co_filename), own.f_lineno), name

    def _compare(self, tensor: Tensor, are_rows: bool) -> None:
        shadow = self._shadows[tensor]
        share = share_lost(tensor, shadow.exact, are_rows) if tensor.numel() else 0.0
        key = shadow.site.file, shadow.site.line
        if key not in self.losses or share > self.losses[key].share:
            self.losses[key] = CastLoss(shadow.site, shadow.module, share)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.dtype not in _HALVES and not tensor.is_nested


def watch_casts(training: Training) -> Generator[None, None, list[CastLoss]]:
    """Over one step."""
    with _Watch(training) as watch:
        yield
    return list(watch.losses.values())
