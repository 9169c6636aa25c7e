"""Keep frozen weights in 16 bits, instead of having autocast convert them in every step.

The fp32 weights stay, so checkpoints and passes outside autocast are unchanged.
"""

from __future__ import annotations

import timeit
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from perfadvisor import Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.deferred import replace_forward

NAME = "half_frozen"
#: The copies may take this share of the device's free memory.
MAX_MEMORY_SHARE = 0.3
_WATCHED_VALUES = 32


@dataclass
class _State:
    #: For each layer: what identifies its weight's values, and their copy.
    copies: dict[nn.Linear, tuple[object, Tensor]] = field(default_factory=dict)
    undo: list[Callable[[], object]] = field(default_factory=list)
    #: Views of the first values of each weight, and the values that the copies have there.
    watched: tuple[list[Tensor], Tensor] | None = None


_states: WeakKeyDictionary[Training, _State] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name=NAME,
        summary="frozen weights in 16 bits, so that autocast need not convert them in every step",
        aliases=("frozen_bf16",),
        after=("amp", "bf16"),
        conflicts=("compile", "compile_blocks", "compile_max_autotune", "compile_reduce_overhead"),
        changes="nothing",
        hurts="The copies take half as much memory again as the frozen weights. On a GPU, each "
        "step waits for a check that those have not changed.",
        edit="load the frozen model with dtype=torch.bfloat16, and keep the adapters in fp32",
        saves={"forward": 0.15},
        order=13,
        default_for=("script",),
    )


def _state_of(training: Training) -> _State:
    return _states.setdefault(training, _State())


def _frozen_layers(models: list[nn.Module]) -> list[nn.Linear]:
    layers = (layer for model in models for layer in model.modules() if type(layer) is nn.Linear)
    return [
        layer
        for layer in layers
        if type(layer.weight) is nn.Parameter
        and layer.weight.dtype == torch.float32
        and not layer.weight.requires_grad
    ]


def _forward(training: Training, layer: nn.Linear, original: Any, input: Tensor) -> Any:
    weight, kind = layer.weight, input.device.type
    if (
        weight.requires_grad
        # Before validation, a script may merge adapters through `.data`, which leaves no trace.
        or not (layer.training and torch.is_grad_enabled())
        or not torch.is_autocast_enabled(kind)
        or NAME in training.stepped_aside
    ):
        return original(input)
    dtype, copies = torch.get_autocast_dtype(kind), _state_of(training).copies
    identity = weight.data_ptr(), toolkit.count_writes(weight), dtype
    if layer not in copies or copies[layer][0] != identity:
        copies[layer] = identity, weight.detach().to(dtype)
        _state_of(training).watched = None
    return nn.functional.linear(input, copies[layer][1], layer.bias)


def _why_no_room(training: Training, layers: list[nn.Linear]) -> str | None:
    needed = 2 * sum(layer.weight.numel() for layer in layers)
    if needed > MAX_MEMORY_SHARE * toolkit.free_bytes(training.device, training.ranks):
        return f"the copies would take {needed >> 20:,} MiB, too much of the free memory"
    return None


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in workload trains all its parameters"
    layers = _frozen_layers(training.models)
    if training.models and (not layers or toolkit.has_shards(training)):
        return "no linear layer has frozen fp32 weights that are whole on this rank"
    return None if _state_of(training).copies else _why_no_room(training, layers)


@hookimpl
def perfadvisor_saving(training: Training) -> float | None:
    """Time the conversion of the largest weight. On a GPU only a trial can show the gain."""
    weights = [layer.weight for layer in _frozen_layers(training.models)]
    if not weights or not all(weight.is_cpu for weight in weights):
        return None
    largest = max(weights, key=Tensor.numel)
    seconds = min(timeit.repeat(largest.bfloat16, number=1, repeat=2))
    return seconds * sum(map(Tensor.numel, weights)) / largest.numel()


@hookimpl
def perfadvisor_model(model: nn.Module, training: Training) -> None:
    layers = _frozen_layers([model])
    is_spread = len({layer.weight.device for layer in layers}) > 1
    if not (is_spread or toolkit.has_shards(training) or _why_no_room(training, layers)):
        _state_of(training).undo += [
            replace_forward(layer, partial(_forward, training, layer))
            for layer in layers
            if "forward" not in vars(layer)  # an offloading library has its own
        ]


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> None:
    state = _state_of(training)
    if name != "step" or not state.copies:
        return
    # A write through `.data`, as by a moving average or a merge of adapters, shows only here.
    if state.watched is None:
        views = [layer.weight.detach()[0, :_WATCHED_VALUES] for layer in state.copies]
        copied = [copy[0, :_WATCHED_VALUES] for _, copy in state.copies.values()]
        state.watched = views, torch.cat(copied)
    views, values = state.watched
    if not torch.equal(torch.cat(views).to(values.dtype), values):
        state.copies.clear()
        training.step_aside(NAME, "the script changes the frozen weights")


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None]:
    state = _state_of(training)

    def restore() -> None:
        while state.undo:
            state.undo.pop()()
        state.copies.clear()
        state.watched = None

    return restore


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(_state_of(training).copies and _state_of(training).undo)
