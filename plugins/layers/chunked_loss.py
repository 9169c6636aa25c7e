"""A language model's output layer and its cross-entropy, a few rows at a time.

The logits, their softmax and its gradient are the largest tensors of a step. Each chunk's gradients
are computed with its loss, so no more than one chunk of them ever exists.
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

#: Logits with fewer values are no large part of any memory; and a chunk has about this many.
FEWEST_VALUES, CHUNK_VALUES = 2**21, {"cpu": 2**20, "cuda": 2**26}
#: Each chunk adds to the whole weight's gradient, so there must not be too many.
MOST_CHUNKS = 16
_LOSS_OPTIONS = ("weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")


@dataclass
class _Found:
    why_not: str | None = None
    is_on: bool = False
    #: How the last loss was computed.
    how: str = ""


_found: WeakKeyDictionary[Training, _Found] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="chunked_loss",
        summary="the output layer and its cross-entropy in chunks, by Liger where it is installed",
        aliases=("fused_linear_cross_entropy", "chunked_cross_entropy"),
        goal="both",
        conflicts=("cuda_graphs",),
        hurts="the logits no longer exist, and whatever reads them makes it step aside",
        edit="for each chunk of the last hidden states: cross_entropy(head(chunk), its labels, "
        'reduction="sum"), under checkpoint(); or Liger\'s LigerFusedLinearCrossEntropyLoss',
        saves={"forward": 0.1, "backward": 0.1},
        order=24,
        default_for=("script",),
    )


class _InChunks(torch.autograd.Function):
    """The sum of the rows' losses. With a sum, no gradient is so small that fp16 loses it."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        labels, options, size = rest
        kind, total = result_type(rows), rows.new_zeros((), dtype=torch.float32)
        of_rows = torch.empty_like(rows)
        own = [None if each is None else each.detach().to(kind) for each in (weight, bias)]
        trained = [e for e, needs in zip(own, context.needs_input_grad[1:3]) if needs]
        sums = [torch.zeros_like(e.requires_grad_(), dtype=torch.float32) for e in trained]  # type: ignore[union-attr]
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            with torch.enable_grad():
                chunk = rows[part].detach().to(kind).requires_grad_()
                logits = nn.functional.linear(chunk, *own)  # type: ignore[arg-type]
                wide = logits.to(torch.promote_types(kind, torch.float32))
                loss = nn.functional.cross_entropy(wide, labels[part], reduction="sum", **options)
                of_rows[part], *others = torch.autograd.grad(loss, [chunk, *trained])  # type: ignore[arg-type]
            for so_far, other in zip(sums, others):
                so_far += other
            total += loss.detach()
        context.save_for_backward(of_rows, *sums)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, arriving: Tensor) -> Any:
        of_rows, *sums = (each * arriving for each in context.saved_tensors)
        of_layer = [sums.pop(0) if needs else None for needs in context.needs_input_grad[1:3]]
        return of_rows, *of_layer, None, None, None


@dataclass(frozen=True, eq=False)
class Logits(Expression):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    #: What the output layer was given, reshaped and sliced as the logits have been since.
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    found: _Found
    #: The type that the layer would have computed in, where the script called it.
    kind: torch.dtype
    #: The classes have been moved to the second place, as cross-entropy wants them.
    is_turned: bool = False

    def after(self, name: str, args: Any, kwargs: Any) -> Expression | Ending | None:
        if not self.is_first_of(args):
            return None
        if (kind := self.cast(name, args, kwargs)) is not None:
            return replace(self, dtype=kind)
        if name == "cross_entropy":
            return self._ending(args, kwargs)
        rest = tuple(args[1] if len(args) == 2 and isinstance(args[1], (tuple, list)) else args[1:])
        dims = len(self.shape)
        if self.is_turned or kwargs:
            return None
        if dims == 3 and _turns(name, rest):
            first, second, classes = self.shape
            return replace(self, shape=(first, classes, second), is_turned=True)
        hidden = self._rearranged(name, rest)
        if hidden is None:
            return None
        return replace(self, hidden=hidden, shape=(*hidden.shape[:-1], self.shape[-1]))

    def as_cast(self) -> torch.autocast:
        is_half = self.kind in (torch.float16, torch.bfloat16)
        return torch.autocast(self.device.type, self.kind if is_half else None, is_half)

    def _rearranged(self, name: str, rest: Any) -> Tensor | None:
        hidden, dims = self.hidden, len(self.shape)
        if name in ("view", "reshape") and len(rest) > 1:
            has_all_rows = math.prod(rest[:-1]) == math.prod(self.shape[:-1])
            if rest[-1] == self.shape[-1] or (rest[-1] == -1 and has_all_rows):
                return hidden.reshape(*rest[:-1], hidden.shape[-1])
        if name == "flatten" and len(rest) == 2 and rest[1] % dims < dims - 1:
            return hidden.flatten(*rest)
        if name == "getitem" and all(each is ... or type(each) in (slice, int) for each in rest):
            reaches_classes = len(rest) == dims or any(each is ... for each in rest)
            return None if reaches_classes and rest[-1] != slice(None) else hidden[rest]
        return None

    def _ending(self, args: Any, kwargs: Any) -> Ending | None:
        labels = argument(args, kwargs, 1, "target")
        options = dict(zip(_LOSS_OPTIONS, args[2:]), **kwargs)
        reduction = options.get("reduction", "mean")
        is_plain = all(options.get(name) is None for name in ("weight", "size_average", "reduce"))
        has_labels = isinstance(labels, Tensor) and not labels.is_floating_point()
        if not (is_plain and has_labels and reduction in ("mean", "sum")):
            return None
        kept = {"ignore_index": options.get("ignore_index", -100)}
        kept["label_smoothing"] = options.get("label_smoothing", 0.0)
        fits = self.is_turned or len(self.shape) == 2
        return (lambda: _loss(self, labels.flatten(), reduction, kept)) if fits else None


