"""One rank's part in a full run of `verify`: it records losses, sets seeds and adds noise."""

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

#: The relative noise that a rerun adds to each weight: one rounding to bf16. With less, a chaotic
#: training could diverge sooner under a correct optimization than in any rerun.
NOISE = 2.0**-8
#: Reading a loss makes the host wait for the GPU, so on a GPU the losses are read in batches.
SECONDS_BETWEEN_PARTS = 0.5


class Curve:
    def __init__(self, proof: Proof, training: Training, status: Callable[[], Status]) -> None:
        self._proof, self._training, self._status = proof, training, status
        self._steps = self._forwards = self._models = self._fallbacks_written = 0
        self._seed: int | None = None
        self._step_losses: list[torch.Tensor] = []
        self._unwritten: list[list[torch.Tensor]] = []
        self._written_at = 0.0

    def saw_loss(self, loss: object) -> None:
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            # Copy it, since a CUDA graph's next replay overwrites it.
            self._step_losses.append(local(loss.detach()).clone())

    def _seed_for(self, *words: object) -> int:
        # Derive it from the script's own seed, so that ranks share a seed only if they did before.
        self._seed = torch.initial_seed() if self._seed is None else self._seed
        return zlib.crc32(repr((self._seed, self._steps, *words)).encode())

    def reseed(self) -> None:
        """Reseed, so that an optimization's extra random number does not shift all later ones."""
        repeatable.seed_step(self._seed_for(), 0, 0, self._training.device)

    @contextlib.contextmanager
    def isolated_rng(self) -> Iterator[None]:
        """Give a forward pass its own random numbers, which differ in each rerun.

        Memory formats and compilers change dropout's masks, so the reruns must vary them too.
        """
        self._forwards += 1
        seed = self._seed_for(self._forwards, self._proof.rerun)
        with repeatable.torch_seeded(seed, self._training.device):
            yield

    def step_ended(self) -> None:
        if not self._steps:  # unlike atexit, this also runs at the end of an mp.spawn rank
            multiprocessing.util.Finalize(None, self.write, exitpriority=0)
        self._unwritten.append(self._step_losses)
        self._step_losses, self._forwards = [], 0
        self._steps += 1
        if self._proof.rerun:
            self._disturb_new_weights()
        pause = 0.0 if self._training.device.type == "cpu" else SECONDS_BETWEEN_PARTS
        is_due = time.monotonic() >= self._written_at + pause
        has_new_fallback = len(self._training.stepped_aside) > self._fallbacks_written
        if is_due or has_new_fallback or self._steps == self._proof.steps:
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
                shard = local(weight)
                noise = torch.randn(shard.shape, generator=generator, device="cpu")
                shard.data.mul_((1 + NOISE * noise).to(shard))

    def write(self) -> None:
        losses = [sum(map(float, step)) if step else None for step in self._unwritten]
        new = list(self._training.stepped_aside.items())[self._fallbacks_written :]
        fallbacks = [(self._steps - 1, name, reason) for name, reason in new]
        status = None if self._written_at else self._status()
        self._unwritten, self._written_at = [], time.monotonic()
        self._fallbacks_written += len(new)
        with (process.own_folder() / f"{CURVE_FILE}-{self._training.rank}").open("ab") as file:
            file.write(encode(CurvePart(self._training.rank, losses, fallbacks, status)))
