"""What the probe adds to a script's step: one process, with its patches on and off by turns."""

import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from perfadvisor.protocol import Instructions, Mode, Profiling
from perfadvisor.worker.probe import patches
from perfadvisor.worker.probe.probe import Probe

ROUNDS, STEPS = 250, 2


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    probe = Probe(Instructions("baseline", mode=Mode(profiling=Profiling(warm_up=1))), folder)
    installed = patches.install(probe)
    # 151 modules, as in ResNet-50, in a step of about 20 ms.
    model = nn.Sequential(*(layer for _ in range(75) for layer in (nn.Linear(140, 140), nn.Tanh())))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    batches = iter(DataLoader(TensorDataset(torch.randn(64 * 4000, 140)), batch_size=64))

    def step() -> None:
        optimizer.zero_grad()
        model(next(batches)[0]).square().mean().backward()
        optimizer.step()

    times: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(ROUNDS):
        for probed in random.sample([False, True], 2):
            for owner, name, original, replacement in installed:
                setattr(owner, name, replacement if probed else original)
            step()  # patching a class empties Python's caches
            probe.phases.clock.start(by_phase=True)
            began = time.perf_counter()
            for _ in range(STEPS):
                step()
            times[probed].append((time.perf_counter() - began) / STEPS)
    plain = statistics.fmean(times[False])
    extra = [(on - off) / plain for off, on in zip(*times.values(), strict=True)][10:]
    margin = 1.96 * statistics.stdev(extra) / len(extra) ** 0.5
    print(f"plain step: {1000 * plain:.1f} ms")
    print(f"the probe adds {statistics.fmean(extra):.1%} ± {margin:.1%} (target: under 2%)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
