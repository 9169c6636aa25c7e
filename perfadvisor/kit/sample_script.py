"""An ordinary training script, on which the contract test tries each plugin."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main(requested_device: str) -> None:
    device = "cuda" if requested_device != "cpu" and torch.cuda.is_available() else "cpu"
    images = TensorDataset(torch.randn(512, 3, 16, 16), torch.randint(10, (512,)))
    loader = DataLoader(images, batch_size=8, shuffle=True, num_workers=1)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(1568, 10)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, foreach=False)
    for _ in range(1000):
        for inputs, labels in loader:
            optimizer.zero_grad(set_to_none=False)
            nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()


if __name__ == "__main__":
    main(sys.argv[1])
