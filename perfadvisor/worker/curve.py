"""One rank's part in a whole run of `verify`: its losses, its seeds and its harmless noise."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import time
import zlib
from collections.abc import Callable, Iterator

import torch

from perfadvisor.hooks import Training
from perfadvisor.protocol import CURVE_FILE, CurvePart, Proof, Status, encode
from perfadvisor.worker import process, repeatable, tensors
from perfadvisor.worker.torch_compat import local

#: A rerun's relative disturbance of each weight: one rounding to bf16. With less, a chaotic
#: training could leave its path sooner under a correct optimization than in any rerun.
NOISE = 2.0**-8
#: Reading a loss makes the host wait for a GPU, so there they are read together.
SECONDS_BETWEEN_PARTS = 0.5


class Curve:
    def __init__(self, proof: Proof, training: Training, status: Callable[[], Status]) -> None:
        self._proof, self._training, self._status = proof, training, status
        self._steps = self._forwards = self._models = self._asides = 0
        self._seed: int | None = None
        self._of_this_step: list[torch.Tensor] = []
        self._unwritten: list[list[torch.Tensor]] = []
        self._written_at = 0.0

    def saw_loss(self, loss: object) -> None:
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            # A copy, since a CUDA graph's next replay overwrites it.
            self._of_this_step.append(local(loss.detach()).clone())

    def _seed_for(self, *words: object) -> int:
        # From the script's own seed, so that ranks draw alike only where it made them.
        self._seed = torch.initial_seed() if self._seed is None else self._seed
        return zlib.crc32(repr((self._seed, self._steps, *words)).encode())

    def reseed(self) -> None:
        """So that an optimization which draws one number more does not shift all later ones."""
        repeatable.seed_step(self._seed_for(), 0, 0, self._training.device)

    @contextlib.contextmanager
    def isolated_rng(self) -> Iterator[None]:
        """Around a forward pass. Layouts and compilers change dropout's masks, so reruns do too."""
        self._forwards += 1
        seed = self._seed_for(self._forwards, self._proof.rerun)
        with repeatable.torch_seeded(seed, self._training.device):
            yield

    def step_ended(self) -> None:
        if not self._steps:  # unlike atexit, this also runs at the end of an mp.spawn rank
            multiprocessing.util.Finalize(None, self.write, exitpriority=0)
        self._unwritten.append(self._of_this_step)
        self._of_this_step, self._forwards = [], 0
        self._steps += 1
        if self._proof.rerun:
            self._disturb_new_weights()
        pause = SECONDS_BETWEEN_PARTS * (self._training.device.type != "cpu")
        is_due = time.monotonic() >= self._written_at + pause
        has_news = len(self._training.stepped_aside) > self._asides
        if is_due or has_news or self._steps == self._proof.steps:
            self.write()

    @torch.no_grad()
    def _disturb_new_weights(self) -> None:
        training = self._training
        if (models := hash(tuple(map(id, training.models)))) == self._models:
            return
        self._models = models
        generator = torch.Generator().manual_seed(self._proof.rerun)
        for _, weight in tensors.weights(training):
            if weight.requires_grad and weight.is_floating_point():
                own = local(weight)
                noise = torch.randn(own.shape, generator=generator, device="cpu")
                own.data.mul_((1 + NOISE * noise).to(own))

    def write(self) -> None:
        losses = [sum(map(float, step)) if step else None for step in self._unwritten]
        news = list(self._training.stepped_aside.items())[self._asides :]
        fallbacks = [(self._steps - 1, name, why) for name, why in news]
        status = None if self._written_at else self._status()
        self._unwritten, self._written_at = [], time.monotonic()
        self._asides += len(news)
        with (process.own_folder() / f"{CURVE_FILE}-{self._training.rank}").open("ab") as file:
            file.write(encode(CurvePart(self._training.rank, losses, fallbacks, status)))
