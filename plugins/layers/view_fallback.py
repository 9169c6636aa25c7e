"""Lets a real run go on when the script views a tensor that channels-last has made unviewable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from perfadvisor import Training
from perfadvisor.toolkit import compiled_call


def _lay_out_plainly(training: Training, viewed: Tensor) -> None:
    """The kernels, and all that must have their layout. `viewed` may be an alias of one."""
    kernels = [each for model in training.models for each in model.parameters() if each.dim() == 4]
    for kernel in kernels:
        states = [each.state[kernel] for each in training.optimizers if kernel in each.state]
        for tensor in (kernel, kernel.grad, *(v for state in states for v in state.values())):
            if isinstance(tensor, Tensor) and tensor.shape == kernel.shape:
                is_alias = viewed.is_set_to(tensor)
                tensor.data = tensor.data.contiguous()
                if is_alias:
                    viewed.data = tensor.data


def catch_failing_views(training: Training, name: str) -> None:
    view: Callable[..., Tensor] = Tensor.view

    def view_or_fall_back(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return view(tensor, *args, **kwargs)
        except RuntimeError as error:
            is_real = type(tensor) in (Tensor, nn.Parameter)  # and no compiler's stand-in
            if not (is_real and "view size is not compatible" in str(error)):
                raise
        training.step_aside(name, "the script calls .view() on a channels-last tensor")
        # A compiled pass and DDP's buckets hold on to the layouts, so for them it takes a copy.
        if tensor.grad_fn and (training.replicas or any(map(compiled_call, training.models))):
            return view(tensor.contiguous(), *args, **kwargs)
        with torch.no_grad():
            _lay_out_plainly(training, tensor)
            # The tensor itself, so that what is written through the view reaches it.
            tensor.data = tensor.data.contiguous()
        return view(tensor, *args, **kwargs)

    Tensor.view = view_or_fall_back  # type: ignore[method-assign,assignment]
