"""Run a text model on groups of rows of similar length, each cut to its own longest row.

The batch keeps its samples, and the outputs are put back in their order, so the loss is the same.
Outputs at the dropped padding are zeros. If the loss turns out to read them, the plugin falls back.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from perfadvisor import Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.deferred import replace_forward

from .rows import PLAIN_TYPES, uses_batch_statistics

NAME = "padding_free"
#: The arguments that have a value for each token, in their second dimension.
_PER_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids")
#: One more call costs as much as this many tokens, plus, for each of the model's modules, as many
#: multiply-adds as the device could do in the time that Python needs to call it.
_CALL_TOKENS = {"cpu": 24, "cuda": 256}
_MODULE_WORK = {"cpu": 3e5, "cuda": 3e9}
#: The check for gradients at the padding waits for the device, so after this many calls it is made
#: only once in this many.
_CHECKED_CALLS = 16


@dataclass
class _State:
    calls: int = 0
    tokens: int = 0
    dropped: int = 0
    has_observed: bool = False
    could_drop: bool = False
    undo: list[Callable[[], object]] = field(default_factory=list)


_states: WeakKeyDictionary[Training, _State] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name=NAME,
        summary="the same batches, computed without most of their padding",
        aliases=("skip_padding", "unpad"),
        after=("trim_padding",),
        conflicts=("compile", "compile_max_autotune", "compile_reduce_overhead", "cuda_graphs"),
        hurts="Each group of rows is another call of the model. Dropout uses different random "
        "numbers.",
        edit="sort each batch by length, and call the model on groups of rows, each cut to its "
        "longest row",
        saves={"forward": 0.3, "backward": 0.3},
        order=8,
        default_for=("script",),
    )


def _state_of(training: Training) -> _State:
    return _states.setdefault(training, _State())


def _backbones(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that take token ids and a mask, and compute no loss."""
    names = inspect.signature(type(module).forward).parameters.keys()
    if {"input_ids", "attention_mask"} <= names and not names & {"labels", "decoder_input_ids"}:
        yield module
    else:
        yield from (backbone for child in module.children() for backbone in _backbones(child))


def _call_cost(module: nn.Module, device: str) -> float:
    """Estimate the cost of one more call of this module, in tokens."""
    layers = list(module.modules())
    dense = (layer for layer in layers if not isinstance(layer, nn.Embedding))
    work = sum(weight.numel() for layer in dense for weight in layer.parameters(recurse=False))
    kind = "cpu" if device == "cpu" else "cuda"
    return _CALL_TOKENS[kind] + len(layers) * _MODULE_WORK[kind] / max(1, work)


def best_groups(lengths: Sequence[int], call_cost: float) -> list[slice]:
    """Split sorted row lengths into the groups with the fewest tokens, counting each call too."""
    ends = [n for n in range(1, len(lengths) + 1) if lengths[n : n + 1] != lengths[n - 1 : n]]
    best: dict[int, tuple[float, list[slice]]] = {0: (0.0, [])}
    for end in ends:
        cost, start = min(
            (cost + call_cost + (end - start) * lengths[end - 1], start)
            for start, (cost, _) in best.items()
        )
        best[end] = cost, [*best[start][1], slice(start, end)]
    return best[len(lengths)][1]


def _row_lengths(arguments: dict[str, Any]) -> Tensor | None:
    """Return the rows' lengths, if the call has only per-token inputs, padded at the end."""
    mask = arguments.get("attention_mask")
    if not (isinstance(mask, Tensor) and mask.dim() == 2) or arguments.get("use_cache"):
        return None
    for name, value in arguments.items():
        if isinstance(value, Tensor) and name in _PER_TOKEN:
            if value.shape[1:2] != mask.shape[1:] or len(value) not in (1, len(mask)):
                return None
        elif type(value) not in PLAIN_TYPES and getattr(value, "ndim", None) != 0:
            return None
    mask = mask.cpu()
    lengths = mask.count_nonzero(1)
    is_padded_at_end = torch.equal(mask, (torch.arange(mask.shape[1]) < lengths[:, None]).to(mask))
    return lengths if is_padded_at_end and lengths.all() else None


def _joined(pieces: Sequence[Any], shapes: Sequence[tuple[int, int]], width: int) -> Any:
    """Return one output for all groups, whose rows and widths are `shapes`."""
    if all(type(piece) in PLAIN_TYPES for piece in pieces):
        return pieces[0]
    if all(getattr(piece, "shape", ())[:2] == shape for piece, shape in zip(pieces, shapes)):
        pad = nn.functional.pad
        pieces = [pad(p, (*[0, 0] * (p.dim() - 2), 0, width - p.shape[1])) for p in pieces]
    expected = [(rows, *getattr(pieces[0], "shape", ())[1:]) for rows, _ in shapes]
    if [getattr(piece, "shape", None) for piece in pieces] != expected:
        raise _NotByRow
    return torch.cat(list(pieces))


