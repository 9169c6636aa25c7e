"""Compute a language model's output layer and its cross-entropy a few rows at a time.

The logits, their softmax and its gradient are the largest tensors of a step. Here each chunk's
gradients are computed along with its loss, so only one chunk of those tensors exists at a time.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from perfadvisor import Optimization, Training, hookimpl
from perfadvisor.toolkit import has_shards
from perfadvisor.toolkit.deferred import (
    Deferred,
    Ending,
    Expression,
    Shadows,
    argument,
    replace_forward,
    result_type,
)

#: Logits with fewer values than this take too little memory to be worth chunking.
MIN_VALUES = 2**21
#: A chunk of logits has about this many values.
CHUNK_VALUES = {"cpu": 2**20, "cuda": 2**26}
#: Each chunk adds to the whole weight's gradient, so there must not be too many.
MAX_CHUNKS = 16
_LOSS_OPTIONS = ("weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")


@dataclass
class _State:
    why_not: str | None = None
    is_on: bool = False
    #: How the last loss was computed.
    method: str = ""


_states: WeakKeyDictionary[Training, _State] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="chunked_loss",
        summary="the output layer and its cross-entropy in chunks, by Liger where it is installed",
        aliases=("fused_linear_cross_entropy", "chunked_cross_entropy"),
        goal="both",
        conflicts=("cuda_graphs",),
        hurts="The full logits are never computed, so the plugin falls back if the script reads "
        "them.",
        edit="for each chunk of the last hidden states: cross_entropy(head(chunk), its labels, "
        'reduction="sum"), under checkpoint(); or Liger\'s LigerFusedLinearCrossEntropyLoss',
        saves={"forward": 0.1, "backward": 0.1},
        order=24,
        default_for=("script",),
    )


class _InChunks(torch.autograd.Function):
    """Computes the sum of the rows' losses. A mean could make gradients underflow in fp16."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        labels, options, size = rest
        dtype = result_type(rows)
        total = rows.new_zeros((), dtype=torch.float32)
        grad_rows = torch.empty_like(rows)
        parameters = [
            None if tensor is None else tensor.detach().to(dtype) for tensor in (weight, bias)
        ]
        trained = [
            tensor for tensor, needs in zip(parameters, context.needs_input_grad[1:3]) if needs
        ]
        grad_sums = [
            torch.zeros_like(tensor.requires_grad_(), dtype=torch.float32)  # type: ignore[union-attr]
            for tensor in trained
        ]
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            with torch.enable_grad():
                chunk = rows[part].detach().to(dtype).requires_grad_()
                logits = nn.functional.linear(chunk, *parameters)  # type: ignore[arg-type]
                upcast = logits.to(torch.promote_types(dtype, torch.float32))
                loss = nn.functional.cross_entropy(upcast, labels[part], reduction="sum", **options)
                grad_rows[part], *gradients = torch.autograd.grad(loss, [chunk, *trained])  # type: ignore[arg-type]
            for grad_sum, gradient in zip(grad_sums, gradients):
                grad_sum += gradient
            total += loss.detach()
        context.save_for_backward(grad_rows, *grad_sums)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad_output: Tensor) -> Any:
        grad_rows, *grad_sums = (saved * grad_output for saved in context.saved_tensors)
        grad_parameters = [
            grad_sums.pop(0) if needs else None for needs in context.needs_input_grad[1:3]
        ]
        return grad_rows, *grad_parameters, None, None, None


