"""The training step of the reference workload."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from perfadvisor.worker.check import Check
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.process import EPOCH_START
from perfadvisor.workload.config import Config
from perfadvisor.workload.data import training_loader
from perfadvisor.workload.models import BUILDERS


class Trainer:
    def __init__(
        self, config: Config, data: Path, classes: int, phases: Phases, check: Check | None = None
    ) -> None:
        self.phases, self.stack, self.check = phases, phases.stack, check
        training = self.stack.training
        self.device = training.device
        torch.backends.cudnn.benchmark = False
        self.stack.each("setup")

        torch.manual_seed(config.seed)
        self.model = BUILDERS[config.model](classes).to(self.device)
        training.models.append(self.model)
        # Before the optimizer and DDP, which both go wrong silently if layouts change under them.
        self.stack.each("model", model=self.model)
        for layer in self.model.modules() if check else ():
            if check and not list(layer.children()):  # a plugin may enter autocast anywhere
                layer.register_forward_pre_hook(check.saw_forward)
        self.parameters = list(self.model.parameters())

        plain_sgd = torch.optim.SGD(
            self.parameters,
            lr=config.lr,
            momentum=config.momentum,
            weight_decay=config.weight_decay,
            foreach=False,
        )
        self.optimizer = self.stack.chain("optimizer", "optimizer", plain_sgd)
        training.optimizers.append(self.optimizer)

        self.replica = self.model
        if torch.distributed.is_initialized():
            options: dict[str, Any] = {}
            if self.device.type == "cuda":
                options["device_ids"] = [self.device.index]
            self.stack.each("ddp", options=options)
            self.replica = DistributedDataParallel(self.model, **options)

        self.loader = training_loader(data, config, training)
        training.loaders.append(self.loader)
        self.stack.each("loader", loader=self.loader)
        self.steps_per_epoch = len(self.loader)
        self.steps_done = 0
        self.batch_size = 0
        self._batches: Iterator[Any] = iter(())

    def step(self) -> torch.Tensor:
        phases, stack, check = self.phases, self.stack, self.check
        epoch, iteration = divmod(self.steps_done, self.steps_per_epoch)
        phases.begin_step(epoch, iteration)
        with phases.data:
            images, labels = self._next_batch(epoch, iteration)
        with phases.zero_grad:
            if not stack.handled("zero_grad", parameters=self.parameters):
                # Through the model: a fused optimizer would batch this, and take a later gain.
                self.model.zero_grad(set_to_none=False)
        if check:
            check.saw_cleared(self.parameters)
        phases.ranges.push("forward/loss/backward")
        with phases.forward:
            if check:
                check.saw_forward()
            loss = cross_entropy(self.replica(images), labels)
        with phases.backward:
            if not stack.handled("backward", loss=loss):
                loss.backward()
        phases.ranges.pop()
        with phases.optimizer:
            if not stack.handled("optimizer_step", optimizer=self.optimizer):
                self.optimizer.step()
        phases.end_step()
        self.steps_done += 1
        return loss.detach()

    def _next_batch(self, epoch: int, iteration: int) -> tuple[torch.Tensor, torch.Tensor]:
        if iteration == 0:
            self.phases.clock.step_aside(EPOCH_START)
            next(self._batches, None)  # lets the last epoch's workers end
            self.loader.sampler.set_epoch(epoch)  # type: ignore[attr-defined]
            self._batches = iter(self.loader)
        batch = next(self._batches)
        if iteration == 0:
            self.phases.clock.step_back()
        if self.check:
            self.check.saw_loaded(batch)
        batch = self.stack.chain("batch", "batch", batch)
        if self.check:
            self.check.saw_used(batch)
        images, labels = batch
        self.batch_size = labels.shape[0]
        return self.stack.chain("input", "tensor", images.to(self.device)), labels.to(self.device)
