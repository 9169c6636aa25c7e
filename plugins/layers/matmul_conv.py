"""Compute 1×1 convolutions, and wide 3×3 ones on tiny images, as plain matrix products.

In channels-last, an image is already a matrix of pixels by channels. oneDNN's convolution repacks
the weights in every call, which costs most where there are many weights and few pixels.
"""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch import nn

from perfadvisor import Optimization, Training, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="matmul_conv",
        summary="1×1 convolutions as matrix products, on a CPU",
        requires=("nhwc",),
        hurts="It is slower on a processor for which oneDNN is better tuned than the BLAS library.",
        edit="F.linear(x.permute(0, 2, 3, 1), conv.weight.flatten(1)).permute(0, 3, 1, 2)",
        saves={"forward": 0.05, "backward": 0.1},
        order=25,
        default_for=(),
    )


def _eligible_layers(models: list[nn.Module], kernel_size: int) -> list[nn.Conv2d]:
    """Return the ungrouped, undilated convolutions with this kernel size and "same" padding."""
    wanted = (kernel_size, kernel_size), (kernel_size // 2, kernel_size // 2), (1, 1), 1, "zeros"
    layers = (layer for model in models for layer in model.modules() if type(layer) is nn.Conv2d)
    settings_of = operator.attrgetter(
        "kernel_size", "padding", "dilation", "groups", "padding_mode"
    )
    return [layer for layer in layers if settings_of(layer) == wanted]


def _one_by_one(layer: nn.Conv2d, images: torch.Tensor) -> torch.Tensor:
    pixels = images.movedim(-3, -1)[..., :: layer.stride[0], :: layer.stride[1], :].contiguous()
    return nn.functional.linear(pixels, layer.weight.flatten(1), layer.bias).movedim(-1, -3)


def _three_by_three(layer: nn.Conv2d, original: Any, images: torch.Tensor) -> Any:
    (down, across), (height, width) = layer.stride, images.shape[-2:]
    # Nine copies of the pixels are worth it only while they are small beside the weights.
    if 2 * images.numel() // (layer.in_channels * down * across) > layer.out_channels:
        return original(images)
    padded = nn.functional.pad(images.movedim(-3, -1), (0, 0, 1, 1, 1, 1))
    shifted = [
        padded[..., y : y + height : down, x : x + width : across, :]
        for y in range(3)
        for x in range(3)
    ]
    weights = layer.weight.movedim(1, -1).flatten(1)
    return nn.functional.linear(torch.cat(shifted, -1), weights, layer.bias).movedim(-1, -3)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.device.type != "cpu":
        return "on a GPU, cuDNN does this already"
    if training.models and not _eligible_layers(training.models, 1):
        return "the model has no 1×1 convolutions"
    return None


@hookimpl
def perfadvisor_model(model: nn.Module) -> None:
    for layer in _eligible_layers([model], 1):
        layer.forward = partial(_one_by_one, layer)  # type: ignore[method-assign]
    for layer in _eligible_layers([model], 3):
        layer.forward = partial(_three_by_three, layer, layer.forward)  # type: ignore[method-assign]


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    forwards = [vars(layer).get("forward") for layer in _eligible_layers(training.models, 1)]
    return bool(forwards) and all(
        getattr(forward, "func", None) is _one_by_one for forward in forwards
    )
