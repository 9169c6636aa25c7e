"""torchvision's usual transforms, v1 and v2, on a whole batch, with a draw for each image.

torchvision's own take a batch too, but draw once for all of it.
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


def _sometimes(chance: float, step: Step, images: Tensor) -> Tensor:
    return torch.where(_uniform(images) < chance, step(images), images)


def _to_float(images: Tensor) -> Tensor:
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def _normalise(mean: Any, std: Any, images: Tensor) -> Tensor:
    shift, scale = (torch.as_tensor(v).to(images).view(-1, 1, 1) for v in (mean, std))
    return (images - shift).div_(scale)


def crop(size: Any, sides: list[int], mode: str, images: Tensor) -> Tensor:
    images = nn.functional.pad(images, sides, mode)
    windows = images.unfold(2, size[0], 1).unfold(3, size[1], 1)
    count, _, down, across = windows.shape[:4]
    places = [torch.randint(most, (count,), device=images.device) for most in (down, across)]
    return windows[torch.arange(count, device=images.device), :, places[0], places[1]]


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


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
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
    """Of images from 0 to 1."""
    if kind == "hue":
        return _turn_hue(images, factors)
    other = images.new_zeros(()) if kind == "brightness" else _grey(images)
    other = other.mean((1, 2, 3), keepdim=True) if kind == "contrast" else other
    return (factors * images + (1 - factors) * other).clamp(0, 1)


def _jitter(ranges: dict[str, Any], images: Tensor) -> Tensor:
    values = _to_float(images).clone()
    orders = torch.rand(len(images), len(ranges)).argsort(1)  # each image has its own
    for turn in orders.T:
        for number, (kind, (low, high)) in enumerate(ranges.items()):
            own = (turn == number).nonzero().flatten().to(images.device)
            values[own] = adjust(kind, values[own], _uniform(own, low, high))
    return _as_type_of(images, values * 255 if images.dtype == torch.uint8 else values)


def _erase(scale: Any, ratio: Any, value: Any, images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    chance = torch.rand(2, count, _ERASING_ATTEMPTS, device=images.device)
    area = height * width * (scale[0] + (scale[1] - scale[0]) * chance[0])
    shape = (math.log(ratio[0]) + math.log(ratio[1] / ratio[0]) * chance[1]).exp()
    tall, wide = (area * shape).sqrt().round(), (area / shape).sqrt().round()
    fits = (tall < height) & (wide < width)
    first = fits.float().argmax(1, keepdim=True)
    inside = fits.any(1).view(-1, 1, 1, 1)
    for sizes, side, view in ((tall, height, (-1, 1)), (wide, width, (-1,))):
        size = sizes.gather(1, first).view(-1, 1, 1, 1)
        start = (_uniform(images) * (side - size + 1)).floor()
        places = torch.arange(side, device=images.device).view(view)
        inside = inside & (places >= start) & (places < start + size)
    if value in (None, "random"):  # as v2 and v1 spell it
        return torch.where(inside, torch.randn_like(images), images)
    return torch.where(inside, torch.as_tensor(value).to(images).view(-1, 1, 1), images)


def _sides(padding: Any) -> list[int]:
    given = [padding or 0] if padding is None or isinstance(padding, int) else list(padding)
    return given * (4 // len(given))


def _geometry(name: str, given: Any) -> Step | None:
    if name in ("RandomHorizontalFlip", "RandomVerticalFlip"):
        axis = -1 if "Horizontal" in name else -2
        return partial(_sometimes, given.p, partial(torch.flip, dims=[axis]))
    if name not in ("RandomCrop", "RandomRotation") or given.fill != 0:
        return None
    if name == "RandomCrop":
        mode = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}
        if given.pad_if_needed or given.padding_mode not in mode:
            return None
        left, top, right, bottom = _sides(given.padding)
        is_v2 = ".v2." in type(given).__module__  # which keeps them in the order of `pad`
        sides = [left, top, right, bottom] if is_v2 else [left, right, top, bottom]
        return partial(crop, given.size, sides, mode[given.padding_mode])
    how = getattr(given.interpolation, "value", given.interpolation)
    if given.expand or given.center or how not in ("nearest", "bilinear"):
        return None
    return lambda images: rotate(images, _uniform(images, *given.degrees), how)


def for_batches(transform: Any) -> Step | None:
    """None for a transform that has no form here. Images arrive as bytes."""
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
        return partial(_jitter, {k: given for k in kinds if (given := getattr(transform, k))})
    if name == "RandomGrayscale":
        return partial(_sometimes, transform.p, lambda images: _as_type_of(images, _grey(images)))
    if name == "RandomErasing":
        erase = partial(_erase, transform.scale, transform.ratio, transform.value)
        return partial(_sometimes, transform.p, erase)
    return _geometry(name, transform)
