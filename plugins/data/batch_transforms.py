"""Batched forms of torchvision's common transforms, v1 and v2, for `batch_augment`.

Each image gets its own random numbers. torchvision's transforms also accept a batch, but would
treat all its images the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Step = Callable[[Tensor], Tensor]
_MODULES = ("torchvision.transforms.transforms", "torchvision.transforms.v2.")
#: After one of these, the script has a tensor.
TO_TENSOR = ("ToTensor", "ToImage", "PILToTensor")
_ERASING_ATTEMPTS = 10


def _uniform(images: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return torch.empty(len(images), 1, 1, 1, device=images.device).uniform_(low, high)


def _with_probability(probability: float, step: Step, images: Tensor) -> Tensor:
    return torch.where(_uniform(images) < probability, step(images), images)


def _to_float(images: Tensor) -> Tensor:
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def _normalise(mean: Any, std: Any, images: Tensor) -> Tensor:
    shift, scale = (torch.as_tensor(v).to(images).view(-1, 1, 1) for v in (mean, std))
    return (images - shift).div_(scale)


def crop(size: Any, sides: list[int], mode: str, images: Tensor) -> Tensor:
    images = nn.functional.pad(images, sides, mode)
    windows = images.unfold(2, size[0], 1).unfold(3, size[1], 1)
    count, _, down, across = windows.shape[:4]
    corners = [torch.randint(limit, (count,), device=images.device) for limit in (down, across)]
    return windows[torch.arange(count, device=images.device), :, corners[0], corners[1]]


def rotate(images: Tensor, degrees: Tensor, mode: str) -> Tensor:
    height, width = images.shape[2:]
    cos, sin = degrees.flatten().deg2rad().cos(), degrees.flatten().deg2rad().sin()
    rows = [cos, -sin * height / width, 0 * sin, sin * width / height, cos, 0 * sin]
    grid = nn.functional.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), [*images.shape], False)
    return _as_type_of(
        images, nn.functional.grid_sample(images.float(), grid, mode, "zeros", False)
    )


def _as_type_of(images: Tensor, values: Tensor) -> Tensor:
    return (values.round() if images.dtype == torch.uint8 else values).to(images.dtype)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:3]


def _shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    other = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, other) / chroma.clamp(min=1e-12) + 6 * turns
    place = (sixths + images.new_tensor([5, 3, 1]).view(3, 1, 1)) % 6
    return value - chroma * torch.minimum(place, 4 - place).clamp(0, 1)


def adjust(kind: str, images: Tensor, factors: Tensor) -> Tensor:
    """Adjust the brightness, contrast, saturation or hue of images with values from 0 to 1."""
    if kind == "hue":
        return _shift_hue(images, factors)
    other = images.new_zeros(()) if kind == "brightness" else _grey(images)
    other = other.mean((1, 2, 3), keepdim=True) if kind == "contrast" else other
    return (factors * images + (1 - factors) * other).clamp(0, 1)


def _jitter(ranges: dict[str, Any], images: Tensor) -> Tensor:
    values = _to_float(images).clone()
    orders = torch.rand(len(images), len(ranges)).argsort(1)  # each image has its own order
    for choices in orders.T:
        for index, (kind, (low, high)) in enumerate(ranges.items()):
            selected = (choices == index).nonzero().flatten().to(images.device)
            values[selected] = adjust(kind, values[selected], _uniform(selected, low, high))
    return _as_type_of(images, values * 255 if images.dtype == torch.uint8 else values)


def _erase(scale: Any, ratio: Any, value: Any, images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    uniforms = torch.rand(2, count, _ERASING_ATTEMPTS, device=images.device)
    area = height * width * (scale[0] + (scale[1] - scale[0]) * uniforms[0])
    aspect = (math.log(ratio[0]) + math.log(ratio[1] / ratio[0]) * uniforms[1]).exp()
    heights, widths = (area * aspect).sqrt().round(), (area / aspect).sqrt().round()
    fits = (heights < height) & (widths < width)
    first = fits.float().argmax(1, keepdim=True)
    inside = fits.any(1).view(-1, 1, 1, 1)
    for sizes, side, view in ((heights, height, (-1, 1)), (widths, width, (-1,))):
        size = sizes.gather(1, first).view(-1, 1, 1, 1)
        start = (_uniform(images) * (side - size + 1)).floor()
        positions = torch.arange(side, device=images.device).view(view)
        inside = inside & (positions >= start) & (positions < start + size)
    if value in (None, "random"):  # as v2 and v1 spell it
        return torch.where(inside, torch.randn_like(images), images)
    return torch.where(inside, torch.as_tensor(value).to(images).view(-1, 1, 1), images)


def _sides(padding: Any) -> list[int]:
    """Expand torchvision's `padding` argument to four numbers."""
    sides = [padding or 0] if padding is None or isinstance(padding, int) else list(padding)
    return sides * (4 // len(sides))


def _geometry(name: str, transform: Any) -> Step | None:
    if name in ("RandomHorizontalFlip", "RandomVerticalFlip"):
        axis = -1 if "Horizontal" in name else -2
        return partial(_with_probability, transform.p, partial(torch.flip, dims=[axis]))
    if name not in ("RandomCrop", "RandomRotation") or transform.fill != 0:
        return None
    if name == "RandomCrop":
        mode = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}
        if transform.pad_if_needed or transform.padding_mode not in mode:
            return None
        left, top, right, bottom = _sides(transform.padding)
        is_v2 = ".v2." in type(transform).__module__  # v2 stores them in the order that `pad` takes
        sides = [left, top, right, bottom] if is_v2 else [left, right, top, bottom]
        return partial(crop, transform.size, sides, mode[transform.padding_mode])
    interpolation = getattr(transform.interpolation, "value", transform.interpolation)
    if transform.expand or transform.center or interpolation not in ("nearest", "bilinear"):
        return None
    return lambda images: rotate(images, _uniform(images, *transform.degrees), interpolation)


def for_batches(transform: Any) -> Step | None:
    """Return the batched form of a transform, or None if it has none. Images arrive as uint8."""
    name = type(transform).__name__
    if not type(transform).__module__.startswith(_MODULES):
        return None
    if name in ("ToImage", "PILToTensor", "ToPureTensor"):
        return lambda images: images
    if name in ("ToDtype", "ConvertImageDtype") and transform.dtype is torch.float32:
        return _to_float if getattr(transform, "scale", True) else Tensor.float
    if name == "ToTensor":
        return _to_float
    if name == "Normalize":
        return partial(_normalise, transform.mean, transform.std)
    if name == "ColorJitter":
        kinds = ("brightness", "contrast", "saturation", "hue")
        return partial(
            _jitter, {kind: bounds for kind in kinds if (bounds := getattr(transform, kind))}
        )
    if name == "RandomGrayscale":
        return partial(
            _with_probability, transform.p, lambda images: _as_type_of(images, _grey(images))
        )
    if name == "RandomErasing":
        erase = partial(_erase, transform.scale, transform.ratio, transform.value)
        return partial(_with_probability, transform.p, erase)
    return _geometry(name, transform)
