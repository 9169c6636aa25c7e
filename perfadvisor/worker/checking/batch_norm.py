"""Keeps one known rounding error of torch out of the numerics check, as long as it is small.

On a CPU, the channels-last batch norm adds up its statistics in one long fp32 sum. Its outputs are
then off by about 1e-4, against 1e-7 in the contiguous layout, and a deep network turns that into
several percent of its gradients. The mathematics is the same: in fp64 the two layouts agree.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from perfadvisor.worker.torch_compat import has_compiled

#: One rounding error of TF32, which GPU convolutions use by default. A larger error is not hidden.
HARMLESS_ERROR = 2.0**-11


def _uses_long_sum(values: Tensor, is_training: bool) -> bool:
    is_channels_last = values.dim() == 4 and not values.is_contiguous()
    is_channels_last = is_channels_last and values.is_contiguous(memory_format=torch.channels_last)
    return is_training and is_channels_last and values.is_cpu and values.dtype == torch.float32


@contextlib.contextmanager
def accurate_batch_norm() -> Iterator[None]:
    kernel = torch.batch_norm

    @torch.no_grad()
    def error(values: Tensor, *options: Any) -> float:
        both = (values, values.contiguous())
        actual, accurate = (kernel(layout, None, None, None, None, *options) for layout in both)
        return float((actual - accurate).norm() / accurate.norm())

    def batch_norm(values: Tensor, *arguments: Any) -> Tensor:
        options = arguments[4:]  # after the weight, the bias and the running statistics
        if _uses_long_sum(values, options[0]) and error(values, *options) < HARMLESS_ERROR:
            output = kernel(values.contiguous(), *arguments)
            return output.contiguous(memory_format=torch.channels_last)
        return kernel(values, *arguments)

    # Compiled code has its own batch norm, and the patch would make it recompile.
    with contextlib.nullcontext() if has_compiled() else mock.patch("torch.batch_norm", batch_norm):
        yield
