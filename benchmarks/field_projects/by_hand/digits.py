"""The Lightning and Hydra template by hand: the whole dataset transformed once."""

import torch
from shared import run_script
from torchvision.datasets import MNIST


def transformed_once(self: MNIST, index: int) -> tuple[torch.Tensor, int]:
    if not hasattr(self, "ready"):
        _to_tensor, normalize = self.transform.transforms
        self.ready = normalize(self.data.unsqueeze(1) / 255), self.targets.tolist()
    images, labels = self.ready
    return images[index], labels[index]


MNIST.__getitem__ = transformed_once
run_script()