class _NotByRow(Exception):
    """An output of the model does not consist of one result for each row."""


def _check_gradient(training: Training, widths: Tensor, gradient: Tensor) -> None:
    is_dropped = torch.arange(gradient.shape[1]) >= widths[:, None]
    if gradient[is_dropped.to(gradient.device)].nan_to_num(0, 0, 0).any():
        training.step_aside(NAME, "the loss reads the model's outputs at the padding")


def _arguments(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return a call's arguments by name. A key-value cache is of no use in training."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    arguments = dict(zip(names, args), **kwargs)
    if "use_cache" in names and arguments.get("use_cache") is None:
        arguments["use_cache"] = False
    return arguments


def _forward(
    training: Training, module: nn.Module, cost: float, original: Any, *args: Any, **kwargs: Any
) -> Any:
    state, arguments = _state_of(training), _arguments(module, args, kwargs)
    is_on = module.training and NAME not in training.stepped_aside
    if not is_on or (lengths := _row_lengths(arguments)) is None:
        return original(*args, **kwargs)
    mask, (ordered, order) = arguments["attention_mask"], lengths.sort(stable=True)
    # The numerics check gets the hardest case, in which a call costs almost nothing.
    groups = best_groups(ordered.tolist(), min(cost, 8) if training.is_checked else cost)
    state.tokens += mask.numel()
    if len(groups) == 1:
        return original(*args, **kwargs)
    shapes = [(group.stop - group.start, int(ordered[group.stop - 1])) for group in groups]
    rows, outputs = order.to(mask.device), []
    for group, (_, width) in zip(groups, shapes):
        cut = {
            name: value[:, :width][rows[group] if len(value) == len(mask) else slice(None)]
            for name, value in arguments.items()
            if name in _PER_TOKEN and value is not None
        }
        outputs.append(toolkit.tree_flatten(original(**arguments | cut)))
    try:
        pieces = zip(*(leaves for leaves, _ in outputs))
        joined = [_joined(output, shapes, mask.shape[1]) for output in pieces]
    except _NotByRow:
        training.step_aside(NAME, "the model has an output that is not by row")
        return original(*args, **kwargs)
    back = rows.argsort()
    leaves = toolkit.tree_map_only(Tensor, lambda output: output.index_select(0, back), joined)
    state.calls += 1
    state.dropped += mask.numel() - sum(count * width for count, width in shapes)
    if state.calls < _CHECKED_CALLS or state.calls % _CHECKED_CALLS == 0:
        widths = torch.tensor([width for count, width in shapes for _ in range(count)])
        for leaf, first in zip(leaves, outputs[0][0]):
            if getattr(leaf, "requires_grad", False) and first.shape[1:] != leaf.shape[1:]:
                leaf.register_hook(partial(_check_gradient, training, widths[order.argsort()]))
    return toolkit.tree_unflatten(leaves, outputs[0][1])


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    state = _state_of(training)

    def examine(module: nn.Module, original: Any, *args: Any, **kwargs: Any) -> Any:
        state.could_drop |= _row_lengths(_arguments(module, args, kwargs)) is not None
        return original(*args, **kwargs)

    with contextlib.ExitStack() as patches:
        for backbone in (found for model in training.models for found in _backbones(model)):
            patches.callback(replace_forward(backbone, partial(examine, backbone)))
        yield
    state.has_observed = True


def _has_padding(batch: Any) -> bool:
    leaves = batch.items() if hasattr(batch, "keys") else ()
    masks = [value for name, value in leaves if "attention_mask" in str(name)]
    return not masks or not all(bool(torch.as_tensor(mask).all()) for mask in masks)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in workload's images have no padding"
    backbones = [found for model in training.models for found in _backbones(model)]
    if training.models and not backbones:
        return "no part of the model takes input_ids and attention_mask"
    if toolkit.has_shards(training) or any(replica.static_graph for replica in training.replicas):
        return "each rank would call its layers a different number of times"
    if any(map(uses_batch_statistics, backbones)):
        return "batch norm over a part of the batch would be another training"
    if training.batches and not any(map(_has_padding, training.batches)):
        return "its batches have no padding"
    state = _state_of(training)
    if state.has_observed and not state.could_drop:
        return "it needs rows that are padded at their end, and no other inputs"
    return None


@hookimpl
def perfadvisor_model(model: nn.Module, training: Training) -> None:
    if training.host != "script" or toolkit.has_shards(training):
        return
    for backbone in _backbones(model):
        if not uses_batch_statistics(backbone):
            cost = _call_cost(backbone, training.device.type)
            undo = replace_forward(backbone, partial(_forward, training, backbone, cost))
            _state_of(training).undo.append(undo)


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None]:
    state = _state_of(training)

    def restore() -> None:
        state.tokens = state.dropped = 0
        while state.undo:
            state.undo.pop()()

    return restore


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(_state_of(training).dropped)


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    state = _state_of(training)
    return f"{state.dropped / max(1, state.tokens):.0%} of the tokens were dropped"
