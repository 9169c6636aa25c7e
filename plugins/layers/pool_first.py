"""Where batch norm, ReLU and max-pool follow each other, pool first.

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
        hurts="it leaves layers with hooks as they are, and gains nothing there",
        edit="take batch norm's statistics, then max-pool, then normalise and ReLU what is left",
        saves={"forward": 0.2, "backward": 0.25},
        order=27,
        default_for=(),
    )


def _rows(images: torch.Tensor) -> torch.Tensor:
    """Whole rows of pixels: over a few channels alone, torch's loops are mostly overhead."""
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
        spread = (variance + norm.eps).rsqrt()
        window = pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode
        pooled, winners = nn.functional.max_pool2d_with_indices(images, *window)
        width = pooled.shape[3]
        centred = _rows(pooled).sub_(mean.repeat(width))
        output = torch.addcmul(shift.repeat(width), centred, (scale * spread).repeat(width)).relu_()
        output = _images(output, pooled.shape)
        context.save_for_backward(images, scale, mean, spread, centred, winners, output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Any) -> Any:
        images, scale, mean, spread, centred, winners, output = context.saved_tensors
        count, channels, _, width = images.shape
        passed = torch.ops.aten.threshold_backward(_rows(gradient), _rows(output), 0)
        of_shift = passed.sum(0).view(-1, channels).sum(0)
        of_scale = (passed * centred).sum(0).view(-1, channels).sum(0) * spread
        # Through the statistics, every pixel gets a share that is linear in its value.
        gain, pixels = scale * spread, images.numel() // channels
        slope = -gain * of_scale * spread / pixels
        offset = -gain * of_shift / pixels - slope * mean
        of_images = torch.addcmul(offset.repeat(width), _rows(images), slope.repeat(width))
        lanes = torch.arange(channels).repeat(output.shape[3])
        places = torch.add(lanes, _rows(winners), alpha=channels).view(count, -1)
        passed.mul_(gain.repeat(output.shape[3]))
        of_images.view(count, -1).scatter_add_(1, places, passed.view(count, -1))
        return _images(of_images, images.shape), of_scale, of_shift, None, None


def _applies(layers: list[Any], images: Any) -> bool:
    if list(map(type, layers)) != _PATTERN:
        return False
    if any(map(toolkit.count_hooks, layers)):  # which it would not call
        return False
    norm, _, pool = layers
    usual = norm.training and norm.affine and norm.track_running_stats and norm.momentum
    plain = images.is_cpu and images.dtype == torch.float32 and not pool.return_indices
    return bool(usual and plain and norm.weight.min() > 0)


def _run(chain: nn.Sequential, tensor: Any) -> Any:
    waiting = list(chain)
    while waiting:
        if _applies(waiting[:3], tensor):
            norm, _, pool, *waiting = waiting
            tensor = tensor.contiguous(memory_format=torch.channels_last)
            tensor = _NormReluPool.apply(tensor, norm.weight, norm.bias, norm, pool)
            if not waiting or getattr(waiting[0], "inplace", False):
                tensor = tensor.clone()  # backward needs it as it is
        else:
            tensor = waiting.pop(0)(tensor)
    return tensor


def _chains(models: list[nn.Module]) -> list[nn.Sequential]:
    return [
        part
        for model in models
        for part in model.modules()
        if type(part) is nn.Sequential
        and any(list(map(type, part))[i : i + 3] == _PATTERN for i in range(len(part)))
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
    return bool(forwards) and all(getattr(each, "func", None) is _run for each in forwards)
