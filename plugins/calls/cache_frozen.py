"""Keep a frozen encoder's output for each input, and reuse it when that input comes again.

An encoder qualifies if it uses no random numbers, changes no buffer, and treats each row on its
own. The plugin falls back if its weights change, or if an output that is computed again differs.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from perfadvisor import Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.datasets import reads_every_sample, reads_randomly
from perfadvisor.toolkit.deferred import replace_forward

from .rows import (
    CreatedTensors,
    ModelCall,
    is_close,
    leaks_activations,
    noting_autocast,
    random_state,
    uses_batch_statistics,
)

NAME = "cache_frozen"
#: A smaller module, or a lookup table, is quicker to run than to look up.
MIN_WEIGHTS = 2**14
#: The outputs may take this share of the host's free memory.
MAX_MEMORY_SHARE = 0.4
#: One call in this many is computed in full, and compared with what is stored.
AUDIT_PERIOD = 64
#: This many values of each of the first and last weights are compared in every call, since a write
#: through `.data` leaves no other trace.
_WATCHED_VALUES = 64


@dataclass
class _Encoder:
    room: int
    rows: dict[bytes, list[Tensor]] = field(default_factory=dict)
    layout: Any = None
    signature: Any = None
    calls: int = 0
    hits: int = 0
    misses: int = 0
    #: None until the first call has been examined, and then why it cannot be cached, or "".
    why_not: str | None = None


_encoders: WeakKeyDictionary[nn.Module, _Encoder] = WeakKeyDictionary()
#: For each frozen part in the observed pass: why it cannot be cached, or "".
_observed: WeakKeyDictionary[Training, list[str]] = WeakKeyDictionary()
_prepared: WeakSet[Training] = WeakSet()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name=NAME,
        summary="keep a frozen encoder's outputs, for when the same inputs come again",
        aliases=("cache_features", "cache_encoder"),
        conflicts=("compile", "compile_max_autotune", "compile_reduce_overhead", "cuda_graphs"),
        hurts="The first epoch is no faster. On a GPU, each lookup waits for the inputs.",
        edit="run the encoder once over the data set, and train on its outputs",
        saves={"forward": 0.7, "other": 0.7},
        fills_a_cache=True,
        order=4,
        default_for=("script",),
    )


def _is_large(module: nn.Module) -> bool:
    dense = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
    return sum(w.numel() for layer in dense for w in layer.parameters(False)) >= MIN_WEIGHTS


def _frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost blocks with no trained weight. A single layer is not worth it."""
    is_callable = type(module).forward is not nn.Module.forward
    if is_callable and not any(weight.requires_grad for weight in module.parameters()):
        yield from [module] if any(module.children()) and _is_large(module) else []
    else:
        yield from (part for child in module.children() for part in _frozen_parts(child))


def _candidates(training: Training) -> list[nn.Module]:
    parts = [part for model in training.models for part in _frozen_parts(model)]
    return list(dict.fromkeys([*filter(_is_large, training.teachers), *parts]))


def _signature(module: nn.Module) -> tuple[object, Tensor]:
    """Return a summary of the module's mode, settings and weights, and some of their values."""
    tensors = [*module.parameters(), *module.buffers()]
    settings = [
        value
        for layer in module.modules()
        for value in vars(layer).values()
        if type(value) in (bool, int, float, str)
    ]
    ends = [weight.detach().flatten()[:_WATCHED_VALUES] for weight in module.parameters()]
    writes = [(tensor.data_ptr(), toolkit.count_writes(tensor)) for tensor in tensors]
    return (settings, writes), torch.cat([ends[0].float(), ends[-1].float()])


