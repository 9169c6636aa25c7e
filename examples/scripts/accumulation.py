"""A loop with gradient accumulation, a GradScaler, evaluation between steps and no DataLoader."""

import torch
from torch import nn

text = torch.randint(50, (10_000,))
model = nn.Sequential(
    nn.Embedding(50, 32),
    nn.TransformerEncoderLayer(32, 2, 64, batch_first=True),
    nn.Linear(32, 50),
)
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler("cpu")


def loss_of_a_batch():
    windows = text[torch.randint(len(text) - 17, (8, 1)) + torch.arange(17)]
    return nn.functional.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:])


for step in range(100_000):
    if step % 10 == 0:
        with torch.no_grad():
            model.eval()
            print(f"step {step}: loss {loss_of_a_batch():.3f}")
            model.train()
    for _ in range(4):
        scaler.scale(loss_of_a_batch() / 4).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
