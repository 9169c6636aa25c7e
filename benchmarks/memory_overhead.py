"""How much slower a step is while `advise` follows its tensors on a CPU. The two take turns."""

import statistics
import time

import torch
from torch import nn
from torchvision.models import resnet18

from perfadvisor.worker.memory.ledger import Ledger
from perfadvisor.worker.memory.sources import OperatorSource

ROUNDS = 12


def slowdown(model: nn.Module, inputs: torch.Tensor) -> str:
    optimizer = torch.optim.AdamW(model.parameters())
    source = OperatorSource(Ledger(), lambda: None)

    def step(is_followed: bool) -> float:
        began = time.perf_counter()
        if is_followed:
            source.resume()
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        source.update()
        source.pause()
        return time.perf_counter() - began

    plain, followed = zip(*[(step(False), step(True)) for _ in range(ROUNDS)], strict=True)
    usual = statistics.median(plain)
    return f"{statistics.median(followed) / usual:.2f}× a step of {1000 * usual:.1f} ms"


def transformer(width: int) -> nn.Module:
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers)


print("ResNet-18:", slowdown(resnet18(), torch.randn(32, 3, 32, 32)))
print("a transformer of width 192:", slowdown(transformer(192), torch.randn(8, 128, 192)))
print("a transformer of width 64:", slowdown(transformer(64), torch.randn(16, 32, 64)))
perceptron = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
print("a perceptron:", slowdown(perceptron, torch.randn(128, 784)))