def _examine(module: nn.Module, original: Any, call: ModelCall) -> tuple[str, list[Any], Any]:
    """Run the call. Return why its outputs cannot be reused or "", and its leaves and layout."""
    device, (before, _) = call.tensors[0].device, _signature(module)
    state = random_state(device)
    with CreatedTensors() as created, noting_autocast(device) as dtypes:
        leaves, layout = call.run(original)
    leaves = toolkit.tree_map_only(Tensor, Tensor.clone, leaves)
    if not all(map(torch.equal, state, random_state(device))):
        why = "the frozen encoder uses random numbers, as dropout does"
    elif uses_batch_statistics(module) or before != _signature(module)[0]:
        why = "the frozen encoder updates its statistics, or uses those of the batch"
    elif not all(map(call.has_rows, leaves)):
        why = "the frozen encoder gives more than one result for each row"
    elif leaks_activations(module) or not created.are_all_freed:
        why = "the frozen encoder also gives results through hooks or attributes"
    else:
        alone = call.run(original, slice(-1, None))[0]
        is_same = all(is_close(part, leaf[-1:], bool(dtypes)) for part, leaf in zip(alone, leaves))
        why = "" if is_same else "the frozen encoder's result for one row depends on the others"
    return why, leaves, layout


def _keys(call: ModelCall) -> list[bytes]:
    kind = call.tensors[0].device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    common = hashlib.sha256(repr((call.layout, autocast)).encode())
    by_row = []
    for leaf in call.leaves:
        if not isinstance(leaf, Tensor):
            common.update(repr(leaf).encode())
            continue
        data = bytearray(leaf.numel() * leaf.element_size() or leaf.element_size())
        torch.frombuffer(data, dtype=leaf.dtype)[: leaf.numel()].view(leaf.shape).copy_(leaf)
        common.update(repr((leaf.dtype, leaf.shape[call.has_rows(leaf) :])).encode())
        by_row.append(memoryview(data)) if call.has_rows(leaf) else common.update(data)
    keys = []
    for row in range(call.rows):
        digest = common.copy()
        for view in by_row:
            size = len(view) // call.rows
            digest.update(view[row * size : (row + 1) * size])
        keys.append(digest.digest())
    return keys


def _store(encoder: _Encoder, keys: list[bytes], leaves: list[Tensor]) -> None:
    for key, *outputs in zip(keys, *(leaf.cpu() for leaf in leaves)):
        size = sum(output.numel() * output.element_size() for output in outputs)
        if key not in encoder.rows and encoder.room > 0:
            encoder.rows[key] = [output.clone() for output in outputs]
            encoder.room -= size


def _looked_up(encoder: _Encoder, keys: list[bytes], device: torch.device) -> list[Tensor]:
    return [torch.stack(rows).to(device) for rows in zip(*map(encoder.rows.__getitem__, keys))]


def _is_frozen_call(module: nn.Module, call: ModelCall) -> bool:
    is_trained = torch.is_grad_enabled() and any(w.requires_grad for w in module.parameters())
    return call.rows > 0 and call.is_plain and not is_trained


def _samples_in_an_epoch(training: Training) -> int:
    return sum(len(loader.dataset) for loader in training.loaders)  # type: ignore[arg-type,misc]


def _forward(
    training: Training, module: nn.Module, original: Any, *args: Any, **kwargs: Any
) -> Any:
    encoder, call = _encoders[module], ModelCall.of(args, kwargs)

    def fall_back(why: str) -> None:
        encoder.why_not, encoder.rows = why, {}
        training.step_aside(NAME, why)

    if encoder.why_not == "" and any(weight.requires_grad for weight in module.parameters()):
        fall_back("the script has begun to train the encoder")
    if encoder.why_not or not _is_frozen_call(module, call):
        return original(*args, **kwargs)
    if encoder.why_not is None:
        encoder.why_not, leaves, encoder.layout = _examine(module, original, call)
        encoder.signature = _signature(module)
        if encoder.why_not:
            fall_back(encoder.why_not)
        return toolkit.tree_unflatten(leaves, encoder.layout)
    summary, values = _signature(module)
    if summary != encoder.signature[0]:  # another mode, as in validation, or other weights
        return original(*args, **kwargs)
    if not torch.equal(values, encoder.signature[1]):
        fall_back("the frozen encoder's weights changed")
        return original(*args, **kwargs)
    keys, device = _keys(call), call.tensors[0].device
    known = [row for row, key in enumerate(keys) if key in encoder.rows]
    encoder.calls += 1
    is_audited = encoder.calls % AUDIT_PERIOD == 0
    if 0 < len(known) < call.rows and encoder.room > 0 and not is_audited:
        missing = [row for row, key in enumerate(keys) if key not in encoder.rows]
        _store(encoder, [keys[row] for row in missing], call.run(original, missing)[0])
        known = [row for row, key in enumerate(keys) if key in encoder.rows]
    if len(known) < call.rows or is_audited:
        leaves, layout = call.run(original)
        stored = _looked_up(encoder, [keys[row] for row in known], device)
        if layout != encoder.layout or not all(
            is_close(old, new[known]) for old, new in zip(stored, leaves)
        ):
            fall_back("the frozen encoder gave another output for the same input")
            return toolkit.tree_unflatten(leaves, layout)
        _store(encoder, keys, leaves)
        row_bytes = sum(leaf.numel() * leaf.element_size() for leaf in leaves) // call.rows
        expected = min(_room(training), row_bytes * _samples_in_an_epoch(training))
        training.cache_bytes[module] = expected
        encoder.misses += call.rows - len(known)
        if not encoder.hits and encoder.misses > 4 * _samples_in_an_epoch(training):
            fall_back("the frozen encoder's inputs do not come again")
        # The numerics check must see outputs that have been through the cache.
        if not (training.is_checked and all(key in encoder.rows for key in keys)):
            return toolkit.tree_unflatten(leaves, layout)
    encoder.hits += 1
    return toolkit.tree_unflatten(_looked_up(encoder, keys, device), encoder.layout)


