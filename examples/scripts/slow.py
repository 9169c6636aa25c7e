"""A slow training script: no loader workers, and anomaly detection left on.

perfadvisor ladder --patch faster.patch -- python slow.py
"""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.autograd.set_detect_anomaly(True)


class RemoteRows(Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        time.sleep(0.001)  # stands for a read from a network disk
        return torch.randn(64), index % 10


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    hidden = [
        layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())
    ]
    model = nn.Sequential(*hidden, nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loader = DataLoader(RemoteRows(), batch_size=16, shuffle=True)
    for epoch in range(args.epochs):
        began = time.perf_counter()
        for rows, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(rows), labels)
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: {1000 * (time.perf_counter() - began) / len(loader):.2f} ms a step")
        torch.save(model.state_dict(), "slow.pt")


if __name__ == "__main__":
    main()
