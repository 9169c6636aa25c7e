"""Compile each copy of the model's repeated block, instead of the whole model.

The copies share their code, so torch.compile compiles it only once and training starts sooner.
"""

from __future__ import annotations

import collections
import json
import keyword
from collections.abc import Callable, Iterator

from torch import nn

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit

from . import compiling

MIN_COPIES = 2
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
#: An edit names at most this many containers. With more, it finds the blocks by their class.
_MAX_LISTED = 4


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="compile_blocks",
        summary="torch.compile on the repeated block, which compiles once for all its copies",
        aliases=("regional_compile", "regional_compilation"),
        after=("nhwc", "sdpa", "checkpointing_off"),
        conflicts=(
            *("compile", "compile_max_autotune", "compile_reduce_overhead"),
            *("activation_checkpointing", "pool_first", "winograd"),
        ),
        hurts="Nothing is fused across blocks, and each call of a compiled block adds some "
        "overhead.",
        edit="for block in model.layers: block.compile()",
        saves={"forward": 0.26, "backward": 0.26},
        order=59,
        default_for=("script",),
        slow_start=True,
    )


def _class_name(module: nn.Module) -> str:
    return toolkit.unsharded_class(module).__name__


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost blocks that have a sibling of the same class and weight shapes."""
    copies = collections.defaultdict(list)
    for child in module.children():
        shapes = tuple(weight.shape for weight in child.parameters())
        copies[toolkit.unsharded_class(child), shapes].append(child)
    for (layer_class, weight_shapes), children in copies.items():
        # torch's own containers have no distinctive class name, and no code to share.
        is_block = layer_class not in _CONTAINERS and weight_shapes
        if is_block and len(children) >= MIN_COPIES and any(children[0].children()):
            yield from children
        else:
            yield from (block for child in children for block in _repeated_blocks(child))


def _block_names(models: list[nn.Module]) -> str:
    blocks = [block for model in models for block in _repeated_blocks(model)]
    return "+".join(dict.fromkeys(_class_name(block) for block in blocks))


def _blocks(models: list[nn.Module], choice: str | None) -> list[nn.Module]:
    names = (choice or _block_names(models)).split("+")
    return [layer for model in models for layer in model.modules() if _class_name(layer) in names]


def _options(training: Training) -> dict[str, bool] | None:
    # On a CPU, dropout is several times slower with the compiler's random numbers than with
    # torch's.
    return {"fallback_random": True} if training.device.type == "cpu" else None


def _containers(
    module: nn.Module, blocks: list[nn.Module], path: str
) -> dict[str, list[nn.Module]]:
    """Return the containers that hold only blocks, keyed by the code that iterates over each."""
    children = list(module.children())
    if isinstance(module, _CONTAINERS) and children and all(child in blocks for child in children):
        return {f"{path}.values()" if isinstance(module, nn.ModuleDict) else path: children}
    containers = {}
    for name, child in module.named_children():
        if name.isidentifier() and not keyword.iskeyword(name):
            # A private child belongs to a wrapper, which does not exist yet where the edit goes.
            accessor = "" if name.startswith("_") else f".{name}"
        elif isinstance(module, nn.ModuleDict):
            accessor = f"[{json.dumps(name)}]"
        else:
            accessor = f"[{list(module).index(child)}]" if isinstance(module, _CONTAINERS) else ""
        if accessor:
            containers.update(_containers(child, blocks, path + accessor))
    return containers


def _loop_source(model: nn.Module, blocks: list[nn.Module], options: dict[str, bool] | None) -> str:
    """Return the source of a loop that compiles the blocks, for the edit."""
    arguments = ['options={"fallback_random": True}'] if options else []
    call = f"block.compile({', '.join(arguments)})"
    if any(type(block).compile is not nn.Module.compile for block in blocks):
        call = f"torch.nn.Module.compile({', '.join(['block', *arguments])})"
    containers = _containers(model, blocks, "{model}")
    has_all = {block for members in containers.values() for block in members} == set(blocks)
    if has_all and len(containers) == 1:
        return f"for block in {next(iter(containers))}:\n\t{call}"
    if has_all and len(containers) <= _MAX_LISTED:
        return f"for stage in ({', '.join(containers)}):\n\tfor block in stage:\n\t\t{call}"
    names = [json.dumps(name) for name in dict.fromkeys(map(_class_name, blocks))]
    condition = f"== {names[0]}" if len(names) == 1 else f"in ({', '.join(names)})"
    return f"for block in {{model}}.modules():\n\tif type(block).__name__ {condition}:\n\t\t{call}"


@hookimpl
def perfadvisor_unavailable(training: Training, choice: str | None) -> str | None:
    if training.models and not _blocks(training.models, choice):
        return f"the model has no {choice or 'repeated block'}"
    return compiling.why_no_compiler(training)


@hookimpl
def perfadvisor_choices(training: Training) -> list[str]:
    """Return the blocks' class names as the one choice, so that the result and edit show them."""
    return [_block_names(training.models)]


@hookimpl
def perfadvisor_model(model: nn.Module, training: Training, choice: str | None) -> None:
    for block in _blocks([model], choice):
        compiling.compile_model("compile_blocks", block, training, options=_options(training))


@hookimpl
def perfadvisor_edits(training: Training, choice: str | None) -> list[Edit] | None:
    edits = []
    for model in training.models:
        if blocks := _blocks([model], choice):
            name = _class_name(model) if len(training.models) > 1 else ""
            edits.append(Edit("model", _loop_source(model, blocks, _options(training)), name))
    return list(dict.fromkeys(edits)) or None


@hookimpl
def perfadvisor_switch(training: Training, choice: str | None) -> Callable[[], None]:
    return compiling.undo(_blocks(training.models, choice))


@hookimpl
def perfadvisor_detail(training: Training, choice: str | None) -> str:
    blocks = _blocks(training.models, choice)
    return f"{sum(bool(toolkit.compiled_call(b)) for b in blocks)} blocks {compiling.describe()}"


perfadvisor_in_effect = hookimpl(toolkit.is_compiled)
