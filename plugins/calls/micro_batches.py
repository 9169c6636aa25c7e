"""Save memory: run the model on a few parts of each batch in turn, with the same gradient.

If the loss is one of torch's own, inside the model or straight after it, each part's backward pass
follows its forward pass at once. With any other loss, the parts run without a graph, the script
computes its loss on the whole batch, and the backward pass runs each part again.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from perfadvisor import Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.deferred import Deferred, Ending, Expression, replace_forward

from .combining import USES_BATCH_NORM, Combination, Rule, combine, find_combination, run_counting
from .losses import LossCall
from .recomputing import FinishedPart, Recomputation
from .rows import ModelCall, random_state, uses_batch_statistics, without_gradients

NAME = "micro_batches"
_COUNTS = (2, 3, 4, 8, 16, 32, 64)


@dataclass
class _State:
    #: For each model and layout of its arguments: how its outputs combine, or why they do not.
    combinations: WeakKeyDictionary[nn.Module, dict[str, Combination | str]] = field(
        default_factory=WeakKeyDictionary
    )
    rows: int = 0
    is_inside: bool = False
    was_split: bool = False
    recomputes: bool = False


_states: WeakKeyDictionary[Training, _State] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name=NAME,
        summary="less memory: each batch runs in N parts, with the same gradient",
        aliases=("micro_batch", "gradient_accumulation"),
        goal="memory",
        after=("activation_checkpointing",),
        conflicts=(
            *("compile", "compile_max_autotune", "compile_reduce_overhead"),
            *("cuda_graphs", "chunked_loss"),
        ),
        hurts="Small parts use a GPU less well. With a loss that is not one of torch's own, the "
        "forward pass runs twice. Dropout uses different random numbers.",
        edit="split each batch, and call backward() on each part's share of the loss",
        order=91,
        default_for=(),
    )


def _state_of(training: Training) -> _State:
    return _states.setdefault(training, _State())


def _call_directly(state: _State, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the model as a script would, so that other plugins act on it, but do not split again."""
    was_inside, state.is_inside = state.is_inside, True
    try:
        return model(*args, **kwargs)
    finally:
        state.is_inside = was_inside


def _call_of(model: nn.Module, args: Any, kwargs: Any) -> ModelCall:
    """Return the call, without a key-value cache: it would keep every part's activations."""
    parts = (type(layer).forward for layer in itertools.islice(model.modules(), 4))
    has_cache = any("use_cache" in inspect.signature(forward).parameters for forward in parts)
    takes_keywords = "input_ids" in kwargs and kwargs.get("use_cache") is None
    return ModelCall.of(
        args, kwargs | ({"use_cache": False} if has_cache and takes_keywords else {})
    )


def _combination(training: Training, model: nn.Module, call: ModelCall) -> Combination | str:
    state = _state_of(training)
    known = state.combinations.setdefault(model, {})
    if (key := str(call.layout)) not in known:
        forward = partial(_call_directly, state, model)
        known[key] = find_combination(model, forward, call, training.device)
        state.rows = max(state.rows, call.rows)
    # A script may begin to train its batch norm later.
    return USES_BATCH_NORM if uses_batch_statistics(model) else known[key]


class _UnknownShare(Exception):
    """A part has a loss, but nothing that its divisor counts."""


