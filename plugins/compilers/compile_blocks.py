"""torch.compile on each copy of a repeated block. They share their code, so it compiles once."""

from __future__ import annotations

import collections
import json
import keyword
from collections.abc import Callable, Iterator

from torch import nn

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit

from . import compiling

FEWEST_COPIES = 2
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
#: An edit lists no more containers than this. Beyond it, it finds the blocks by their class.
_MOST_LISTED = 4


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
        hurts="nothing is fused across blocks, and each call of a block has its own overhead",
        edit="for block in model.layers: block.compile()",
        saves={"forward": 0.26, "backward": 0.26},
        order=59,
        default_for=("script",),
        slow_start=True,
    )


def _name(module: nn.Module) -> str:
    return toolkit.unsharded_class(module).__name__


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost children that have layers of their own, and twins."""
    twins = collections.defaultdict(list)
    for child in module.children():
        shapes = tuple(weight.shape for weight in child.parameters())
        twins[toolkit.unsharded_class(child), shapes].append(child)
    for (kind, weights), children in twins.items():
        # torch's own containers have no name to tell them by, and no code to share.
        is_block = kind not in _CONTAINERS and weights
        if is_block and len(children) >= FEWEST_COPIES and any(children[0].children()):
            yield from children
        else:
            yield from (each for child in children for each in _repeated(child))


def _names(models: list[nn.Module]) -> str:
    blocks = [block for model in models for block in _repeated(model)]
    return "+".join(dict.fromkeys(_name(block) for block in blocks))


def _blocks(models: list[nn.Module], choice: str | None) -> list[nn.Module]:
    names = (choice or _names(models)).split("+")
    return [each for model in models for each in model.modules() if _name(each) in names]


def _options(training: Training) -> dict[str, bool] | None:
    # On a CPU, the compiler's own random numbers make dropout several times as slow as torch's.
    return {"fallback_random": True} if training.device.type == "cpu" else None


def _containers(
    module: nn.Module, blocks: list[nn.Module], path: str
) -> dict[str, list[nn.Module]]:
    """Those that hold nothing but blocks, by the code that iterates over each."""
    children = list(module.children())
    if isinstance(module, _CONTAINERS) and children and all(each in blocks for each in children):
        return {f"{path}.values()" if isinstance(module, nn.ModuleDict) else path: children}
    found = {}
    for name, child in module.named_children():
        if name.isidentifier() and not keyword.iskeyword(name):
            # A private child is a wrapper's, which is not there yet when the model is made.
            step = "" if name.startswith("_") else f".{name}"
        elif isinstance(module, nn.ModuleDict):
            step = f"[{json.dumps(name)}]"
        else:
            step = f"[{list(module).index(child)}]" if isinstance(module, _CONTAINERS) else ""
        if step:
            found.update(_containers(child, blocks, path + step))
    return found


def _loop(model: nn.Module, blocks: list[nn.Module], options: dict[str, bool] | None) -> str:
    arguments = ['options={"fallback_random": True}'] if options else []
    call = f"block.compile({', '.join(arguments)})"
    if any(type(each).compile is not nn.Module.compile for each in blocks):
        call = f"torch.nn.Module.compile({', '.join(['block', *arguments])})"
    containers = _containers(model, blocks, "{model}")
    has_all = {each for held in containers.values() for each in held} == set(blocks)
    if has_all and len(containers) == 1:
        return f"for block in {next(iter(containers))}:\n\t{call}"
    if has_all and len(containers) <= _MOST_LISTED:
        return f"for stage in ({', '.join(containers)}):\n\tfor block in stage:\n\t\t{call}"
    names = [json.dumps(name) for name in dict.fromkeys(map(_name, blocks))]
    test = f"== {names[0]}" if len(names) == 1 else f"in ({', '.join(names)})"
    return f"for block in {{model}}.modules():\n\tif type(block).__name__ {test}:\n\t\t{call}"


@hookimpl
def perfadvisor_unavailable(training: Training, choice: str | None) -> str | None:
    if training.models and not _blocks(training.models, choice):
        return f"the model has no {choice or 'block that is repeated'}"
    return compiling.why_no_compiler(training)


@hookimpl
def perfadvisor_choices(training: Training) -> list[str]:
    """So that the result and the edit name the block."""
    return [_names(training.models)]


@hookimpl
def perfadvisor_model(model: nn.Module, training: Training, choice: str | None) -> None:
    for block in _blocks([model], choice):
        compiling.compile_model("compile_blocks", block, training, options=_options(training))


@hookimpl
def perfadvisor_edits(training: Training, choice: str | None) -> list[Edit] | None:
    edits = []
    for model in training.models:
        if blocks := _blocks([model], choice):
            name = _name(model) if len(training.models) > 1 else ""
            edits.append(Edit("model", _loop(model, blocks, _options(training)), name))
    return list(dict.fromkeys(edits)) or None


@hookimpl
def perfadvisor_switch(training: Training, choice: str | None) -> Callable[[], None]:
    return compiling.undo(_blocks(training.models, choice))


@hookimpl
def perfadvisor_detail(training: Training, choice: str | None) -> str:
    blocks = _blocks(training.models, choice)
    return f"{sum(bool(toolkit.compiled_call(b)) for b in blocks)} blocks {compiling.describe()}"


perfadvisor_in_effect = hookimpl(toolkit.is_compiled)
