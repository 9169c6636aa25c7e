"""Finds out how a model's outputs for parts of a batch combine into those for the whole batch.

It runs the model on three rows, and on one and two of them. If no rule reproduces the whole, the
rows depend on each other, as with in-batch negatives.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .losses import MeanLosses
from .recomputing import depends_only_on
from .rows import (
    PLAIN_TYPES,
    ModelCall,
    from_random_state,
    is_close,
    leaks_activations,
    noting_autocast,
    random_state,
    uses_batch_statistics,
    without_gradients,
)

TRIED_ROWS = 3
USES_BATCH_NORM = "batch norm over a part of the batch would be another training"


class Rule(enum.Enum):
    CONSTANT = enum.auto()
    CONCATENATE = enum.auto()
    SUM = enum.auto()
    #: A mean, in which each part counts by its loss function's divisor, such as its tokens.
    WEIGHTED_MEAN = enum.auto()


@dataclass
class Combination:
    rules: list[Rule]
    #: The indices of the outputs that have gradients.
    differentiable: list[int]
    uses_fp16: bool


def run_counting(
    call: ModelCall, forward: Callable[..., Any], rows: slice, counts: bool = True
) -> tuple[list[Any], Any, float]:
    """Run a part. Return its output's leaves and layout, and the divisor of its one mean loss."""
    losses = MeanLosses()
    with losses if counts else contextlib.nullcontext():
        leaves, layout = call.run(forward, rows)
    return leaves, layout, losses.divisor(leaves)


def combine(rule: Rule, pieces: Sequence[Any], divisors: Sequence[float]) -> Any:
    if rule is Rule.CONSTANT:
        return pieces[0]
    if rule is Rule.CONCATENATE:
        return torch.cat(list(pieces))
    if rule is Rule.SUM:
        return sum(pieces[1:], pieces[0])
    total = sum(divisors)
    terms = [piece * (divisor / total) for piece, divisor in zip(pieces, divisors) if divisor]
    return sum(terms[1:], terms[0]) if terms else pieces[0]


def _rule_for(
    whole: Any, pieces: Sequence[Any], divisors: Sequence[float], is_coarse: bool
) -> Rule | None:
    if not isinstance(whole, Tensor):
        is_constant = type(whole) in PLAIN_TYPES and all(piece == whole for piece in pieces)
        return Rule.CONSTANT if is_constant else None
    if any(piece.shape[1:] != whole.shape[1:] for piece in pieces):
        return None
    rules = [Rule.WEIGHTED_MEAN] if any(divisors) else []
    for rule in [Rule.CONCATENATE] if whole.dim() else [*rules, Rule.SUM]:
        if is_close(combine(rule, pieces, divisors), whole, is_coarse):
            return rule
    return None


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Put the layers in eval mode. The outermost stay as they are: they choose the outputs."""
    count = len(list(model.parameters()))
    layers = [layer for layer in model.modules() if layer.training]
    layers = [layer for layer in layers if len(list(layer.parameters())) < count]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in layers:
            layer.training = True


def find_combination(
    model: nn.Module, forward: Callable[..., Any], call: ModelCall, device: torch.device
) -> Combination | str:
    """Return how the outputs combine, or why the batch cannot be split."""
    if uses_batch_statistics(model):
        return USES_BATCH_NORM
    if not call.is_plain:
        return "the model's inputs need gradients, or are not plain tensors"
    rows = min(TRIED_ROWS, call.rows)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if buffer.numel() < 2**16]
    with from_random_state(random_state(device), device), _without_dropout(model):
        try:
            first, _, first_divisor = run_counting(call, forward, slice(1))
            if leaks_activations(model) or not depends_only_on(first, list(model.parameters())):
                return "gradients also flow through the model's hooks or attributes"
            with without_gradients(), noting_autocast(device) as dtypes:
                rest, _, rest_divisor = run_counting(call, forward, slice(1, rows))
                whole, _ = call.run(forward, slice(rows))
        except (RuntimeError, ValueError, IndexError) as error:
            return f"the model cannot run on a part of the batch: {str(error)[:200]}"
    if changed := [(buffer, was) for buffer, was in buffers if not torch.equal(buffer, was)]:
        for buffer, was in changed:
            buffer.copy_(was)
        return "each call of the model changes its buffers"
    differentiable = [n for n, leaf in enumerate(first) if getattr(leaf, "requires_grad", False)]
    with torch.no_grad():
        rules = [
            _rule_for(leaf, pieces, [first_divisor, rest_divisor], bool(dtypes))
            for leaf, *pieces in zip(whole, first, rest)
        ]
    if None in rules or not (differentiable and len(whole) == len(first) == len(rest)):
        return (
            "its result is no plain sum or mean over the rows, so they may depend on each other, "
            "as with in-batch negatives"
        )
    return Combination([rule for rule in rules if rule], differentiable, torch.float16 in dtypes)
