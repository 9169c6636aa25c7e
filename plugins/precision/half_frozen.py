"""Keep frozen weights in 16 bits, instead of having autocast convert them in every step.

The fp32 weights stay, so checkpoints and passes outside autocast are unchanged.
"""

from __future__ import annotations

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


@dataclass
class _State:
    #: For each layer: what identifies its weight's values, and their copy.
    copies: dict[nn.Module, tuple[object, Tensor]] = field(default_factory=dict)
    undo: list[Callable[[], object]] = field(default_factory=list)
    steps: int = 0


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
        hurts="The copies take half as much memory again as the frozen weights.",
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
        or not torch.is_autocast_enabled(kind)
        or NAME in training.stepped_aside
    ):
        return original(input)
    dtype, copies = torch.get_autocast_dtype(kind), _state_of(training).copies
    identity = weight.data_ptr(), toolkit.count_writes(weight), dtype
    if layer not in copies or copies[layer][0] != identity:
        with torch.inference_mode(False):  # a copy that is made in validation also serves training
            copies[layer] = identity, weight.detach().to(dtype)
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
def perfadvisor_model(model: nn.Module, training: Training) -> None:
    layers = _frozen_layers([model])
    if not (toolkit.has_shards(training) or _why_no_room(training, layers)):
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
    # One layer is compared in each step. That notices writes through `.data`, which a moving
    # average makes to all of them.
    state.steps += 1
    layer: Any = list(state.copies)[state.steps % len(state.copies)]
    identity, copy = state.copies[layer]
    is_current = identity == (
        layer.weight.data_ptr(),
        toolkit.count_writes(layer.weight),
        copy.dtype,
    )
    if is_current and not torch.equal(layer.weight[:4].to(copy.dtype), copy[:4]):
        state.copies.clear()
        training.step_aside(NAME, "the script changes the frozen weights")


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None]:
    state = _state_of(training)

    def restore() -> None:
        while state.undo:
            state.undo.pop()()

    return restore


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(_state_of(training).copies and _state_of(training).undo)
