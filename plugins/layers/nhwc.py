"""Store weights and inputs as channels-last, so that convolutions need not convert them."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl
from perfadvisor.toolkit import has_shards, is_compiled, sharding_of

from .view_fallback import catch_failing_views


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="nhwc",
        summary="channels-last memory format for weights and inputs",
        aliases=("channels_last",),
        hurts="A .view() after a convolution must become .reshape(). Weights need .contiguous() "
        "before safetensors can save them.",
        patch=(Edit("model", "{model}.to(memory_format=torch.channels_last)"),),
        remedies={"view size is not compatible": "write .reshape(...) instead of .view(...)"},
        saves={"forward": 0.25, "backward": 0.25},
        own_options=("channels_last=true", "memory_format=channels_last|nhwc"),
        order=20,
    )


def _kernels(models: list[torch.nn.Module]) -> list[torch.nn.Parameter]:
    return [weight for model in models for weight in model.parameters() if weight.dim() == 4]


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not _kernels(training.models):
        return "the model has no 2-D convolutions"
    if has_shards(training):
        return "sharding splits the weights into rows, so they must stay contiguous"
    return None


@hookimpl
def perfadvisor_setup(training: Training) -> None:
    if training.is_real_run:
        catch_failing_views(training, "nhwc")
    # safetensors refuses a channels-last tensor, which would cost a script its checkpoint.
    if training.host == "script" and importlib.util.find_spec("safetensors"):
        saving = importlib.import_module("safetensors.torch")
        # The inner function is patched, because the script has already imported the outer ones by
        # name.
        for name in ("_flatten", "_flatten_as_ptr"):
            if (flatten := getattr(saving, name, None)) and not isinstance(flatten, partial):
                setattr(saving, name, partial(_flatten_contiguous, flatten))


def _flatten_contiguous(flatten: Any, tensors: dict[str, torch.Tensor], *args: Any) -> Any:
    return flatten({k: t.contiguous() if t.dim() == 4 else t for k, t in tensors.items()}, *args)


@hookimpl
def perfadvisor_model(model: torch.nn.Module) -> None:
    if sharding_of([model]):
        return
    # `model.to()` would raise an error if the model also has 3-D convolutions.
    for kernel in _kernels([model]):
        kernel.data = kernel.data.to(memory_format=torch.channels_last)
        if kernel.grad is not None:
            kernel.grad = kernel.grad.to(memory_format=torch.channels_last)


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None] | None:
    # DDP's buckets and a compiled model's CUDA graphs hold on to the weights as they were.
    if training.replicas or is_compiled(training):
        return None
    layouts = [(kernel, kernel.stride()) for kernel in _kernels(training.models)]

    def restore() -> None:
        for kernel, strides in layouts:
            kernel.data = kernel.data.new_empty_strided(kernel.shape, strides).copy_(kernel.data)
            if kernel.grad is not None:
                kernel.grad = torch.empty_like(kernel).copy_(kernel.grad)

    return restore


@hookimpl
def perfadvisor_input(tensor: torch.Tensor, training: Training) -> torch.Tensor | None:
    if tensor.dim() != 4 or "nhwc" in training.stepped_aside:
        return None
    return tensor.contiguous(memory_format=torch.channels_last)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool | None:
    # A 1×1 or one-channel kernel is in both formats at once, and proves nothing.
    unambiguous = [
        k for k in _kernels(training.models) if k.shape[1] > 1 and k.shape[2:].numel() > 1
    ]
    if not unambiguous:
        return None
    return all(kernel.is_contiguous(memory_format=torch.channels_last) for kernel in unambiguous)
