"""Validation that counts every test image exactly once, whatever the ranks and the batch."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from perfadvisor.trainer.messages import Score
from perfadvisor.trainer.progress import finite
from perfadvisor.workload.images import read_split
from perfadvisor.workload.peers import Peers
from perfadvisor.workload.trainer import Trainer


@torch.no_grad()
def validate(trainer: Trainer, peers: Peers, data: Path, stop: Callable[[], bool]) -> Score | None:
    """Return the score, or None if `stop` returns True. Every rank calls `stop` equally often."""
    config, model, device = trainer.config, trainer.model, trainer.device
    pixels, labels = read_split(data, "test-")
    mean, std = (torch.tensor(v, device=device).view(3, 1, 1) for v in (config.mean, config.std))
    # Each rank has its own batch-norm statistics, and the first rank's are the ones saved.
    if peers.ranks > 1:
        for buffer in model.buffers():
            torch.distributed.broadcast(buffer, 0)
    size = config.valid_batch_size_per_gpu
    sums = torch.zeros(3, dtype=torch.float64, device=device)
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        for round_ in range(math.ceil(len(labels) / (size * peers.ranks))):
            if stop():
                return None
            first = (round_ * peers.ranks + peers.rank) * size
            if first >= len(labels):
                continue
            images = torch.tensor(pixels[first : first + size], device=device).permute(0, 3, 1, 2)
            images = (images.contiguous() / 255 - mean) / std
            targets = torch.tensor(labels[first : first + size], device=device)
            # Compiling for evaluation and for a short batch would take longer than it saves.
            with torch.compiler.set_stance("force_eager"):
                outputs = model(trainer.stack.chain("input", "tensor", images))
            sums[0] += cross_entropy(outputs.double(), targets, reduction="sum")
            sums[1] += (outputs.argmax(1) == targets).sum()
            sums[2] += len(targets)
    finally:
        for layer, mode in modes.items():
            layer.training = mode
    loss, correct, samples = map(sum, zip(*peers.gather(sums.tolist()), strict=True))
    return Score(finite(loss / samples), correct / samples, int(samples))
