"""A small language model as one first writes it: attention by hand, rows padded to one length,
and checkpointing that it does not need."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

WORDS, WIDTH, HEADS, LONGEST, PAD = 4000, 32, 2, 96, 0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.into = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.register_buffer("later", torch.ones(LONGEST, LONGEST, dtype=torch.bool).triu(1))

    def forward(self, x):
        rows, length, _ = x.shape
        q, k, v = self.into(self.norm(x)).view(rows, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5
        scores = scores.masked_fill(self.later[:length, :length], float("-inf"))
        mixed = scores.softmax(-1) @ v
        return x + self.out(mixed.transpose(1, 2).reshape(rows, length, WIDTH))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(3)), nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        x = self.words(ids) + self.places.weight[: ids.shape[1]]
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


device = "cuda" if torch.cuda.is_available() else "cpu"
texts = torch.randint(1, WORDS, (4096, LONGEST))
texts[torch.arange(LONGEST) >= torch.randint(8, 80, (4096, 1))] = PAD
loader = DataLoader(texts, batch_size=12, shuffle=True)
model = Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for epoch in range(20):
    for ids in loader:
        ids = ids.to(device)
        logits = model(ids[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=PAD)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
