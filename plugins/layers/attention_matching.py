"""Follows attention that is written by hand, from its first product to its second."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from perfadvisor.toolkit.deferred import Ending, Expression, argument, result_type, unpacked

#: A score that is filled with less has no share in the softmax, in any precision.
_HIDDEN = -1000.0
_PRODUCTS = ("matmul", "bmm")


def _subscripts(equation: str, first: int, second: int) -> list[str] | None:
    """Of an einsum of two operands that have so many dimensions, and of its result."""
    parts = equation.replace(" ", "").replace("->", ",").split(",")
    if "->" not in equation or len(parts) != 3:
        return None
    parts = [part.replace("...", "0123456"[: first - len(parts[0]) + 3]) for part in parts]
    is_plain = all(len(set(part)) == len(part) == first == second for part in parts)
    return parts if is_plain else None


def _arranged(tensor: Tensor, has: str, wanted: str) -> Tensor:
    return tensor.permute([has.index(letter) for letter in wanted])


def scores_of(name: str, args: Any, kwargs: Any, site: Any = None) -> Attention | None:
    """If this call multiplies two activations as attention's first product does."""
    args = unpacked(name, args)
    if kwargs or (name, len(args)) not in (("matmul", 2), ("bmm", 2), ("einsum", 3)):
        return None
    query, key = args[-2], args[-1]
    for each in (query, key):
        if not isinstance(each, Tensor) or isinstance(each, nn.Parameter):
            return None
    if not (query.is_floating_point() and 3 <= query.dim() == key.dim()):
        return None
    if name == "einsum":
        if not (parts := _subscripts(args[0], query.dim(), key.dim())):
            return None
        one, other, out = parts
        if out[-1] in one:
            query, key, one, other = key, query, other, one
        summed = "".join([letter for letter in one if letter not in out])
        wanted = out[:-1] + summed, out[:-2] + summed + out[-1]
        if (sorted(one), sorted(other)) != (sorted(wanted[0]), sorted(wanted[1])):
            return None
        query, key = _arranged(query, one, wanted[0]), _arranged(key, other, wanted[1])
    lead = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    shape = (*lead, query.shape[-2], key.shape[-1])
    return Attention(shape, result_type(query), query.device, query, key.mT, site=site)


