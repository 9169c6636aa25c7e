"""Compute 3×3 convolutions by Winograd's algorithm, with a quarter to half the multiplications.

cuDNN has this algorithm, but oneDNN does not use it for training. Each transform is a small matrix
product, so autograd gives the backward pass the same saving.
"""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from perfadvisor import Optimization, Training, hookimpl

#: The interpolation points, besides infinity, for tiles of 2 and 4 outputs. They keep fp32's
#: accuracy.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
#: With fewer channels or larger images, the transforms cost more than they save.
MIN_CHANNELS, MAX_SIDE = 64, 32
#: Transforming the weights pays off only if the batch has at least this many tiles.
MIN_TILES = 128
_convolved: WeakSet[nn.Module] = WeakSet()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="winograd",
        summary="Winograd's algorithm for 3×3 convolutions of small images, on a CPU",
        requires=("nhwc",),
        conflicts=("compile",),
        hurts="Its rounding error is about three times that of a direct convolution, and it keeps "
        "more activations in memory.",
        edit="transform tiles and weights, multiply them with torch.bmm, and transform back",
        saves={"forward": 0.06, "backward": 0.06},
        order=26,
        default_for=(),
    )


def _powers(tile: int, count: int) -> torch.Tensor:
    rows = [[point**power for power in range(count)] for point in _POINTS[tile]]
    return torch.tensor([*rows, [0] * (count - 1) + [1]], dtype=torch.float64)


@cache
def _transforms(tile: int, side: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the matrices that transform the kernel, the input and the output.

    The last two act along one side of the image, on all its tiles at once, and include the padding.
    """
    span, tiles = tile + 2, math.ceil(side / tile)
    with torch.inference_mode(False):
        into = torch.zeros(span, tiles, tiles * tile + 2, dtype=torch.float64)
        out_of = torch.zeros(tiles * tile, span, tiles, dtype=torch.float64)
        for index, first in enumerate(range(0, side, tile)):
            into[:, index, first : first + span] = _powers(tile, span).inverse().T
            out_of[first : first + tile, :, index] = _powers(tile, tile).T
        kernel = torch.kron(_powers(tile, 3), _powers(tile, 3))
        into, out_of = into[..., 1 : side + 1].flatten(0, 1), out_of[:side].flatten(1)
        return kernel.float(), into.float(), out_of.float()


def _along(matrix: torch.Tensor, values: torch.Tensor, count: int) -> torch.Tensor:
    return torch.bmm(matrix.expand(count, -1, -1), values.reshape(count, matrix.shape[1], -1))


def convolve(images: torch.Tensor, weight: torch.Tensor, tile: int) -> torch.Tensor:
    count, channels, side, _ = images.shape
    kernel, into, out_of = _transforms(tile, side)
    span, tiles = tile + 2, math.ceil(side / tile)
    weights = (kernel @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(span**2, -1, channels)
    values = _along(into, _along(into, images.permute(0, 2, 3, 1), count), count * span * tiles)
    values = values.view(count, span, tiles, span, tiles, -1).permute(1, 3, 0, 2, 4, 5)
    products = torch.bmm(values.reshape(span**2, -1, channels), weights.mT)
    products = products.view(span, span, count, tiles, tiles, -1).permute(2, 0, 3, 1, 4, 5)
    output = _along(out_of, _along(out_of, products, count * span * tiles), count)
    return output.view(count, side, side, -1).permute(0, 3, 1, 2)


def _forward(layer: nn.Conv2d, original: Any, images: torch.Tensor) -> Any:
    side = images.shape[-1]
    is_supported = images.is_cpu and images.dtype == torch.float32 and images.dim() == 4
    if (
        is_supported
        and images.shape[2] == side <= MAX_SIDE
        and not torch.is_autocast_enabled("cpu")
    ):
        for tile in (4, 2):
            if len(images) * (side // tile) ** 2 >= MIN_TILES:
                _convolved.add(layer)
                output = convolve(images, layer.weight, tile)
                return output if layer.bias is None else output + layer.bias.view(-1, 1, 1)
    return original(images)


def _eligible_layers(models: list[nn.Module]) -> list[nn.Conv2d]:
    return [
        layer
        for model in models
        for layer in model.modules()
        if type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.groups, layer.padding_mode) == ((3, 3), 1, "zeros")
        and layer.stride == layer.padding == layer.dilation == (1, 1)
        and min(layer.in_channels, layer.out_channels) >= MIN_CHANNELS
    ]


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.device.type != "cpu":
        return "on a GPU, cuDNN does this already"
    if training.models and not _eligible_layers(training.models):
        return f"the model has no plain 3×3 convolution of {MIN_CHANNELS} channels or more"
    return None


@hookimpl
def perfadvisor_model(model: nn.Module) -> None:
    for layer in _eligible_layers([model]):
        layer.forward = partial(_forward, layer, layer.forward)  # type: ignore[method-assign]


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return any(layer in _convolved for layer in _eligible_layers(training.models))
