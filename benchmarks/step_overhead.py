"""What a step of `perfadvisor run` costs beyond the same step in a plain loop.

Two processes differ by more than the overhead, so both loops run in this one, on the same model
and loader, taking turns. The step is the smallest there is: `convnet` on one image.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from perfadvisor import Training
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.plugin import Stack
from perfadvisor.workload import sources
from perfadvisor.workload.config import Config
from perfadvisor.workload.placement import place
from perfadvisor.workload.trainer import Trainer

ROUNDS, STEPS = 400, 10


def seconds_per_step(step: Callable[[], torch.Tensor]) -> float:
    losses = []
    began = time.perf_counter()
    for _ in range(STEPS):
        losses.append(step())
    return (time.perf_counter() - began) / STEPS


def main() -> None:
    torch.set_num_threads(1)
    config = Config(model="convnet", batch_size=1, workers=0).placed(place("cpu", None, 0, 1))
    with tempfile.TemporaryDirectory() as folder:
        sources.load("synthetic").save(Path(folder))
        phases = Phases(Stack([], Training(torch.device("cpu"), "workload")))
        trainer = Trainer(config, Path(folder), 100, phases)
    model, optimizer, batches = trainer.model, trainer.optimizer, iter(trainer.loader)

    def plain() -> torch.Tensor:
        images, labels = next(batches)
        model.zero_grad(set_to_none=False)
        loss = cross_entropy(model(images.to(trainer.device)), labels.to(trainer.device))
        loss.backward()
        optimizer.step()
        return loss.detach()

    times: dict[Callable[[], torch.Tensor], list[float]] = {plain: [], trainer.step: []}
    for _ in range(ROUNDS):
        for step in random.sample(list(times), 2):
            times[step].append(1e6 * seconds_per_step(step))
    extra = [ours - theirs for theirs, ours in zip(*times.values(), strict=True)][10:]
    margin = 1.96 * statistics.stdev(extra) / len(extra) ** 0.5
    print(f"plain step: {statistics.fmean(times[plain]):.0f} µs")
    print(f"overhead: {statistics.fmean(extra):.0f} ± {margin:.0f} µs a step (target: 100)")


if __name__ == "__main__":
    main()
