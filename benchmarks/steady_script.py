"""A plain training script with no end, for `calibration.py`."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

hidden = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.GELU())]
model = nn.Sequential(*hidden, nn.Linear(512, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
data = TensorDataset(torch.randn(16384, 512), torch.randint(10, (16384,)))
while True:
    for rows, labels in DataLoader(data, batch_size=256, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows), labels).backward()
        optimizer.step()