@dataclass(frozen=True, eq=False)
class Logits(Expression):
    """The output layer's result, not computed yet, with the reshaping applied to it so far."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    #: The output layer's input, reshaped and sliced in the same way as the logits.
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    state: _State
    #: The type that the layer would have computed in, where the script called it.
    compute_dtype: torch.dtype
    #: Whether the classes have been moved to dimension 1, where cross-entropy expects them.
    is_transposed: bool = False

    def after(self, name: str, args: Any, kwargs: Any) -> Expression | Ending | None:
        if not self.is_first_of(args):
            return None
        if (dtype := self.cast(name, args, kwargs)) is not None:
            return replace(self, dtype=dtype)
        if name == "cross_entropy":
            return self._ending(args, kwargs)
        rest = tuple(args[1] if len(args) == 2 and isinstance(args[1], (tuple, list)) else args[1:])
        dims = len(self.shape)
        if self.is_transposed or kwargs:
            return None
        if dims == 3 and _is_transpose(name, rest):
            first, second, classes = self.shape
            return replace(self, shape=(first, classes, second), is_transposed=True)
        hidden = self._rearranged(name, rest)
        if hidden is None:
            return None
        return replace(self, hidden=hidden, shape=(*hidden.shape[:-1], self.shape[-1]))

    def original_autocast(self) -> torch.autocast:
        is_half = self.compute_dtype in (torch.float16, torch.bfloat16)
        return torch.autocast(self.device.type, self.compute_dtype if is_half else None, is_half)

    def _rearranged(self, name: str, rest: Any) -> Tensor | None:
        """Apply a reshape or slice to the hidden states. Return None if it affects the classes."""
        hidden, dims = self.hidden, len(self.shape)
        if name in ("view", "reshape") and len(rest) > 1:
            has_all_rows = math.prod(rest[:-1]) == math.prod(self.shape[:-1])
            if rest[-1] == self.shape[-1] or (rest[-1] == -1 and has_all_rows):
                return hidden.reshape(*rest[:-1], hidden.shape[-1])
        if name == "flatten" and len(rest) == 2 and rest[1] % dims < dims - 1:
            return hidden.flatten(*rest)
        if name == "getitem" and all(index is ... or type(index) in (slice, int) for index in rest):
            reaches_classes = len(rest) == dims or any(index is ... for index in rest)
            return None if reaches_classes and rest[-1] != slice(None) else hidden[rest]
        return None

    def _ending(self, args: Any, kwargs: Any) -> Ending | None:
        """Return a function that computes this cross-entropy in chunks, or None if it cannot."""
        labels = argument(args, kwargs, 1, "target")
        options = dict(zip(_LOSS_OPTIONS, args[2:]), **kwargs)
        reduction = options.get("reduction", "mean")
        is_unweighted = all(
            options.get(name) is None for name in ("weight", "size_average", "reduce")
        )
        has_labels = isinstance(labels, Tensor) and not labels.is_floating_point()
        if not (is_unweighted and has_labels and reduction in ("mean", "sum")):
            return None
        loss_options = {"ignore_index": options.get("ignore_index", -100)}
        loss_options["label_smoothing"] = options.get("label_smoothing", 0.0)
        fits = self.is_transposed or len(self.shape) == 2
        return (lambda: _loss(self, labels.flatten(), reduction, loss_options)) if fits else None


def _is_transpose(name: str, rest: Any) -> bool:
    """Whether this call swaps the last two of three dimensions."""
    if name not in ("transpose", "permute"):
        return False
    dims = [dim % 3 for dim in rest]
    return dims == [0, 2, 1] if name == "permute" else sorted(dims) == [1, 2]


def _loss(logits: Logits, labels: Tensor, reduction: str, options: dict[str, Any]) -> Any:
    # Dynamo cannot trace a gradient that is computed inside a forward pass.
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_loss)(logits, labels, reduction, options)
    rows, weight = logits.hidden.flatten(0, -2), logits.weight
    if rows.is_cuda and importlib.util.find_spec("liger_kernel"):
        logits.state.method = "by Liger's kernels"
        fused = importlib.import_module(
            "liger_kernel.transformers"
        ).LigerFusedLinearCrossEntropyLoss
        with logits.original_autocast():
            return fused(reduction=reduction, **options)(weight, rows, labels, logits.bias)
    chunks = min(MAX_CHUNKS, len(rows) * len(weight) / CHUNK_VALUES.get(rows.device.type, 2**26))
    size = math.ceil(len(rows) / max(2, chunks)) or 1
    logits.state.method = f"in chunks of {size:,} tokens"
    with logits.original_autocast():
        total = _InChunks.apply(rows, weight, logits.bias, labels, options, size)
    return total / (labels != options["ignore_index"]).sum() if reduction == "mean" else total


def _plan(state: _State, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Logits:
    shape = (*hidden.shape[:-1], len(weight))
    dtype = result_type(hidden)
    return Logits(shape, dtype, hidden.device, hidden, weight, bias, state, dtype)


def _deferred_forward(training: Training, head: nn.Linear, original: Any, hidden: Tensor) -> Any:
    """Replace the output layer's forward pass, and defer its logits while training."""
    if not (head.training and torch.is_grad_enabled()) or "chunked_loss" in training.stepped_aside:
        return original(hidden)

    def as_written() -> Any:
        training.step_aside("chunked_loss", "the script reads the logits, so they must be computed")
        with plan.original_autocast():
            return original(hidden)

    plan = _plan(_states[training], hidden, head.weight, head.bias)
    return Deferred(plan, as_written)


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    state = _states.setdefault(training, _State())

    def begin(name: str, args: Any, kwargs: Any, result: Any) -> tuple[Expression, Tensor] | None:
        is_large = name == "linear" and not kwargs and result.numel() >= MIN_VALUES
        # Only a layer that widens its input this much is worth following.
        is_head = is_large and result.shape[-1] > 4 * args[0].shape[-1]
        return (_plan(state, *args), result) if is_head else None

    with Shadows(begin).following() as shadows:
        yield
    ended = [trail for trail in shadows.trails if trail.endings and type(trail.module) is nn.Linear]
    also_read = {trail.module for trail in ended if trail.has_other_uses}
    heads = {trail.module for trail in ended} - also_read
    if not heads and ended:
        state.why_not = "the script reads the logits too"
    elif not heads:
        state.why_not = "no output layer with many classes leads straight to a cross-entropy"
    if state.is_on and not perfadvisor_unavailable(training):
        for head in heads:
            replace_forward(head, partial(_deferred_forward, training, head))


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in models have few classes"
    if has_shards(training):
        return "the output layer's weight is sharded again before the loss would use it"
    if any(replica.find_unused_parameters or replica.static_graph for replica in training.replicas):
        return "without the logits, DDP would take the output layer's weight for unused"
    return _states.get(training, _State()).why_not


@hookimpl
def perfadvisor_setup(training: Training) -> None:
    _states[training] = _State(is_on=True)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return (
        bool(_states.get(training, _State()).method)
        and "chunked_loss" not in training.stepped_aside
    )


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    return training.stepped_aside.get("chunked_loss") or _states.get(training, _State()).method
