"""Lets a real run continue when the script's `.view()` fails on a channels-last tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from perfadvisor import Training
from perfadvisor.toolkit import compiled_call


def _make_contiguous(training: Training, viewed: Tensor) -> None:
    """Make the kernels, their gradients and their optimizer state contiguous again.

    `viewed` may be an alias of one of them, and then stays one.
    """
    kernels = [
        weight for model in training.models for weight in model.parameters() if weight.dim() == 4
    ]
    for kernel in kernels:
        states = [
            optimizer.state[kernel]
            for optimizer in training.optimizers
            if kernel in optimizer.state
        ]
        for tensor in (kernel, kernel.grad, *(v for state in states for v in state.values())):
            if isinstance(tensor, Tensor) and tensor.shape == kernel.shape:
                is_alias = viewed.is_set_to(tensor)
                tensor.data = tensor.data.contiguous()
                if is_alias:
                    viewed.data = tensor.data


def catch_failing_views(training: Training, name: str) -> None:
    """Patch `Tensor.view`, so that a failure makes the optimization `name` fall back."""
    view: Callable[..., Tensor] = Tensor.view

    def view_or_fall_back(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return view(tensor, *args, **kwargs)
        except RuntimeError as error:
            is_real = type(tensor) in (Tensor, nn.Parameter)  # not a compiler's fake tensor
            if not (is_real and "view size is not compatible" in str(error)):
                raise
        training.step_aside(name, "the script calls .view() on a channels-last tensor")
        # Compiled code and DDP's buckets depend on the layouts, so with them it views a copy.
        if tensor.grad_fn and (training.replicas or any(map(compiled_call, training.models))):
            return view(tensor.contiguous(), *args, **kwargs)
        with torch.no_grad():
            _make_contiguous(training, tensor)
            # The tensor itself is changed, so that writes through the view reach it.
            tensor.data = tensor.data.contiguous()
        return view(tensor, *args, **kwargs)

    Tensor.view = view_or_fall_back  # type: ignore[method-assign,assignment]
