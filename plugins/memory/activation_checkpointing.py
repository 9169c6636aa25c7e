"""Save memory: keep only each block's input, and recompute the block in the backward pass."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from perfadvisor import Optimization, Training, hookimpl, model_switches
from perfadvisor.toolkit import own_buffers

#: The most counts of blocks that are offered.
_CHOICES = 8


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="activation_checkpointing",
        summary="less memory: activations are computed again instead of kept; =N for N blocks",
        aliases=("gradient_checkpointing", "checkpointing"),
        goal="memory",
        conflicts=("compile", "compile_reduce_overhead", "compile_max_autotune"),
        hurts="Each step runs most of the forward pass twice.",
        edit="torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False) for each block",
        order=90,
        default_for=(),
    )


def _is_list(module: nn.Module) -> bool:
    return type(module) in (nn.Sequential, nn.ModuleList)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost members of a Sequential or ModuleList that have layers of their own."""
    for child in module.children():
        if _is_list(module) and any(child.children()) and not _is_list(child):
            yield child
        else:
            yield from _blocks(child)


class _ScratchBuffers:
    """Swaps in copies of the buffers, so that recomputing does not update batch norm twice."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._submodules = [module for layer in layers for module in layer.modules()]

    def __enter__(self) -> None:
        self._originals = [dict(own_buffers(module)) for module in self._submodules]
        for module, buffers in zip(self._submodules, self._originals):
            own_buffers(module).update({n: b.clone() for n, b in buffers.items() if b is not None})

    def __exit__(self, *_: object) -> None:
        for module, buffers in zip(self._submodules, self._originals):
            own_buffers(module).update(buffers)


def _recomputed(function: Any, layers: Sequence[nn.Module], /, *args: Any, **kwargs: Any) -> Any:
    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), _ScratchBuffers(layers)

    bound = partial(function, **kwargs)
    return checkpoint(bound, *args, use_reentrant=False, context_fn=contexts)


def _run_block(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = partial(type(block).forward, block)
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return _recomputed(forward, [block], *args, **kwargs)


def _run_in_segments(chain: nn.Sequential, tensor: Any) -> Any:
    segments: list[list[nn.Module]] = [[]]
    for layer in chain:
        # A segment must not start by overwriting the input that it will need again.
        if len(segments[-1]) >= math.sqrt(len(chain)) and not getattr(layer, "inplace", False):
            segments.append([])
        segments[-1].append(layer)
    for layers in segments:
        tensor = _recomputed(nn.Sequential(*layers).forward, layers, tensor)
    return tensor


def _chains(model: nn.Module) -> list[nn.Module]:
    return [
        module for module in model.modules() if type(module) is nn.Sequential and len(module) > 3
    ]


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.models and not any(list(_blocks(m)) or _chains(m) for m in training.models):
        return "the model has no Sequential or ModuleList to take blocks from"
    return None


@hookimpl
def perfadvisor_choices(training: Training) -> list[str]:
    """Return counts of blocks, from few to all."""
    blocks = max((len(list(_blocks(model))) for model in training.models), default=0)
    counts = {math.ceil(blocks * share / _CHOICES) for share in range(1, _CHOICES)} - {0, blocks}
    return [*map(str, sorted(counts)), "all"]


@hookimpl
def perfadvisor_model(model: nn.Module, choice: str | None) -> None:
    if not (choice in (None, "all") or (choice and choice.isdecimal())):
        raise ValueError(f"activation_checkpointing={choice} is not a count of blocks, or `all`")
    # The first blocks are the best ones: the others' activations are gone when they are recomputed.
    count = int(choice) if choice and choice.isdecimal() else None
    for owner, turn_on in model_switches([model], "checkpointing"):
        turn_on()
        switches = dict(model_switches([owner], "no_checkpointing"))
        for block in (
            [block for block in _blocks(owner) if block in switches][count:] if count else ()
        ):
            switches[block]()
        return
    # `forward` is replaced on the instance, because a wrapper would change a checkpoint's keys.
    blocks = list(_blocks(model))
    for module in blocks[:count] or _chains(model):
        module.forward = partial(_run_block if blocks else _run_in_segments, module)  # type: ignore[arg-type]


def _count_checkpointed(training: Training) -> int:
    forwards = (vars(module).get("forward") for m in training.models for module in m.modules())
    return sum(
        getattr(forward, "func", None) in (_run_block, _run_in_segments) for forward in forwards
    )


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(
        _count_checkpointed(training) or model_switches(training.models, "no_checkpointing")
    )