def _why_inputs_differ(training: Training) -> str | None:
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    if not all(reads_every_sample(loader, training.ranks) for loader in training.loaders):
        return "an epoch reads only a part of the data set, so few inputs would come again"
    leaves = (toolkit.tree_leaves(dict(b) if hasattr(b, "keys") else b) for b in training.batches)
    shapes = {tuple(getattr(leaf, "shape", ())[1:] for leaf in batch[:8]) for batch in leaves}
    if len(shapes) > len(training.loaders):
        return "a sample's padding depends on its batch, so the same input would not come again"
    return None


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    """Note which frozen parts get plain inputs. A teacher may have run before this pass."""
    verdicts = _observed[training] = [""] if any(map(_is_large, training.teachers)) else []

    def examine(module: nn.Module, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_frozen_call(module, call := ModelCall.of(args, kwargs)):
            return original(*args, **kwargs)
        why, leaves, layout = _examine(module, original, call)
        size = sum(leaf.numel() * leaf.element_size() for leaf in leaves) if not why else 0
        if size / call.rows * _samples_in_an_epoch(training) > _room(training):
            why = "the frozen encoder's outputs would not fit in memory"
        verdicts.append(why)
        return toolkit.tree_unflatten(leaves, layout)

    with contextlib.ExitStack() as patches:
        for module in _candidates(training):
            if module not in _encoders:
                patches.callback(replace_forward(module, partial(examine, module)))
        yield


def _room(training: Training) -> int:
    return int(MAX_MEMORY_SHARE * toolkit.free_bytes(torch.device("cpu"), training.ranks))


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in workload trains all its parameters"
    if training.backward_passes and not training.optimizers:
        return "the script updates its weights by hand, so any of them may change"
    if not training.optimizers or training.is_real_run:
        return None
    if toolkit.has_shards(training) or not _candidates(training):
        return "no large part of the model is frozen, and whole on this rank"
    if training in _observed and "" not in (verdicts := _observed[training]):
        return verdicts[0] if verdicts else "the frozen layers' inputs depend on trained weights"
    if why := _why_inputs_differ(training):
        return why
    if any(map(reads_randomly, training.loaders)):
        return "the samples are augmented, so the same input would not come again"
    return None


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> None:
    # The first step shows which modules take part.
    if name != "step" or not training.optimizers or training in _prepared:
        return
    _prepared.add(training)
    if training.host != "script" or toolkit.has_shards(training) or _why_inputs_differ(training):
        return
    modules = _candidates(training)
    for module in modules:
        _encoders[module] = _Encoder(_room(training) // len(modules))
        replace_forward(module, partial(_forward, training, module))


@hookimpl
def perfadvisor_in_effect() -> bool:
    return any(encoder.hits and not encoder.why_not for encoder in _encoders.values())


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    return training.stepped_aside.get(NAME) or "the gain begins in the second epoch"
