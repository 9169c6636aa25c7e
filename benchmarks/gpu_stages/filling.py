"""A training whose activations take a given share of the GPU's memory.

    filling.py SHARE   train; above 1, the batch does not fit
    filling.py limit   print half of the memory, in GiB

Without a GPU, 400 MiB above the imports stands for the memory.
"""

import sys

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TOKENS, FEATURES, BLOCKS = 256, 16, 8
device = "cuda" if torch.cuda.is_available() else "cpu"
memory = torch.cuda.mem_get_info()[1] if device == "cuda" else 400 * 2**20
if sys.argv[1] == "limit":
    imports = 0 if device == "cuda" else psutil.Process().memory_info().rss + 350 * 2**20
    sys.exit(print(f"{(imports + memory / 2) / 2**30:.2f}"))

width = 512 if device == "cuda" else 32
# For each token, a block keeps two inputs of its width, and two of four times that. The backward
# pass adds two more of the wide ones.
sample_bytes = 4 * TOKENS * width * (10 * BLOCKS + 8)
batch = max(16, int(float(sys.argv[1]) * memory / sample_bytes) // 16 * 16)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values + self.layers(values)


torch.manual_seed(0)
blocks = [Block() for _ in range(BLOCKS)]
model = nn.Sequential(nn.Linear(FEATURES, width), *blocks, nn.Linear(width, FEATURES)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
# The last batch is short, so that it cannot replay a CUDA graph.
loader = DataLoader(TensorDataset(torch.randn(batch * 25 // 2, TOKENS, FEATURES)), batch)
for _ in range(40):
    for (inputs,) in loader:
        inputs = inputs.to(device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
    with torch.no_grad():
        print(float(nn.functional.mse_loss(model(inputs), inputs)))
