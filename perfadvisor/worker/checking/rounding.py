"""Gives a control the rounding that a 16-bit run has inside its passes.

Disturbed weights change every token alike, so a sum that nearly cancels still does. Rounded
activations do not. Attention's backward pass subtracts a sum over its rounded output, and where
tokens are much alike, as deep in BERT, that error is large beside the queries' and keys' gradients.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from perfadvisor.worker import torch_compat

#: The operators that autocast runs in 16 bits, with those of their backward passes.
_LOWERED = re.compile(r"::(b?mm|addmm|baddbmm|convolution)|scaled_dot_product|rnn")
_FP32_BITS = 24
#: Its place among the arguments of a layer norm's backward pass.
_WEIGHT = 5


def round_in_place(tensor: torch.Tensor, bits: int) -> None:
    """To so many significant bits. The range stays fp32's, as under loss scaling."""
    lost = _FP32_BITS - bits
    tensor.view(torch.int32).add_(1 << lost - 1).bitwise_and_(-1 << lost)


def _summed_in_16_bits(op: Any, args: Any, bits: int) -> list[torch.Tensor | None]:
    """A layer norm's own gradients, as a CPU has them: it adds up the rows in the input's type."""
    kind = torch.bfloat16 if bits <= 8 else torch.float16
    arriving, given, *rest = args
    scale = float(arriving.abs().max()) or 1.0
    _, *sums = op((arriving / scale).to(kind), given.to(kind), *rest)
    return [None if each is None else each.float() * scale for each in sums]


class Rounding(torch_compat.DispatchMode):
    def __init__(self, bits: int, is_in_a_pass: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._bits, self._is_in_a_pass = bits, is_in_a_pass

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(torch_compat.is_distributed_type, types)):
            return NotImplemented  # and it comes again, on this rank's own parts
        result = op(*args, **(kwargs or {}))
        name = op.name()
        is_layer_norms = name == "aten::native_layer_norm_backward" and args[_WEIGHT] is not None
        if is_layer_norms and args[0].is_cpu and args[0].dtype == torch.float32:
            return result[0], *_summed_in_16_bits(op, args, self._bits)
        if _LOWERED.search(name) and self._is_in_a_pass():
            made = torch_compat.tree_leaves(result)
            # What a forward pass gives beside its output, such as a log-sum-exp, stays in fp32.
            for each in made if "backward" in name else made[:1]:
                is_plain = isinstance(each, torch.Tensor) and each.layout == torch.strided
                if is_plain and each.dtype == torch.float32:
                    round_in_place(each, self._bits)
        return result
