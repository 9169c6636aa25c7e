"""Stop computing gradients for parameters that no optimizer updates.

That is the same training only if nothing else reads those gradients, now or later. So the plugin
refuses a script that clips gradients, or whose source reads them or could train more parameters
later. The parameters are frozen only during the forward and backward passes, so that copies,
checkpoints and later optimizers see them as the script left them.
"""

from __future__ import annotations

import ast
import contextlib
import gc
import keyword
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit

#: A script that uses one of these names may read those gradients, or change what is trained.
_RISKY_NAME = re.compile(r"grad|requires_grad_?|clip_grad\w*|add_param_group|register_\w*hook")
#: An edit names at most this many modules.
_MAX_EDITED = 8
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@dataclass
class _State:
    #: Every model that the plugin was given. One that is not trained may not be in `training` yet.
    models: WeakSet[nn.Module] = field(default_factory=WeakSet)
    #: The parameters that are frozen during the passes.
    unused: list[nn.Parameter] = field(default_factory=list)
    steps: int = 0
    clips: bool = False
    checkpoints: bool = False


_states: WeakKeyDictionary[Training, _State] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="freeze_unused",
        summary="no gradients for parameters that are in no optimizer",
        changes="nothing",
        hurts="A library that logs the gradients of those parameters no longer sees any.",
        edit="requires_grad_(False) on the layers that are in no optimizer",
        saves={"backward": 0.6},
        order=3,
        default_for=("script",),
    )


def _fall_back(training: Training, why: str) -> None:
    if _state(training).unused:
        _state(training).unused = []
        training.step_aside("freeze_unused", why)


def _state(training: Training) -> _State:
    """Return the training's state. From the first call on, it notes any gradient clipping."""

    def note_clipping() -> None:
        _states[training].clips = True
        _fall_back(training, "the script began to clip gradients")

    if training not in _states:
        _states[training] = _State()
        toolkit.before_gradients_are_read(note_clipping)
    return _states[training]


def _models(training: Training) -> list[nn.Module]:
    return list(dict.fromkeys([*training.models, *_state(training).models]))


def _outside(
    models: list[nn.Module], optimizers: list[torch.optim.Optimizer]
) -> list[nn.Parameter]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    updated = {id(weight) for group in groups for weight in group["params"]}
    weights = (weight for model in models for weight in model.parameters())
    return [weight for weight in weights if weight.requires_grad and id(weight) not in updated]


def _unused(training: Training) -> list[nn.Parameter]:
    if not (training.optimizers and _outside(_models(training), training.optimizers)):
        return []
    # An optimizer that has not stepped yet is known only to the garbage collector.
    every = [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]
    return _outside(_models(training), [*training.optimizers, *every])


def _user_files() -> dict[str, int]:
    """Return the user's files, each with the line of its top level that is running, or 0."""
    modules = (vars(module) for module in list(sys.modules.values()) if type(module) is type(sys))
    lines = {module.get("__file__") or "": 0 for module in modules}
    for frame, line in traceback.walk_stack(None):
        lines[frame.f_code.co_filename] = line if frame.f_code.co_name == "<module>" else 0
    return {file: line for file, line in lines.items() if toolkit.is_user_file(file)}


def _nodes_that_may_still_run(tree: ast.Module, running_line: int) -> Iterator[ast.AST]:
    for statement in tree.body:
        nodes = list(ast.walk(statement))
        is_over = (statement.end_lineno or 0) < running_line
        if not is_over or any(isinstance(node, _DEFINITIONS) for node in nodes):
            yield from nodes