class _SplitCall:
    """One call of a model, run part by part."""

    def __init__(
        self, training: Training, model: nn.Module, call: ModelCall, how: Combination, count: int
    ) -> None:
        state, self._call, self._how = _state_of(training), call, how
        self._forward = partial(_call_directly, state, model)
        size = math.ceil(call.rows / count)
        self._slices = [slice(start, start + size) for start in range(0, call.rows, size)]
        weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        self._recomputation = Recomputation(weights, training.device)
        self._recomputation.on_recompute = partial(setattr, state, "recomputes", True)
        self._sums: list[Tensor | None] = [None] * len(weights)
        self._pieces: list[list[Any]] = []
        self._divisors: list[float] = []
        self._random_states: list[list[Tensor]] = []
        self._layout: Any = None
        #: The first part's outputs with their graph, until it is known how they are used.
        self._first: list[list[Any]] = []

    def _run_next(self) -> list[Any]:
        self._random_states.append(random_state(self._recomputation.device))
        rows, counts = self._slices[len(self._pieces)], Rule.WEIGHTED_MEAN in self._how.rules
        with self._recomputation.autocast():
            leaves, self._layout, divisor = run_counting(self._call, self._forward, rows, counts)
        means = (leaf for leaf, rule in zip(leaves, self._how.rules) if rule is Rule.WEIGHTED_MEAN)
        if not divisor and any(mean.nan_to_num() for mean in means):
            raise _UnknownShare
        self._pieces.append(toolkit.tree_map_only(Tensor, Tensor.detach, leaves))
        self._divisors.append(divisor)
        return leaves

    def _remaining(self) -> Iterator[list[Any]]:
        if self._first:
            yield self._first.pop()
        while len(self._pieces) < len(self._slices):
            yield self._run_next()

    def _backward(self, loss: Tensor, weight: float) -> None:
        with torch.no_grad():
            self._recomputation.add_gradients(self._sums, [loss], [torch.full_like(loss, weight)])

    def _shares(self, number: int) -> list[Any]:
        """Return what the part with this number contributes to each output."""
        shares: list[Any] = []
        for index, rule in enumerate(self._how.rules):
            if rule is Rule.CONCATENATE:
                lengths = [len(piece[index]) for piece in self._pieces[: number + 1]]
                shares.append(slice(sum(lengths[:-1]), sum(lengths)))
            else:
                mean_share = self._divisors[number] / (sum(self._divisors) or 1)
                shares.append(mean_share if rule is Rule.WEIGHTED_MEAN else 1.0)
        return shares

    def output(self) -> Any:
        """Run the parts that remain without a graph, and return the whole batch's output."""
        self._first.clear()
        with without_gradients():
            for _ in self._remaining():
                pass
        call, forward = self._call, self._forward
        self._recomputation.parts = [
            FinishedPart(lambda rows=rows: call.run(forward, rows)[0], state, self._shares(number))  # type: ignore[misc]
            for number, (rows, state) in enumerate(zip(self._slices, self._random_states))
        ]
        values = [
            combine(rule, pieces, self._divisors)
            for rule, *pieces in zip(self._how.rules, *self._pieces)
        ]
        self._pieces.clear()
        with torch.enable_grad():
            attached = self._recomputation.attach(values, self._how.differentiable)
        return toolkit.tree_unflatten(attached, self._layout)

    def with_inner_loss(self, index: int) -> Any:
        """Return the output of a model that computes its own loss, as the leaf `index`."""
        is_mean = self._how.rules[index] is Rule.WEIGHTED_MEAN
        for leaves in self._remaining():
            if weight := self._divisors[-1] if is_mean else 1.0:
                self._backward(leaves[index], weight)
            leaves.clear()
        total = (sum(self._divisors) or 1.0) if is_mean else 1.0
        for number, gradient in enumerate(self._sums):
            self._sums[number] = None if gradient is None else gradient / total
        self._recomputation.known = index, self._sums
        return self.output()

    def deferred(self) -> Any:
        """Return a stand-in for the model's one output tensor, to see which loss it goes into."""
        self._first = [self._run_next()]
        first = self._first[0][0]
        if len(first) != self._slices[0].stop or not self._layout.is_leaf():
            return self.output()
        # A stand-in is not cast to fp32 after `amp`'s forward pass, so that is done here.
        dtype = torch.promote_types(first.dtype, torch.float32)
        plan = _Predictions((self._call.rows, *first.shape[1:]), dtype, first.device, self)
        return Deferred(plan, lambda: self.output().to(dtype))

    def outer_loss(self, loss: LossCall, plan: _Predictions) -> Tensor:
        """Compute this loss of the predictions, and its gradients, part by part."""
        divisor, start, total = loss.divisor(), 0, torch.zeros((), device=plan.device)
        is_autocast = torch.is_autocast_enabled(plan.device.type)
        for leaves in self._remaining():
            predictions = leaves.pop().to(plan.dtype).reshape(-1, *plan.shape[1:])
            with torch.autocast(plan.device.type, enabled=is_autocast):
                part = loss.sum_over(predictions, slice(start, start + len(predictions)))
            self._backward(part, 1 / divisor)
            start, total = start + len(predictions), total + part.detach()
            del predictions, part
        known = Recomputation(self._recomputation.weights, plan.device, known=(0, self._sums))
        known.on_recompute = _refuse_second_pass
        return known.attach([total / divisor], [0])[0]  # type: ignore[no-any-return]

    @property
    def has_begun_only(self) -> bool:
        return bool(self._first)


def _refuse_second_pass() -> None:
    raise RuntimeError("micro_batches cannot go backward through one loss twice")


