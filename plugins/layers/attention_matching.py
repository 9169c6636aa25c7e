"""Recognises handwritten attention for `sdpa`, from its first matrix product to its second."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from perfadvisor.toolkit.deferred import Ending, Expression, argument, result_type, unpacked

#: A score at or below this gets no weight from the softmax, in any precision.
_MASKED_SCORE = -1000.0
_PRODUCTS = ("matmul", "bmm")


def _subscripts(equation: str, first: int, second: int) -> list[str] | None:
    """Return an einsum's two operand subscripts and its result's, or None if it is unusual.

    `first` and `second` are the operands' numbers of dimensions.
    """
    parts = equation.replace(" ", "").replace("->", ",").split(",")
    if "->" not in equation or len(parts) != 3:
        return None
    parts = [part.replace("...", "0123456"[: first - len(parts[0]) + 3]) for part in parts]
    is_simple = all(len(set(part)) == len(part) == first == second for part in parts)
    return parts if is_simple else None


def _permuted(tensor: Tensor, has: str, wanted: str) -> Tensor:
    """Permute a tensor from the subscripts that it `has` to the `wanted` ones."""
    return tensor.permute([has.index(letter) for letter in wanted])


def scores_of(name: str, args: Any, kwargs: Any, site: Any = None) -> Attention | None:
    """Return an `Attention` if this call could be the product of queries and keys, else None."""
    args = unpacked(name, args)
    if kwargs or (name, len(args)) not in (("matmul", 2), ("bmm", 2), ("einsum", 3)):
        return None
    query, key = args[-2], args[-1]
    for operand in (query, key):
        if not isinstance(operand, Tensor) or isinstance(operand, nn.Parameter):
            return None
    if not (query.is_floating_point() and 3 <= query.dim() == key.dim()):
        return None
    if name == "einsum":
        if not (parts := _subscripts(args[0], query.dim(), key.dim())):
            return None
        query_dims, key_dims, output_dims = parts
        if output_dims[-1] in query_dims:
            query, key, query_dims, key_dims = key, query, key_dims, query_dims
        summed = "".join([letter for letter in query_dims if letter not in output_dims])
        wanted = output_dims[:-1] + summed, output_dims[:-2] + summed + output_dims[-1]
        if (sorted(query_dims), sorted(key_dims)) != (sorted(wanted[0]), sorted(wanted[1])):
            return None
        query, key = _permuted(query, query_dims, wanted[0]), _permuted(key, key_dims, wanted[1])
    batch_shape = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    shape = (*batch_shape, query.shape[-2], key.shape[-1])
    return Attention(shape, result_type(query), query.device, query, key.mT, site=site)


@dataclass(frozen=True, eq=False)
class Attention(Expression):
    """Attention scores that are not computed yet, with what has been applied to them so far."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    query: Tensor
    key: Tensor
    scale: float = 1.0
    bias: Tensor | None = None
    #: This is True where `masked_fill` replaces a score by `fill`.
    masked: Tensor | None = None
    fill: float = -math.inf
    is_softmaxed: bool = False
    dropout: float = 0.0
    #: The `sdpa.AttentionSite` of the module that computes it.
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
        if (dtype := self.cast(name, args, kwargs)) is not None:
            return replace(self, dtype=dtype)
        if name in ("view", "reshape") and not kwargs:
            return self._regrouped(args[1] if isinstance(args[1], (tuple, list)) else args[1:])
        if not self.is_softmaxed:
            return self._before_softmax(name, args, kwargs)
        if name != "dropout" or argument(args, kwargs, 3, "inplace"):
            return None
        is_on = argument(args, kwargs, 2, "training", kwargs.get("train", True))
        rate = argument(args, kwargs, 1, "p", 0.5) if is_on else 0.0
        return None if rate and self.dropout else replace(self, dropout=rate or self.dropout)

    def _broadcasts(self, other: Any) -> bool:
        """Whether `other` is a tensor that broadcasts to the scores' shape."""
        if not isinstance(other, Tensor) or other.dim() > len(self.shape):
            return False
        return all(a in (1, b) for a, b in zip(other.shape[::-1], self.shape[::-1]))

    def _before_softmax(self, name: str, args: Any, kwargs: Any) -> Attention | None:
        if name == "softmax" and argument(args, kwargs, 1, "dim") in (-1, len(self.shape) - 1):
            return replace(self, is_softmaxed=True, dtype=kwargs.get("dtype") or self.dtype)
        if name in ("masked_fill", "where"):
            mask, fill = argument(args, kwargs, 1, "mask"), argument(args, kwargs, 2, "value")
            if not (
                self._broadcasts(mask) and isinstance(fill, (int, float)) and fill <= _MASKED_SCORE
            ):
                return None
            mask = ~mask if name == "where" else mask
            if self.masked is None:
                return replace(self, masked=mask, fill=fill)
            return replace(self, masked=self.masked | mask) if fill == self.fill else None
        if kwargs or len(args) != 2:
            return None
        if name == "add" and self._broadcasts(args[1]) and args[1].is_floating_point():
            return replace(self, bias=args[1] if self.bias is None else self.bias + args[1])
        return self._scaled(args[1], name == "div") if name in ("mul", "div") else None

    def _scaled(self, by: Any, divides: bool) -> Attention | None:
        if isinstance(by, (int, float)) and by > 0:
            factor = 1 / by if divides else by
            bias, fill = None if self.bias is None else self.bias * factor, self.fill * factor
            scaled = replace(self, scale=self.scale * factor, bias=bias, fill=fill)
            return scaled if fill <= _MASKED_SCORE else None
        is_unmasked = self.bias is None and self.masked is None
        if is_unmasked and self._broadcasts(by) and (by.dim() == 0 or by.shape[-1] == 1):
            return replace(self, query=self.query / by if divides else self.query * by)
        return None

    def _regrouped(self, sizes: Any) -> Attention | None:
        """Follow a reshape of the leading dimensions, as from (batch, heads) to (batch * heads)."""
        if len(sizes) < 3 or tuple(sizes[-2:]) != self.shape[-2:]:
            return None

        def reshaped(tensor: Any) -> Any:
            if tensor is None:
                return None
            rows, columns = tensor.shape[-2] if tensor.dim() > 1 else 1, tensor.shape[-1]
            return tensor.expand(*self.shape[:-2], rows, columns).reshape(
                *sizes[:-2], rows, columns
            )

        query, key = reshaped(self.query), reshaped(self.key)
        masks = {"bias": reshaped(self.bias), "masked": reshaped(self.masked)}
        return replace(
            self, shape=(*query.shape[:-1], key.shape[-2]), query=query, key=key, **masks
        )

    def _ending(self, name: str, args: Any) -> Ending | None:
        """If this call multiplies the weights by the values, return the fused computation."""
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
        weight_dims, value_dims, output_dims = parts if is_first else (parts[1], parts[0], parts[2])
        feature_dim = "".join([letter for letter in value_dims if letter not in weight_dims])
        wanted = weight_dims[:-2] + weight_dims[-1] + feature_dim
        result_dims = weight_dims[:-1] + feature_dim
        if (sorted(value_dims), sorted(output_dims)) != (sorted(wanted), sorted(result_dims)):
            return None
        return lambda: _permuted(
            self._attend(_permuted(value, value_dims, wanted)), result_dims, output_dims
        )

    def _has_one_mask_for_all(self) -> bool:
        masks = [mask for mask in (self.masked, self.bias) if mask is not None]
        return len(masks) == 1 and masks[0].numel() == self.shape[-1] ** 2

    def summary(self) -> tuple[int, ...] | None:
        """Return the size of the mask, if it is the causal one."""
        return self.shape[-2:] if self.is_causal() else None

    def is_causal(self) -> bool:
        """Whether the mask is exactly the causal one. Reading it makes the host wait for a GPU."""
        if self.shape[-2] != self.shape[-1] or not self._has_one_mask_for_all():
            return False
        # With a single row, the mask may include that row's padding in a later batch.
        if len(self.shape) < 4 or self.shape[0] == 1:
            return False
        future = torch.ones(self.shape[-2:], dtype=torch.bool, device=self.device).triu(1)
        if self.bias is None:
            return self.masked is not None and bool((self.masked == future).all())
        matches = torch.where(future, self.bias <= _MASKED_SCORE, self.bias == 0)
        return not self.bias.requires_grad and bool(matches.all())

    def _attend(self, value: Tensor) -> Tensor:
        query, key, mask = self.query, self.key, self.bias
        if is_causal := self.site.causal_size == self.shape[-2:] and self._has_one_mask_for_all():
            mask = None
        elif (masked := self.masked) is not None:
            if self.fill > -math.inf:
                # In handwritten attention, a fully masked row attends evenly to all keys, and its
                # scores get no gradient.
                is_row_masked = masked.all(-1, keepdim=True)
                query, masked = query * ~is_row_masked, masked & ~is_row_masked
                mask = None if mask is None else mask * ~is_row_masked
            mask = ~masked if mask is None else torch.where(masked, -math.inf, mask)
        dtype = result_type(value)
        new_axes = (None,) * (4 - len(self.shape))
        if mask is not None:
            if mask.is_floating_point():  # the lowest fp32 value must not be cast to minus infinity
                lowest = max(torch.finfo(dtype).min, torch.finfo(mask.dtype).min)
                mask = torch.where(mask.isinf(), mask, mask.clamp(min=lowest)).to(dtype)
            mask = mask[(None,) * (max(4, len(self.shape)) - mask.dim())]
        # The fused kernels take four dimensions.
        query, key, value = (tensor.to(dtype)[new_axes] for tensor in (query, key, value))
        output = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, self.dropout, is_causal, scale=self.scale
        )
        self.site.has_fused = True
        output = output[0] if new_axes else output
        return output if self.site.takes_any_layout else output.contiguous()
