"""Gives outputs that were computed without a graph the gradients that they would have had.

A backward pass through such outputs runs the model again, one part of the batch at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from perfadvisor import toolkit

from .rows import from_random_state


@dataclass
class FinishedPart:
    """One part of a batch, after its forward pass."""

    #: Runs that pass again, and returns its output's leaves.
    run: Callable[[], list[Any]]
    random_state: list[Tensor]
    #: For each leaf: this part's rows in the whole output, or its weight in a scalar.
    shares: Sequence[Any]


@dataclass
class Recomputation:
    """What a backward pass needs for the outputs of one call."""

    weights: list[Tensor]
    device: torch.device
    parts: list[FinishedPart] = field(default_factory=list)
    #: The index of one scalar output, and its gradients if they are known already.
    known: tuple[int, list[Tensor | None]] | None = None
    on_recompute: Callable[[], object] = lambda: None

    def __post_init__(self) -> None:
        kind = self.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def autocast(self) -> torch.autocast:
        """Return the autocast setting of the original call."""
        return torch.autocast(*self._autocast)

    def add_gradients(
        self, sums: list[Tensor | None], outputs: list[Tensor], given: list[Tensor]
    ) -> None:
        """Run the backward pass of one part, and add the weights' gradients to `sums`."""
        keeps_graph = torch.is_grad_enabled()
        with torch.autocast(self.device.type, enabled=False):
            gradients = torch.autograd.grad(
                outputs, self.weights, given, create_graph=keeps_graph, allow_unused=True
            )
        for index, (total, gradient) in enumerate(zip(sums, gradients)):
            if gradient is not None:
                sums[index] = gradient if total is None else total + gradient

    def gradients(self, given: dict[int, Tensor]) -> list[Tensor | None]:
        """Return the weights' gradients, given those of the outputs by their index."""
        known, is_second_order = self.known, torch.is_grad_enabled()
        if known and list(given) == [known[0]] and not is_second_order:
            self.known, values = None, known[1]
            for index, value in enumerate(values):  # one at a time, so that no second copy exists
                values[index] = None if value is None else value * given[known[0]].to(value.dtype)
            return values
        self.on_recompute()
        sums: list[Tensor | None] = [None] * len(self.weights)
        for part in self.parts:
            same_dropout = from_random_state(part.random_state, self.device)
            with same_dropout, torch.enable_grad(), self.autocast():
                leaves = part.run()
            shares = {n: part.shares[n] for n in given if leaves[n].requires_grad}
            pieces = {
                n: given[n][share] if isinstance(share, slice) else given[n] * share
                for n, share in shares.items()
                if isinstance(share, slice) or share  # a part with no tokens has a NaN mean
            }
            if pieces:
                outputs = [leaves[n] for n in pieces]
                self.add_gradients(sums, outputs, [pieces[n].to(leaves[n].dtype) for n in pieces])
            del leaves
        return sums

    def attach(self, values: list[Any], differentiable: Sequence[int]) -> list[Any]:
        """Return `values`, of which those at these indices now lead back to the weights."""
        attached = _Attach.apply(self, {n: values[n] for n in differentiable}, *self.weights)
        by_index = dict(zip(differentiable, attached))
        return [by_index.get(index, value) for index, value in enumerate(values)]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, recomputation: Recomputation, values: dict[int, Tensor], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        context.recomputation, context.indices = recomputation, list(values)
        context.set_materialize_grads(False)
        context.versions = list(map(toolkit.count_writes, weights))
        return tuple(value.detach() for value in values.values())

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        recomputation = context.recomputation
        if context.versions != list(map(toolkit.count_writes, recomputation.weights)):
            raise RuntimeError(
                "a weight was changed in place between its forward and backward pass"
            )
        given = {n: value for n, value in zip(context.indices, gradients) if value is not None}
        return None, None, *recomputation.gradients(given)


def depends_only_on(outputs: list[Any], weights: list[Tensor]) -> bool:
    """Whether these weights are all the tensors that get gradients from the outputs."""
    ends = [leaf for leaf in outputs if isinstance(leaf, Tensor) and leaf.requires_grad]
    return set(map(id, toolkit.upstream_leaves(ends))) <= set(map(id, weights))
