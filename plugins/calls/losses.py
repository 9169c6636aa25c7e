"""Knows what torch's loss functions divide by, so that a mean can be taken part by part."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

_BY_CLASS = ("cross_entropy", "nll_loss")
#: Each row's loss depends only on that row's prediction and target.
_BY_VALUE = (
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
_CASTS, _GUARDS = ("float", "to"), ("clamp", "clamp_min")
_SIGNATURES = {
    name: inspect.signature(getattr(nn.functional, name)) for name in (*_BY_CLASS, *_BY_VALUE)
}


@dataclass
class LossCall:
    """A call of one of torch's loss functions that gives a sum or a mean."""

    name: str
    target: Tensor
    options: dict[str, Any]

    @classmethod
    def of(cls, name: str, args: Any, kwargs: Any) -> LossCall | None:
        if name not in _SIGNATURES:
            return None
        options = dict(_SIGNATURES[name].bind(*args, **kwargs).arguments)
        del options["input"]
        target = options.pop("target")
        # A weight for each value would have to be split along with the rows.
        unusual = ["size_average", "reduce", *(["weight"] if name in _BY_VALUE else [])]
        if any(options.get(key) is not None for key in unusual):
            return None
        is_reduced = options.setdefault("reduction", "mean") in ("mean", "sum")
        is_batched = isinstance(target, Tensor) and target.dim() and not target.requires_grad
        return cls(name, target, options) if is_reduced and is_batched else None

    def divisor(self) -> float:
        """Return what the sum of the losses is divided by: 1, or a count of tokens or values."""
        target = self.target
        if self.options["reduction"] == "sum":
            return 1.0
        if self.name in _BY_VALUE:
            return target.numel()
        if target.is_floating_point():  # these are class probabilities
            return target.numel() / target.shape[1]
        counted = target[target != self.options.get("ignore_index", -100)]
        weight = self.options.get("weight")
        return counted.numel() if weight is None else float(weight[counted].sum())

    def sum_over(self, predictions: Tensor, rows: slice) -> Any:
        function = getattr(nn.functional, self.name)
        return function(predictions, self.target[rows], **self.options | {"reduction": "sum"})


class MeanLosses(TorchFunctionMode):
    """Records the divisor of each mean loss that is computed inside it.

    Beside torch's own losses, it knows `values.mean()` and `total / mask.sum()`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._divisors: list[float] = []
        #: For each sum that may serve as a count: its value before any guard against zero.
        self._counts = WeakTensorKeyDictionary()
        #: For each mean that was written out: its divisor.
        self._means = WeakTensorKeyDictionary()

    def divisor(self, outputs: list[Any]) -> float:
        """Return the divisor of torch's one mean loss, or else of the outputs that are means.

        It is 0 if there is none, or if it is not the same for all.
        """
        if self._divisors:
            return self._divisors[0] if len(self._divisors) == 1 else 0.0
        scalars = [each for each in outputs if isinstance(each, Tensor) and not each.dim()]
        sizes = {float(self._means.get(scalar, 0)) for scalar in scalars}
        return sizes.pop() if len(sizes) == 1 else 0.0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        loss = LossCall.of(name, args, kwargs or {})
        if loss and loss.options["reduction"] == "mean":
            self._divisors.append(loss.divisor())
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and args and isinstance(args[0], Tensor) and not result.dim():
            self._note_scalar(name, result, *args[:2])
        return result

    def _note_scalar(self, name: str, result: Tensor, first: Tensor, second: Any = None) -> None:
        count, mean = self._counts.get(first), self._means.get(first)
        is_guard = name in _GUARDS or (
            name == "add" and isinstance(second, float) and second < 1e-4
        )
        if name in ("sum", "count_nonzero") and not result.requires_grad:
            self._counts[result] = result.clone()
        elif name == "mean":
            self._means[result] = first.numel()
        elif name == "div" and isinstance(second, Tensor) and second in self._counts:
            self._means[result] = self._counts[second]
        elif count is not None and (is_guard or name in _CASTS):
            self._counts[result] = count
        elif mean is not None and name in (*_CASTS, "neg"):
            self._means[result] = mean
        elif result is first:  # it was changed in place
            self._counts.pop(result, None)
            self._means.pop(result, None)