def _why_unsafe(training: Training) -> str | None:
    if training.replicas or training.masters or toolkit.has_shards(training):
        return "DDP, FSDP and master weights need to know the trained parameters from the start"
    if _state(training).clips:
        return "the script clips or unscales gradients, which may include the unused ones"
    if _state(training).checkpoints:
        return "a checkpointed block may get no gradients once its input is frozen"
    optimizer_names = {name for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
    constructions = 0
    for file, running_line in sorted(_user_files().items()):
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):
            return f"{Path(file).name} cannot be searched for code that reads gradients"
        for node in _nodes_that_may_still_run(tree, running_line):
            if isinstance(node, ast.Attribute) and _RISKY_NAME.fullmatch(node.attr):
                return f"{Path(file).name}:{node.lineno} uses {node.attr}"
        for node in ast.walk(tree):
            if isinstance(node, ast.alias) and node.name.startswith("clip_grad"):
                return f"{Path(file).name} imports {node.name}"
            if isinstance(node, ast.Call):
                name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
                constructions += name in optimizer_names
    if constructions > len(training.optimizers):
        return "the script may create another optimizer later"
    return None


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    state = _state(training)

    def note_checkpoint() -> AbstractContextManager[None]:
        state.checkpoints = True
        return contextlib.nullcontext()

    undo = toolkit.around_checkpoints(note_checkpoint, bypass=False)
    try:
        yield
    finally:
        undo()


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in workload trains all its parameters"
    if not training.optimizers:
        return "the script updates its weights by hand" if training.backward_passes else None
    if _state(training).unused:
        return None
    if not _unused(training):
        return "every parameter that gets a gradient is in an optimizer"
    return _why_unsafe(training)


@hookimpl
def perfadvisor_model(model: nn.Module, training: Training) -> None:
    _state(training).models.add(model)


def _begin_freezing(training: Training, unused: list[nn.Parameter]) -> None:
    add_param_group = torch.optim.Optimizer.add_param_group

    def add_and_fall_back(optimizer: torch.optim.Optimizer, param_group: dict[str, object]) -> None:
        add_param_group(optimizer, param_group)
        _fall_back(training, "the script gave an optimizer more parameters")

    torch.optim.Optimizer.add_param_group = add_and_fall_back  # type: ignore[method-assign,assignment]
    _state(training).unused = unused
    for weight in unused:
        weight.grad = None


@contextlib.contextmanager
def _frozen(weights: list[nn.Parameter]) -> Iterator[None]:
    trainable = [weight.requires_grad_(False) for weight in weights if weight.requires_grad]
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> AbstractContextManager[None] | None:
    state = _state(training)
    state.steps += name == "step"
    # The first step runs unchanged, to show the optimizers and any clipping.
    if name == "step" and state.steps == 2 and (unused := _unused(training)):
        if why := _why_unsafe(training):
            training.step_aside("freeze_unused", why)
        else:
            _begin_freezing(training, unused)
    return _frozen(state.unused) if state.unused and name in ("forward", "backward") else None


def _path(name: str) -> str:
    """Return the code for the module with this name, such as `{model}.encoder`."""
    parts = name.split(".") if name else []
    is_plain = all(part.isidentifier() and not keyword.iskeyword(part) for part in parts)
    return ".".join(["{model}", *parts]) if is_plain else f'{{model}}.get_submodule("{name}")'


def _unused_modules(module: nn.Module, name: str, unused: set[int]) -> Iterator[str | None]:
    """Yield the names of the outermost modules that are unused, or None for a lone parameter."""
    trained = {id(weight) for weight in module.parameters() if weight.requires_grad}
    if trained and trained <= unused:
        yield name
    elif trained & unused:
        yield from (None for weight in module.parameters(False) if id(weight) in unused)
        for child_name, child in module.named_children():
            yield from _unused_modules(child, f"{name}.{child_name}".lstrip("."), unused)


@hookimpl
def perfadvisor_edits(training: Training) -> list[Edit]:
    unused, edits = set(map(id, _unused(training))), []
    classes = [type(model).__name__ for model in training.models]
    for model, kind in zip(training.models, classes):
        names = list(_unused_modules(model, "", unused))
        # An edit finds its model by class, and would freeze a trained one of the same class too.
        if names and (None in names or len(names) > _MAX_EDITED or classes.count(kind) > 1):
            return []
        lines = [f"{_path(name or '')}.requires_grad_(False)" for name in names]
        edits += [Edit("model", "\n".join(lines), kind)] if lines else []
    return edits


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return lambda: None


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(_state(training).unused)


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    return f"{sum(weight.numel() for weight in _state(training).unused):,} parameters were frozen"
