"""Loss scaling that a script cannot see: each backward pass is scaled, and unscaled at its end.

So the script's own clipping, logging and accumulation find true gradients, unlike with GradScaler.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from perfadvisor import Training, toolkit
from perfadvisor.toolkit import leaves_behind

#: As in GradScaler.
FIRST_SCALE, PASSES_TO_GROW = 2.0**16, 2000


def leaves_of(loss: Tensor, training: Training) -> list[Tensor]:
    # A reentrant checkpoint hides its weights from the graph.
    weights = (weight for model in training.models for weight in model.parameters())
    return list({id(each): each for each in (*leaves_behind([loss]), *weights)}.values())


def _gradients(leaves: list[Tensor]) -> list[list[Tensor]]:
    """By device and type."""
    groups = defaultdict(list)
    for gradient in (leaf.grad for leaf in leaves if leaf.grad is not None):
        values = toolkit.stored_values(gradient)
        groups[values.device, values.dtype].append(values)
    return list(groups.values())


class HiddenScaler:
    def __init__(self) -> None:
        self.scale = FIRST_SCALE
        self._good_passes = 0
        self._has_been_good = False
        #: The ids of the weights whose gradients were lost since their last update.
        self._lost: set[int] = set()
        #: Each running statistic, with its value after the last pass that did not overflow.
        self._statistics: dict[Tensor, Tensor] = {}
        self._models_seen = 0
        register_optimizer_step_post_hook(self._forget_lost)

    def keep_statistics(self, training: Training) -> None:
        """Before a forward pass. One infinite activation would stay in them for good."""
        if self._models_seen != len(training.models):
            self._models_seen = len(training.models)
            buffers = (each for model in training.models for each in model.named_buffers())
            running = (each for name, each in buffers if "running_" in name)
            self._statistics = {each: each.clone() for each in running}

    @torch.no_grad()
    def _settle_statistics(self, overflowed: bool) -> None:
        for live, kept in self._statistics.items() if overflowed else ():
            live.data.copy_(torch.where(live.isfinite(), live, kept))
        if self._statistics:
            toolkit.copy_each(list(self._statistics.values()), list(self._statistics))

    @contextlib.contextmanager
    def hiding_lost_gradients(self, training: Training) -> Iterator[None]:
        """An update with a closure cannot be skipped, but it leaves a weight with no gradient."""
        is_alike = training.ranks == 1 or bool(training.replicas)
        groups = (group for each in training.optimizers for group in each.param_groups)
        weights = (
            (w for group in groups for w in group["params"]) if self._lost and is_alike else ()
        )
        hidden = [(weight, weight.grad) for weight in weights if id(weight) in self._lost]
        for weight, _ in hidden:
            weight.grad = None
        try:
            yield
        finally:
            for weight, gradient in hidden:
                weight.grad = gradient

    def _forget_lost(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._lost:
            self._lost -= {id(each) for group in optimizer.param_groups for each in group["params"]}

    def backward(
        self, loss: Tensor, leaves: list[Tensor], retain_graph: bool, training: Training
    ) -> None:
        with torch.no_grad():
            for accumulated in _gradients(leaves):
                toolkit.multiply_each(accumulated, self.scale)
        (loss * self.scale).backward(retain_graph=retain_graph)
        overflows = []
        for group in _gradients(leaves):
            found, factor = (
                torch.full((), value, dtype=torch.float32, device=group[0].device)
                for value in (0.0, 1 / self.scale)
            )
            toolkit.unscale_and_check(group, found, factor)
            overflows.append(found)
        # Ranks must keep one scale, so an overflow waits until the all-reduce has shown it to all.
        if all(replica.require_backward_grad_sync for replica in training.replicas):
            self._adapt(any(map(bool, overflows)), leaves)

    def _adapt(self, overflowed: bool, leaves: list[Tensor]) -> None:
        self._settle_statistics(overflowed)
        if overflowed:
            for gradient in (leaf.grad for leaf in leaves if leaf.grad is not None):
                gradient.zero_()
            self._lost.update(map(id, leaves))
            self.scale /= 2 if self._has_been_good else 4
        self._has_been_good |= not overflowed
        self._good_passes = 0 if overflowed else self._good_passes + 1
        if self._good_passes == PASSES_TO_GROW:
            self.scale, self._good_passes = 2 * self.scale, 0

    def skips(self, optimizer: torch.optim.Optimizer, training: Training) -> bool:
        if not self._lost:
            return False
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        lost, self._lost = self._lost & own, self._lost - own
        # Without DDP only this rank knows of it, and a step with zeros keeps the ranks alike.
        skips = bool(lost) and (training.ranks == 1 or bool(training.replicas))
        training.skipped_updates += skips
        return skips
