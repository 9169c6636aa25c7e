"""Keeps one known rounding error of torch's out of the numerics check, while it is small.

On a CPU, the channels-last batch norm adds up its statistics in one long fp32 sum. Its outputs are
then off by about 1e-4, where the plain layout's are off by 1e-7, and a deep network turns that into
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

#: One rounding error of TF32, which a GPU's convolutions have by default. A larger one stays in.
HARMLESS_ERROR = 2.0**-11


def _has_the_long_sum(values: Tensor, is_training: bool) -> bool:
    is_channels_last = values.dim() == 4 and not values.is_contiguous()
    is_channels_last = is_channels_last and values.is_contiguous(memory_format=torch.channels_last)
    return is_training and is_channels_last and values.is_cpu and values.dtype == torch.float32


@contextlib.contextmanager
def accurate_batch_norm() -> Iterator[None]:
    kernel = torch.batch_norm

    @torch.no_grad()
    def error(values: Tensor, *options: Any) -> float:
        both = (values, values.contiguous())
        own, plain = (kernel(each, None, None, None, None, *options) for each in both)
        return float((own - plain).norm() / plain.norm())

    def batch_norm(values: Tensor, *arguments: Any) -> Tensor:
        options = arguments[4:]  # after the weight, the bias and the running statistics
        if _has_the_long_sum(values, options[0]) and error(values, *options) < HARMLESS_ERROR:
            output = kernel(values.contiguous(), *arguments)
            return output.contiguous(memory_format=torch.channels_last)
        return kernel(values, *arguments)

    # Compiled code has its own batch norm, and would compile again.
    with contextlib.nullcontext() if has_compiled() else mock.patch("torch.batch_norm", batch_norm):
        yield
