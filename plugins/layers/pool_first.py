"""Where batch norm, ReLU and max-pool follow each other, do the pooling first.

With a positive scale, batch norm and ReLU keep the order of values, so the same pixel wins either
way. Only the statistics need every pixel; the rest of the work shrinks by the pooling's area.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

from perfadvisor import Optimization, Training, hookimpl, toolkit

_PATTERN = [nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d]


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="pool_first",
        summary="max-pool before batch norm and ReLU, on a CPU",
        requires=("nhwc",),
        conflicts=("compile", "activation_checkpointing"),
        hurts="Layers that have hooks run unchanged, so they gain nothing.",
        edit="take batch norm's statistics, then max-pool, then normalise and ReLU what is left",
        saves={"forward": 0.2, "backward": 0.25},
        order=27,
        default_for=(),
    )


def _rows(images: torch.Tensor) -> torch.Tensor:
    """Flatten to whole rows of pixels, since a loop over a few channels is mostly overhead."""
    return images.permute(0, 2, 3, 1).flatten(0, 1).flatten(1)


def _images(rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    count, channels, height, width = shape
    return rows.view(count, height, width, channels).permute(0, 3, 1, 2)


class _NormReluPool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Any, scale: Any, shift: Any, norm: Any, pool: Any) -> Any:
        norm.num_batches_tracked.add_(1)
        running = norm.running_mean, norm.running_var, norm.momentum
        mean, variance = torch.batch_norm_update_stats(images, *running)
        inverse_std = (variance + norm.eps).rsqrt()
        window = pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode
        pooled, max_indices = nn.functional.max_pool2d_with_indices(images, *window)
        width = pooled.shape[3]
        centred = _rows(pooled).sub_(mean.repeat(width))
        output = torch.addcmul(
            shift.repeat(width), centred, (scale * inverse_std).repeat(width)
        ).relu_()
        output = _images(output, pooled.shape)
        context.save_for_backward(images, scale, mean, inverse_std, centred, max_indices, output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Any) -> Any:
        images, scale, mean, inverse_std, centred, max_indices, output = context.saved_tensors
        count, channels, _, width = images.shape
        grad_relu = torch.ops.aten.threshold_backward(_rows(gradient), _rows(output), 0)
        grad_shift = grad_relu.sum(0).view(-1, channels).sum(0)
        grad_scale = (grad_relu * centred).sum(0).view(-1, channels).sum(0) * inverse_std
        # Through the statistics, every pixel gets a share that is linear in its value.
        gain, pixels = scale * inverse_std, images.numel() // channels
        slope = -gain * grad_scale * inverse_std / pixels
        offset = -gain * grad_shift / pixels - slope * mean
        grad_images = torch.addcmul(offset.repeat(width), _rows(images), slope.repeat(width))
        channel_indices = torch.arange(channels).repeat(output.shape[3])
        positions = torch.add(channel_indices, _rows(max_indices), alpha=channels).view(count, -1)
        grad_relu.mul_(gain.repeat(output.shape[3]))
        grad_images.view(count, -1).scatter_add_(1, positions, grad_relu.view(count, -1))
        return _images(grad_images, images.shape), grad_scale, grad_shift, None, None


def _applies(layers: list[Any], images: Any) -> bool:
    if list(map(type, layers)) != _PATTERN:
        return False
    if any(map(toolkit.count_hooks, layers)):  # the fused pass would not call them
        return False
    norm, _, pool = layers
    is_usual_norm = norm.training and norm.affine and norm.track_running_stats and norm.momentum
    is_supported = images.is_cpu and images.dtype == torch.float32 and not pool.return_indices
    return bool(is_usual_norm and is_supported and norm.weight.min() > 0)


def _run(chain: nn.Sequential, tensor: Any) -> Any:
    remaining = list(chain)
    while remaining:
        if _applies(remaining[:3], tensor):
            norm, _, pool, *remaining = remaining
            tensor = tensor.contiguous(memory_format=torch.channels_last)
            tensor = _NormReluPool.apply(tensor, norm.weight, norm.bias, norm, pool)
            if not remaining or getattr(remaining[0], "inplace", False):
                tensor = tensor.clone()  # the backward pass needs this output unmodified
        else:
            tensor = remaining.pop(0)(tensor)
    return tensor


def _chains(models: list[nn.Module]) -> list[nn.Sequential]:
    return [
        module
        for model in models
        for module in model.modules()
        if type(module) is nn.Sequential
        and any(list(map(type, module))[i : i + 3] == _PATTERN for i in range(len(module)))
    ]


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.device.type != "cpu":
        return "it reads the scale's sign in every step, which would stall a GPU"
    if training.models and not _chains(training.models):
        return "no Sequential has batch norm, ReLU and max-pool in a row"
    return None


@hookimpl
def perfadvisor_model(model: nn.Module) -> None:
    for chain in _chains([model]):
        chain.forward = partial(_run, chain)  # type: ignore[method-assign]


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    forwards = [vars(chain).get("forward") for chain in _chains(training.models)]
    return bool(forwards) and all(getattr(forward, "func", None) is _run for forward in forwards)
