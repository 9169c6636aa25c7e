"""The built-in workload's baseline as a plain training loop that does not use perfadvisor.

It gives the same losses as `perfadvisor run --data synthetic` with the same flags.
"""

import argparse
import itertools
import json
import math
import time

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class GeneratedImages(Dataset):
    def __init__(self, seed: int) -> None:
        generator = np.random.default_rng(0)
        self.pixels = generator.integers(0, 256, (50_000, 32, 32, 3), dtype=np.uint8)
        self.labels = generator.integers(0, 100, 50_000)
        self.seed = seed
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.RandomRotation(15),
                transforms.ToTensor(),
                transforms.Normalize((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        torch.default_generator.manual_seed(self.seed * len(self) + index)
        return self.transform(Image.fromarray(self.pixels[index])), int(self.labels[index])


def build_model(name: str) -> nn.Module:
    if name == "resnet50":
        model = torchvision.models.resnet50(num_classes=100)
        model.conv1.stride, model.maxpool = (1, 1), nn.Identity()
        return model
    layers = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 100))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["resnet50", "convnet"], default="resnet50")
    for flag, default in {
        "batch-size": 4,
        "workers": 0,
        "seed": 0,
        "warm-up": 3,
        "steps": 10,
    }.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    args = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(args.seed)
    model = build_model(args.model).to(device)
    lr = float(f"{0.1 * math.sqrt(args.batch_size / 128):.2g}")
    optimizer = torch.optim.SGD(model.parameters(), lr, 0.9, weight_decay=5e-4, foreach=False)
    images = GeneratedImages(args.seed)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(args.seed)).tolist()
    loader = DataLoader(images, args.batch_size, sampler=order, num_workers=args.workers)

    losses = []
    for step, (inputs, labels) in enumerate(itertools.islice(loader, args.warm_up + args.steps)):
        if step == args.warm_up:
            began = time.perf_counter()
        model.zero_grad(set_to_none=False)
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    measured = [float(loss) for loss in losses[args.warm_up :]]
    step_ms = 1000 * (time.perf_counter() - began) / args.steps
    print(json.dumps({"step_ms": step_ms, "losses": measured}))


if __name__ == "__main__":
    main()