def _turns(name: str, rest: Any) -> bool:
    if name not in ("transpose", "permute"):
        return False
    places = [each % 3 for each in rest]
    return places == [0, 2, 1] if name == "permute" else sorted(places) == [1, 2]


def _loss(logits: Logits, labels: Tensor, reduction: str, options: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling():  # which cannot follow a gradient in a forward pass
        return torch.compiler.disable(_loss)(logits, labels, reduction, options)
    rows, weight = logits.hidden.flatten(0, -2), logits.weight
    if rows.is_cuda and importlib.util.find_spec("liger_kernel"):
        logits.found.how = "by Liger's kernels"
        fused = importlib.import_module(
            "liger_kernel.transformers"
        ).LigerFusedLinearCrossEntropyLoss
        with logits.as_cast():
            return fused(reduction=reduction, **options)(weight, rows, labels, logits.bias)
    chunks = min(MOST_CHUNKS, len(rows) * len(weight) / CHUNK_VALUES.get(rows.device.type, 2**26))
    size = math.ceil(len(rows) / max(2, chunks)) or 1
    logits.found.how = f"in chunks of {size:,} tokens"
    with logits.as_cast():
        total = _InChunks.apply(rows, weight, logits.bias, labels, options, size)
    return total / (labels != options["ignore_index"]).sum() if reduction == "mean" else total


def _plan(found: _Found, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Logits:
    shape = (*hidden.shape[:-1], len(weight))
    kind = result_type(hidden)
    return Logits(shape, kind, hidden.device, hidden, weight, bias, found, kind)


def _put_off(training: Training, head: nn.Linear, usual: Any, hidden: Tensor) -> Any:
    if not (head.training and torch.is_grad_enabled()) or "chunked_loss" in training.stepped_aside:
        return usual(hidden)

    def as_written() -> Any:
        training.step_aside("chunked_loss", "the script reads the logits, which are computed now")
        with plan.as_cast():
            return usual(hidden)

    plan = _plan(_found[training], hidden, head.weight, head.bias)
    return Deferred(plan, as_written)


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    found = _found.setdefault(training, _Found())

    def begin(name: str, args: Any, kwargs: Any, result: Any) -> tuple[Expression, Tensor] | None:
        is_large = name == "linear" and not kwargs and result.numel() >= FEWEST_VALUES
        # Only one that widens this much is worth holding on to.
        is_head = is_large and result.shape[-1] > 4 * args[0].shape[-1]
        return (_plan(found, *args), result) if is_head else None

    with Shadows(begin).following() as shadows:
        yield
    ended = [each for each in shadows.trails if each.endings and type(each.module) is nn.Linear]
    heads = {each.module for each in ended} - {e.module for e in ended if e.has_other_uses}
    if not heads:
        found.why_not = "no output layer of many classes leads straight to a cross-entropy"
        found.why_not = "the script reads the logits too" if ended else found.why_not
    for head in heads if found.is_on and not perfadvisor_unavailable(training) else ():
        replace_forward(head, partial(_put_off, training, head))


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in models have few classes"
    if has_shards(training):
        return "the output layer's weight is sharded again before the loss would use it"
    if any(each.find_unused_parameters or each.static_graph for each in training.replicas):
        return "DDP would look for the output layer's weight behind logits that do not exist"
    return _found.get(training, _Found()).why_not


@hookimpl
def perfadvisor_setup(training: Training) -> None:
    _found[training] = _Found(is_on=True)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(_found.get(training, _Found()).how) and "chunked_loss" not in training.stepped_aside


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    return training.stepped_aside.get("chunked_loss") or _found.get(training, _Found()).how
