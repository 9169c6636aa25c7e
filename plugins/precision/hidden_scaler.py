"""Scales the loss without the script seeing it: gradients are unscaled after each backward pass.

So, unlike with GradScaler, the script's own clipping, logging and accumulation see true gradients.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from perfadvisor import Training, toolkit
from perfadvisor.toolkit import upstream_leaves

#: These are GradScaler's defaults.
INITIAL_SCALE, GROWTH_INTERVAL = 2.0**16, 2000


def leaves_of(loss: Tensor, training: Training) -> list[Tensor]:
    # A reentrant checkpoint hides its weights from the graph.
    weights = (weight for model in training.models for weight in model.parameters())
    return list({id(leaf): leaf for leaf in (*upstream_leaves([loss]), *weights)}.values())


def _gradients(leaves: list[Tensor]) -> list[list[Tensor]]:
    """Return the leaves' gradients, grouped by device and type."""
    groups = defaultdict(list)
    for gradient in (leaf.grad for leaf in leaves if leaf.grad is not None):
        values = toolkit.stored_values(gradient)
        groups[values.device, values.dtype].append(values)
    return list(groups.values())


class HiddenScaler:
    def __init__(self) -> None:
        self.scale = INITIAL_SCALE
        self._good_passes = 0
        self._had_good_pass = False
        #: The ids of the weights whose gradients overflowed since their last update.
        self._lost: set[int] = set()
        #: Each running statistic, with its value after the last pass that did not overflow.
        self._statistics: dict[Tensor, Tensor] = {}
        self._models_seen = 0
        register_optimizer_step_post_hook(self._forget_lost)

    def keep_statistics(self, training: Training) -> None:
        """Save the running statistics before a forward pass. An overflow would corrupt them."""
        if self._models_seen != len(training.models):
            self._models_seen = len(training.models)
            buffers = (named for model in training.models for named in model.named_buffers())
            running = (buffer for name, buffer in buffers if "running_" in name)
            self._statistics = {buffer: buffer.clone() for buffer in running}

    @torch.no_grad()
    def _settle_statistics(self, overflowed: bool) -> None:
        """Restore the statistics that an overflow made non-finite, and save the current ones."""
        if overflowed:
            for current, saved in self._statistics.items():
                current.data.copy_(torch.where(current.isfinite(), current, saved))
        if self._statistics:
            toolkit.foreach_copy_(list(self._statistics.values()), list(self._statistics))

    @contextlib.contextmanager
    def hiding_lost_gradients(self, training: Training) -> Iterator[None]:
        """Hide overflowed gradients during an update.

        An update with a closure cannot be skipped, but it does skip any weight that has no
        gradient.
        """
        ranks_agree = training.ranks == 1 or bool(training.replicas)
        groups = (group for optimizer in training.optimizers for group in optimizer.param_groups)
        weights = (
            (w for group in groups for w in group["params"]) if self._lost and ranks_agree else ()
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
            self._lost -= {
                id(weight) for group in optimizer.param_groups for weight in group["params"]
            }

    def backward(
        self, loss: Tensor, leaves: list[Tensor], retain_graph: bool, training: Training
    ) -> None:
        with torch.no_grad():
            for accumulated in _gradients(leaves):
                toolkit.foreach_mul_(accumulated, self.scale)
        (loss * self.scale).backward(retain_graph=retain_graph)
        overflows = []
        for group in _gradients(leaves):
            found_inf, inverse_scale = (
                torch.full((), value, dtype=torch.float32, device=group[0].device)
                for value in (0.0, 1 / self.scale)
            )
            toolkit.unscale_and_check(group, found_inf, inverse_scale)
            overflows.append(found_inf)
        # All ranks must keep the same scale, so it adapts only once an all-reduce has spread any
        # overflow.
        if all(replica.require_backward_grad_sync for replica in training.replicas):
            self._adapt(any(map(bool, overflows)), leaves)

    def _adapt(self, overflowed: bool, leaves: list[Tensor]) -> None:
        self._settle_statistics(overflowed)
        if overflowed:
            for gradient in (leaf.grad for leaf in leaves if leaf.grad is not None):
                gradient.zero_()
            self._lost.update(map(id, leaves))
            self.scale /= 2 if self._had_good_pass else 4
        self._had_good_pass |= not overflowed
        self._good_passes = 0 if overflowed else self._good_passes + 1
        if self._good_passes == GROWTH_INTERVAL:
            self.scale, self._good_passes = 2 * self.scale, 0

    def skips(self, optimizer: torch.optim.Optimizer, training: Training) -> bool:
        """Whether this update must be skipped, because some of its gradients overflowed."""
        if not self._lost:
            return False
        weight_ids = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        lost, self._lost = self._lost & weight_ids, self._lost - weight_ids
        # Without DDP, only this rank knows of the overflow. A step with zeros keeps the ranks in
        # sync.
        skips = bool(lost) and (training.ranks == 1 or bool(training.replicas))
        training.skipped_updates += skips
        return skips
