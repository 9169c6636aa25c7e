"""The models of the reference workload, for 32×32 images."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import nn

#: The image size to upsample to for torchvision models that cannot take 32×32, by name prefix.
_MIN_IMAGE_SIDE = {"alexnet": 64, "inception": 299, "maxvit": 224}


def _conv_bn_relu(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]


class _Residual(nn.Sequential):
    def forward(self, input: torch.Tensor) -> Any:
        return input + super().forward(input)


class _Eighth(nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits / 8


def resnet50(classes: int) -> nn.Module:
    model: nn.Module = torchvision.models.resnet50(num_classes=classes)
    # ImageNet's stem would shrink a 32×32 image to 8×8 before the first block.
    model.conv1.stride = (1, 1)  # type: ignore[union-attr,assignment]
    model.maxpool = nn.Identity()
    return model


def convnet(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [*_conv_bn_relu(inputs, outputs), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, classes))


def fastresnet(classes: int) -> nn.Module:
    """Build David Page's ResNet-9."""
    layers = _conv_bn_relu(3, 64)
    for width in (128, 256, 512):
        layers += [*_conv_bn_relu(width // 2, width), nn.MaxPool2d(2)]
        if width != 256:
            layers.append(_Residual(*_conv_bn_relu(width, width), *_conv_bn_relu(width, width)))
    head = nn.MaxPool2d(4), nn.Flatten(), nn.Linear(512, classes), _Eighth()
    return nn.Sequential(*layers, *head)


def cifar10_convnet(classes: int) -> nn.Module:
    """Build Sonnet's network of the same name."""
    layers: list[nn.Module] = []
    inputs = 3
    for number, width in enumerate((64, 64, 128, 128, 128, 256, 256, 256, 512, 512, 512), 1):
        layers += _conv_bn_relu(inputs, width, stride=2 if number % 3 == 0 else 1)
        inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))


def _sample(classes: int) -> nn.Module:
    """Build the plugin contract's model: tiny, but every built-in plugin can act on it."""
    layers = [
        *_conv_bn_relu(3, 8),
        nn.MaxPool2d(4),
        nn.Conv2d(8, 64, 1),
        nn.Tanh(),
        *_conv_bn_relu(64, 64),
    ]
    return nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(256, classes))


BUILDERS: dict[str, Callable[[int], nn.Module]] = {
    builder.__name__: builder
    for builder in (resnet50, convnet, fastresnet, cifar10_convnet, _sample)
}


def build(name: str, classes: int) -> nn.Module:
    if name in BUILDERS:
        return BUILDERS[name](classes)
    options: dict[str, Any] = {"image_size": 32} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}
    model: nn.Module = torchvision.models.get_model(name, num_classes=classes, **options)
    side = _MIN_IMAGE_SIDE.get(name.partition("_")[0])
    return nn.Sequential(nn.Upsample(side, mode="bilinear"), model) if side else model


if __name__ == "__main__":  # the coordinator runs this to list the models without importing torch
    print(*torchvision.models.list_models(torchvision.models))
