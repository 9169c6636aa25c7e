"""Validate without recording a graph, in a script that has left gradients on.

The outputs still lead back to the weights. If the script does run a backward pass from them, the
model runs again with gradients, and the plugin leaves that model alone from then on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from perfadvisor import Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.deferred import replace_forward

from .recomputing import FinishedPart, Recomputation, depends_only_on
from .rows import PLAIN_TYPES, ModelCall, leaks_activations, random_state, without_gradients

NAME = "no_grad_validation"


@dataclass
class _State:
    is_off: bool = False
    #: For each layout of the arguments, the indices of the outputs that have gradients.
    differentiable: dict[str, list[int]] = field(default_factory=dict)


_states: WeakKeyDictionary[nn.Module, _State] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name=NAME,
        summary="no autograd graph in validation",
        aliases=("no_grad",),
        changes="nothing",
        goal="both",
        conflicts=("compile", "compile_max_autotune", "compile_reduce_overhead"),
        hurts="If validation needs gradients, its first batch is computed twice.",
        edit="with torch.no_grad(): around the validation loop",
        saves={"validation": 0.3},
        order=3,
        default_for=(),
    )


@contextlib.contextmanager
def _like_training() -> Iterator[None]:
    """Keep torch's transformer layers off their inference path, which zeroes padded positions."""
    was_on = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with without_gradients():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_on)


def _forward(model: nn.Module, training: Training, original: Any, *args: Any, **kwargs: Any) -> Any:
    state = _states[model]
    if model.training or state.is_off or not torch.is_grad_enabled():
        return original(*args, **kwargs)
    call = ModelCall.of(args, kwargs)
    weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
    if not (weights and call.is_plain) or any(layer.training for layer in model.modules()):
        return original(*args, **kwargs)

    def fall_back(why: str) -> None:
        state.is_off = True
        training.step_aside(NAME, why)

    # The first call runs as written, to show what its outputs depend on.
    if (differentiable := state.differentiable.get(str(call.layout))) is None:
        leaves, layout = call.run(original)
        is_simple = all(isinstance(leaf, (Tensor, *PLAIN_TYPES)) for leaf in leaves)
        if leaks_activations(model) or not (is_simple and depends_only_on(leaves, weights)):
            fall_back("the script may take gradients of more than the model's outputs")
        state.differentiable[str(call.layout)] = [
            index for index, leaf in enumerate(leaves) if getattr(leaf, "requires_grad", False)
        ]
        return toolkit.tree_unflatten(leaves, layout)

    recomputation, before = Recomputation(weights, training.device), random_state(training.device)
    try:
        with _like_training():
            leaves, layout = call.run(original)
    except RuntimeError as error:
        if "grad" not in str(error):
            raise
        fall_back("the model takes gradients in its forward pass")
        return original(*args, **kwargs)
    shares = [slice(None) if getattr(leaf, "ndim", 0) else 1.0 for leaf in leaves]
    recomputation.parts = [FinishedPart(partial(_again, model, call, original), before, shares)]
    recomputation.on_recompute = partial(fall_back, "the script uses gradients in eval mode")
    return toolkit.tree_unflatten(recomputation.attach(leaves, differentiable), layout)


def _again(model: nn.Module, call: ModelCall, original: Callable[..., Any]) -> list[Any]:
    """Repeat a call in eval mode, which the script may have left since."""
    in_train_mode = [layer for layer in model.modules() if layer.training]
    for layer in in_train_mode:
        layer.training = False
    try:
        return call.run(original)[0]
    finally:
        for layer in in_train_mode:
            layer.training = True


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in workload validates without gradients"
    return "it cannot run a sharded model again" if toolkit.has_shards(training) else None


@hookimpl
def perfadvisor_model(model: nn.Module, training: Training) -> None:
    if training.host == "script" and not toolkit.has_shards(training):
        _states[model] = _State()
        replace_forward(model, partial(_forward, model, training))


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return any(model in _states and not _states[model].is_off for model in training.models)