@dataclass(frozen=True, eq=False)
class Attention(Expression):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    query: Tensor
    key: Tensor
    scale: float = 1.0
    bias: Tensor | None = None
    hidden: Tensor | None = None
    fill: float = -math.inf
    is_softmaxed: bool = False
    dropout: float = 0.0
    #: Where it stands: see `sdpa.Site`.
    site: Any = None

    def after(self, name: str, args: Any, kwargs: Any) -> Expression | Ending | None:
        if self.is_softmaxed and name in (*_PRODUCTS, "einsum"):
            return None if kwargs else self._ending(name, args)
        if name in ("mul", "add", "where") and len(args) > 1 and args[1] is self:
            args = [self, args[0], *args[2:]]
        elif name == "where" and len(args) == 3 and args[2] is self:
            name, args = "masked_fill", [self, args[0], args[1]]
        if not self.is_first_of(args):
            return None
        if (kind := self.cast(name, args, kwargs)) is not None:
            return replace(self, dtype=kind)
        if name in ("view", "reshape") and not kwargs:
            return self._regrouped(args[1] if isinstance(args[1], (tuple, list)) else args[1:])
        if not self.is_softmaxed:
            return self._before_softmax(name, args, kwargs)
        if name != "dropout" or argument(args, kwargs, 3, "inplace"):
            return None
        is_on = argument(args, kwargs, 2, "training", kwargs.get("train", True))
        rate = argument(args, kwargs, 1, "p", 0.5) if is_on else 0.0
        return None if rate and self.dropout else replace(self, dropout=rate or self.dropout)

    def _fits(self, other: Any) -> bool:
        if not isinstance(other, Tensor) or other.dim() > len(self.shape):
            return False
        return all(a in (1, b) for a, b in zip(other.shape[::-1], self.shape[::-1]))

    def _before_softmax(self, name: str, args: Any, kwargs: Any) -> Attention | None:
        if name == "softmax" and argument(args, kwargs, 1, "dim") in (-1, len(self.shape) - 1):
            return replace(self, is_softmaxed=True, dtype=kwargs.get("dtype") or self.dtype)
        if name in ("masked_fill", "where"):
            mask, fill = argument(args, kwargs, 1, "mask"), argument(args, kwargs, 2, "value")
            if not (self._fits(mask) and isinstance(fill, (int, float)) and fill <= _HIDDEN):
                return None
            mask = ~mask if name == "where" else mask
            if self.hidden is None:
                return replace(self, hidden=mask, fill=fill)
            return replace(self, hidden=self.hidden | mask) if fill == self.fill else None
        if kwargs or len(args) != 2:
            return None
        if name == "add" and self._fits(args[1]) and args[1].is_floating_point():
            return replace(self, bias=args[1] if self.bias is None else self.bias + args[1])
        return self._scaled(args[1], name == "div") if name in ("mul", "div") else None

    def _scaled(self, by: Any, divides: bool) -> Attention | None:
        if isinstance(by, (int, float)) and by > 0:
            factor = 1 / by if divides else by
            bias, fill = None if self.bias is None else self.bias * factor, self.fill * factor
            scaled = replace(self, scale=self.scale * factor, bias=bias, fill=fill)
            return scaled if fill <= _HIDDEN else None
        is_first = self.bias is None and self.hidden is None
        if is_first and self._fits(by) and (by.dim() == 0 or by.shape[-1] == 1):
            return replace(self, query=self.query / by if divides else self.query * by)
        return None

    def _regrouped(self, sizes: Any) -> Attention | None:
        """As between batches of heads and one list of them."""
        if len(sizes) < 3 or tuple(sizes[-2:]) != self.shape[-2:]:
            return None

        def moved(each: Any) -> Any:
            if each is None:
                return None
            rows, columns = each.shape[-2] if each.dim() > 1 else 1, each.shape[-1]
            return each.expand(*self.shape[:-2], rows, columns).reshape(*sizes[:-2], rows, columns)

        query, key = moved(self.query), moved(self.key)
        masks = {"bias": moved(self.bias), "hidden": moved(self.hidden)}
        return replace(
            self, shape=(*query.shape[:-1], key.shape[-2]), query=query, key=key, **masks
        )

    def _ending(self, name: str, args: Any) -> Ending | None:
        if len(args) != 2 + (name == "einsum"):
            return None
        is_first = args[-2] is self
        value = args[-1] if is_first else args[-2]
        if not (isinstance(value, Tensor) and value.dim() == len(self.shape)):
            return None
        if name != "einsum":
            return (lambda: self._attend(value)) if is_first else None
        if not (parts := _subscripts(args[0], value.dim(), value.dim())):
            return None
        mine, theirs, out = parts if is_first else (parts[1], parts[0], parts[2])
        width = "".join([letter for letter in theirs if letter not in mine])
        wanted, got = mine[:-2] + mine[-1] + width, mine[:-1] + width
        if (sorted(theirs), sorted(out)) != (sorted(wanted), sorted(got)):
            return None
        return lambda: _arranged(self._attend(_arranged(value, theirs, wanted)), got, out)

    def _has_one_mask_for_all(self) -> bool:
        masks = [each for each in (self.hidden, self.bias) if each is not None]
        return len(masks) == 1 and masks[0].numel() == self.shape[-1] ** 2

    def is_causal(self) -> bool:
        """It reads the masks, and so waits for a GPU."""
        if self.shape[-2] != self.shape[-1] or not self._has_one_mask_for_all():
            return False
        if len(self.shape) < 4 or self.shape[0] == 1:  # one row's padding may yet show in it
            return False
        later = torch.ones(self.shape[-2:], dtype=torch.bool, device=self.device).triu(1)
        if self.bias is None:
            return self.hidden is not None and bool((self.hidden == later).all())
        is_right = torch.where(later, self.bias <= _HIDDEN, self.bias == 0)
        return not self.bias.requires_grad and bool(is_right.all())

    def _attend(self, value: Tensor) -> Tensor:
        query, key, mask = self.query, self.key, self.bias
        if is_causal := self.site.causal_size == self.shape[-2:] and self._has_one_mask_for_all():
            mask = None
        elif (hidden := self.hidden) is not None:
            if self.fill > -math.inf:
                # By hand, a row that is all hidden attends evenly, and its scores get no gradient.
                is_blind = hidden.all(-1, keepdim=True)
                query, hidden = query * ~is_blind, hidden & ~is_blind
                mask = None if mask is None else mask * ~is_blind
            mask = ~hidden if mask is None else torch.where(hidden, -math.inf, mask)
        kind, extra = result_type(value), (None,) * (4 - len(self.shape))
        if mask is not None:
            if mask.is_floating_point():  # the lowest fp32 must not turn into minus infinity
                lowest = max(torch.finfo(kind).min, torch.finfo(mask.dtype).min)
                mask = torch.where(mask.isinf(), mask, mask.clamp(min=lowest)).to(kind)
            mask = mask[(None,) * (max(4, len(self.shape)) - mask.dim())]
        # The fused kernels take four dimensions.
        query, key, value = (each.to(kind)[extra] for each in (query, key, value))
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, self.dropout, is_causal, scale=self.scale
        )
        self.site.has_fused = True
        mixed = mixed[0] if extra else mixed
        return mixed if self.site.takes_any_layout else mixed.contiguous()
