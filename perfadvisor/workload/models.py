"""The models of the reference workload, for 32×32 images."""

import torchvision
from torch import nn


def resnet50(classes: int) -> nn.Module:
    model: nn.Module = torchvision.models.resnet50(num_classes=classes)
    # ImageNet's stem would shrink a 32×32 image to 8×8 before the first block.
    model.conv1.stride = (1, 1)  # type: ignore[union-attr,assignment]
    model.maxpool = nn.Identity()
    return model


def convnet(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, classes))


BUILDERS = {"resnet50": resnet50, "convnet": convnet}
