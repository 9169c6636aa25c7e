"""The training step of the reference workload."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from perfadvisor.protocol import EPOCH_START, WAITING
from perfadvisor.worker import torch_compat
from perfadvisor.worker.checking.check import Check
from perfadvisor.worker.phases import Phases
from perfadvisor.workload.config import Config
from perfadvisor.workload.data import training_loader
from perfadvisor.workload.models import build


class Trainer:
    def __init__(
        self, config: Config, data: Path, classes: int, phases: Phases, check: Check | None = None
    ) -> None:
        self.phases, self.stack, self.check = phases, phases.stack, check
        training = self.stack.training
        self.config, self.device = config, training.device
        torch.backends.cudnn.benchmark = False
        self.stack.each("setup")

        torch.manual_seed(config.seed)
        self.model = build(config.model, classes).to(self.device)
        #: The state dict's keys, taken before a plugin can wrap a layer and so rename it.
        self.plain_names = list(self.model.state_dict())
        training.models.append(self.model)
        # This hook precedes the optimizer and DDP, which silently go wrong if layouts change later.
        self.stack.each("model", model=self.model)
        if check:
            for layer in self.model.modules():
                if not list(layer.children()):  # a plugin may enter autocast anywhere
                    layer.register_forward_pre_hook(check.saw_forward)
        self.parameters = list(self.model.parameters())

        plain_sgd = torch.optim.SGD(
            self.parameters,
            lr=config.lr,
            momentum=config.momentum,
            weight_decay=config.weight_decay,
            nesterov=config.nesterov,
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
            training.replicas.append(self.replica)
            self.stack.each("replica", replica=self.replica)

        if check:
            check.keep_start()

        self.loader, self.sampler = training_loader(data, config, training)
        training.loaders.append(self.loader)
        self.stack.each("loader", loader=self.loader)
        self.steps_per_epoch = len(self.loader)
        self.steps_done = 0
        self.batch_size = 0
        #: The last step's inputs, outputs and labels, if `keep_last` asks for them.
        self.last: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None
        self.keep_last = False
        self._batches: Iterator[Any] | None = None

    def go_to(self, step: int) -> None:
        self.steps_done, self._batches = step, None

    def stop_loading(self) -> None:
        """End the loader's workers, which Python would otherwise wait for at exit."""
        self._batches = None
        torch_compat.shut_down_loader_workers(self.loader)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)  # a CUDA graph reads this very tensor
            else:
                group["lr"] = rate

    def time_waiting(self) -> None:
        """Time the wait for other ranks as its own phase. DDP hides it in forward and backward."""
        clock = self.phases.clock
        # The first layer's gradient comes last, so the rest of `backward` is the all-reduce.
        self.parameters[0].register_post_accumulate_grad_hook(
            lambda _: clock.switch(WAITING) and None
        )

        def send_timed(send_buffers: Callable[[], None]) -> None:
            outer = clock.switch(WAITING)
            send_buffers()
            clock.switch(outer)

        torch_compat.wrap_buffer_sync(self.replica, send_timed)

    def step(self) -> torch.Tensor:
        phases = self.phases
        epoch, iteration = divmod(self.steps_done, self.steps_per_epoch)
        phases.begin_step(epoch, iteration)
        with phases.data:
            images, labels = self._next_batch(epoch, iteration)
        replaced = None
        if self.stack.has("step"):
            with phases.as_one():
                arguments = {"compute": self._compute, "inputs": images, "labels": labels}
                replaced = self.stack.handled("step", None, **arguments)
        loss, outputs = replaced or self._compute(images, labels)
        phases.end_step()
        self.steps_done += 1
        if self.keep_last:
            self.last = images, outputs, labels
        return loss

    def _compute(
        self, images: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        phases, stack, check = self.phases, self.stack, self.check
        with phases.zero_grad:
            if not stack.handled("zero_grad", parameters=self.parameters, fills=True):
                # Clear through the model. A fused optimizer would batch this, and so be credited
                # with a gain that belongs to a later rung.
                self.model.zero_grad(set_to_none=False)
        if check:
            check.saw_cleared(self.parameters)
        phases.ranges.push("forward/loss/backward")
        with phases.forward:
            if check:
                check.saw_forward()
            outputs = self.replica(images)
            loss = cross_entropy(outputs, labels)
        with phases.backward:
            if not stack.handled("backward", loss=loss, retain_graph=False):
                loss.backward()
        phases.ranges.pop()
        with phases.optimizer:
            if not stack.handled("optimizer_step", optimizer=self.optimizer):
                self.optimizer.step()
        return loss.detach(), outputs.detach()

    def _next_batch(self, epoch: int, iteration: int) -> tuple[torch.Tensor, torch.Tensor]:
        if iteration == 0 or self._batches is None:
            self.phases.clock.pause(EPOCH_START)
            self._batches = None  # lets the last epoch's workers end
            self.sampler.set_epoch(epoch)
            self.sampler.skip = iteration * self.config.batch_size // self.sampler.num_replicas
            self._batches = iter(self.loader)
        batch = next(self._batches)
        self.phases.clock.resume()
        if self.check:
            with self.phases.clock.excluding_checks():
                self.check.saw_loaded(batch)
        batch = self.stack.chain("batch", "batch", batch)
        if self.check:
            with self.phases.clock.excluding_checks():
                self.check.saw_used(batch)
        images, labels = batch
        self.batch_size = labels.shape[0]
        return self.stack.chain("input", "tensor", images.to(self.device)), labels.to(self.device)
