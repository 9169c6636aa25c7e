"""The usual loop: unseeded, with dropout, validation, and a checkpoint that it resumes from."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)
        )
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(8 * 12 * 12, 4))

    def forward(self, images):
        return self.head(self.features(images).flatten(1))


def main(epochs=1000):
    data = TensorDataset(torch.randn(128, 3, 16, 16), torch.arange(128) % 4)
    train_loader = DataLoader(data, batch_size=16, shuffle=True)
    valid_loader = DataLoader(TensorDataset(*data[:32]), batch_size=32)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    checkpoint = Path("checkpoint.pt")
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    for epoch in range(epochs):
        model.train()
        for images, labels in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            right = sum(
                (model(images).argmax(1) == labels).sum() for images, labels in valid_loader
            )
        print(f"epoch {epoch}: {right} of 32 right")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
