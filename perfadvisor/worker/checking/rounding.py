"""Gives a control run the rounding that a 16-bit run has inside its forward and backward passes.

Perturbed weights change every token alike, so a sum that nearly cancels still cancels. With rounded
activations it does not. Attention's backward pass subtracts a sum over its rounded output. Where
tokens are much alike, as deep in BERT, that error is large compared with the gradients of the
queries and keys.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from perfadvisor.worker import torch_compat

#: The operators that autocast runs in 16 bits, and those of their backward passes.
_LOWERED = re.compile(r"::(b?mm|addmm|baddbmm|convolution)|scaled_dot_product|rnn")
_FP32_BITS = 24
#: The index of the weight among the arguments of a layer norm's backward operator.
_WEIGHT_INDEX = 5


def round_in_place(tensor: torch.Tensor, bits: int) -> None:
    """Round to `bits` significant bits. The range stays that of fp32, as under loss scaling."""
    lost = _FP32_BITS - bits
    tensor.view(torch.int32).add_(1 << lost - 1).bitwise_and_(-1 << lost)


def _summed_in_16_bits(op: Any, args: Any, bits: int) -> list[torch.Tensor | None]:
    """Return a layer norm's weight and bias gradients, summed in 16 bits as a CPU would."""
    dtype = torch.bfloat16 if bits <= 8 else torch.float16
    grad_output, inputs, *rest = args
    scale = float(grad_output.abs().max()) or 1.0
    _, *sums = op((grad_output / scale).to(dtype), inputs.to(dtype), *rest)
    return [None if tensor is None else tensor.float() * scale for tensor in sums]


class Rounding(torch_compat.DispatchMode):
    def __init__(self, bits: int, is_in_a_pass: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._bits, self._is_in_a_pass = bits, is_in_a_pass

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(torch_compat.is_distributed_type, types)):
            return NotImplemented  # DTensor then dispatches again, on this rank's local shards
        result = op(*args, **(kwargs or {}))
        name = op.name()
        is_layer_norm = (
            name == "aten::native_layer_norm_backward" and args[_WEIGHT_INDEX] is not None
        )
        if is_layer_norm and args[0].is_cpu and args[0].dtype == torch.float32:
            return result[0], *_summed_in_16_bits(op, args, self._bits)
        if _LOWERED.search(name) and self._is_in_a_pass():
            outputs = torch_compat.tree_leaves(result)
            # A forward operator's extra outputs, such as a log-sum-exp, stay in fp32.
            for tensor in outputs if "backward" in name else outputs[:1]:
                is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
                if is_dense and tensor.dtype == torch.float32:
                    round_in_place(tensor, self._bits)
        return result
