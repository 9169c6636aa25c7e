"""FSDP2 with accumulation: torchrun --nproc-per-node 2 sharded.py"""

import os

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH, ACCUMULATED = 256, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
torch.manual_seed(0)
rows = TensorDataset(torch.randn(16384, WIDTH), torch.randint(3, (16384,)))
loader = DataLoader(rows, batch_size=32, sampler=DistributedSampler(rows))
model = nn.Sequential(Block(), Block(), Block(), nn.Linear(WIDTH, 3))
for block in list(model)[:3]:
    fully_shard(block)
fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for epoch in range(10):
    loader.sampler.set_epoch(epoch)
    for number, (inputs, labels) in enumerate(loader, 1):
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        (loss / ACCUMULATED).backward()
        if number % ACCUMULATED == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
torch.distributed.destroy_process_group()