@dataclass(frozen=True, eq=False)
class _Predictions(Expression):
    """A model's output that has not been computed, perhaps with its first dimensions merged."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    split: _SplitCall

    def after(self, name: str, args: Any, kwargs: Any) -> Expression | Ending | None:
        if not (self.is_first_of(args) and self.split.has_begun_only and torch.is_grad_enabled()):
            return None
        if (dtype := self.cast(name, args, kwargs)) is not None:
            return replace(self, dtype=dtype)
        if name in ("view", "reshape", "flatten", "squeeze") and not kwargs:
            shape = getattr(torch.empty(self.shape, device="meta"), name)(*args[1:]).shape
            keeps_rows = len(shape) > 0 and shape[0] % self.shape[0] == 0
            return replace(self, shape=tuple(shape)) if keeps_rows else None
        loss = LossCall.of(name, args, kwargs)
        if not (loss and len(loss.target) == self.shape[0] and loss.divisor()):
            return None
        is_broadcast = loss.target.is_floating_point() and loss.target.shape != self.shape
        return None if is_broadcast else partial(self.split.outer_loss, loss, self)


def _forward(
    training: Training, model: nn.Module, count: int, original: Any, *args: Any, **kwargs: Any
) -> Any:
    state = _state_of(training)
    if state.is_inside or not (model.training and torch.is_grad_enabled()):
        return original(*args, **kwargs)
    call = _call_of(model, args, kwargs)
    if call.rows < 2 or not any(weight.requires_grad for weight in model.parameters()):
        return original(*args, **kwargs)
    if isinstance(how := _combination(training, model, call), str):
        training.step_aside(NAME, how)
        return original(*args, **kwargs)
    if not call.is_plain:
        return original(*args, **kwargs)
    state.was_split, split = True, _SplitCall(training, model, call, how, count)
    scalars = [index for index in how.differentiable if how.rules[index] is not Rule.CONCATENATE]
    try:
        # In fp16, a backward pass must wait for the loss scale, or small gradients would vanish.
        if how.uses_fp16 or len(scalars) > 1:
            return split.output()
        if scalars:
            return split.with_inner_loss(scalars[0])
        return split.deferred() if len(how.rules) == 1 and not training.replicas else split.output()
    except _UnknownShare:
        training.step_aside(NAME, "a part of a batch has a loss, but its divisor counts nothing")
    del split
    return original(*args, **kwargs)


def _patch(training: Training, model: nn.Module, run: Any, count: int = 0) -> Callable[[], object]:
    return replace_forward(model, partial(run, training, model, count))


def _examine(
    training: Training, model: nn.Module, _: int, original: Any, *args: Any, **kwargs: Any
) -> Any:
    call = _call_of(model, args, kwargs)
    is_trained = any(weight.requires_grad for weight in model.parameters())
    if (
        call.rows > 1
        and is_trained
        and torch.is_grad_enabled()
        and not _state_of(training).is_inside
    ):
        _combination(training, model, call)
    return original(*args, **kwargs)


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for model in training.models:
            patches.callback(_patch(training, model, _examine))
        yield
    _state_of(training)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in models use batch norm, which needs the whole batch"
    if toolkit.has_shards(training):
        return "it cannot collect sharded gradients; use the script's own accumulation"
    if training.is_real_run or training not in _states:
        return None
    found = [how for known in _states[training].combinations.values() for how in known.values()]
    if any(isinstance(how, Combination) for how in found):
        return None
    return str(found[0]) if found else "the model's inputs have no batch to split"


@hookimpl
def perfadvisor_choices(training: Training) -> list[str]:
    # The batches that were observed may have been made smaller, so that they fit.
    sizes = (toolkit.batch_size_of(loader) or 0 for loader in training.loaders)
    rows = max([_state_of(training).rows, *sizes])
    even = [count for count in _COUNTS if rows % count == 0 and count <= rows]
    counts = even if len(even) > 2 else [count for count in _COUNTS if count <= rows]
    return list(map(str, counts))


@hookimpl
def perfadvisor_model(model: nn.Module, training: Training, choice: str | None) -> None:
    if choice is not None and not (choice.isdecimal() and int(choice)):
        raise ValueError(f"{NAME}={choice} is not a count; write it like {NAME}=4")
    if training.host == "script" and not toolkit.has_shards(training):
        _patch(training, model, _forward, int(choice or 2))


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return _state_of(training).was_split


@hookimpl
def perfadvisor_detail(training: Training) -> str | None:
    twice = "the forward pass runs twice" if _state_of(training).recomputes else None
    return training.stepped_aside.get(NAME) or twice
