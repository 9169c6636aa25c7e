"""Replace an activation that is written out as a formula with torch's own function for it."""

from __future__ import annotations

import dis
import math
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.deferred import replace_forward

#: Each of torch's functions, by the code that an edit writes after `torch.nn.functional.`
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu({input})": nn.functional.gelu,
    'gelu({input}, approximate="tanh")': partial(nn.functional.gelu, approximate="tanh"),
    "silu({input})": nn.functional.silu,
    "mish({input})": nn.functional.mish,
    "hardswish({input})": nn.functional.hardswish,
}
_ALLOWED_GLOBALS = (torch, math, nn, nn.functional)
_undo: WeakKeyDictionary[Training, list[Callable[[], object]]] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="fused_activation",
        summary="an activation that is written as a formula, as torch's own GELU, SiLU or Mish",
        aliases=("fused_gelu",),
        hurts="It gains nothing in compiled code, which fuses the formula itself.",
        edit='use torch\'s own function, such as F.gelu(x, approximate="tanh"), in that forward()',
        saves={"forward": 0.08, "backward": 0.08},
        order=21,
        default_for=("script",),
    )


def _is_a_formula(layer: nn.Module) -> bool:
    """Whether `forward` is several calls with no branch, which read nothing but its input."""
    forward: Any = type(layer).forward
    code = getattr(forward, "__code__", None)
    if code is None or code.co_argcount != 2 or code.co_freevars or "forward" in vars(layer):
        return False
    instructions = list(dis.get_instructions(code))
    names = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
    reads_self = any(
        "FAST" in each.opname and code.co_varnames[0] in each.argrepr.split(", ")
        for each in instructions
    )
    return (
        not (reads_self or any("JUMP" in each.opname for each in instructions))
        and all(any(forward.__globals__.get(name) is m for m in _ALLOWED_GLOBALS) for name in names)
        and any("BINARY" in each.opname for each in instructions)
    )


def _equivalent(layer: nn.Module) -> str | None:
    """Return the name of torch's function that gives the layer's values, if there is one."""
    if not _is_a_formula(layer):
        return None
    magnitudes = torch.logspace(-3, 4, 512, dtype=torch.float64, device="cpu")
    values = torch.stack([-magnitudes, magnitudes])
    given = values.clone()
    try:
        with toolkit.keeping_random_state():
            output = layer.forward(given)
        is_same = {
            name: torch.allclose(output, function(values), rtol=1e-6, atol=1e-7)
            and output.shape == values.shape
            for name, function in _FUNCTIONS.items()
        }
    except Exception:  # it is no activation, and needs inputs of another shape or type
        return None
    return next(filter(is_same.get, is_same), None) if torch.equal(given, values) else None


def _found(models: list[nn.Module]) -> dict[nn.Module, str]:
    layers = [layer for model in models for layer in model.modules()]
    by_class = {type(layer): layer for layer in layers}
    names = {kind: _equivalent(layer) for kind, layer in by_class.items()}
    return {layer: name for layer in layers if (name := names[type(layer)])}


def _forward(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    return _FUNCTIONS[name](*args) if not kwargs else original(*args, **kwargs)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in models use torch's own activations"
    if training.models and not (_undo.get(training) or _found(training.models)):
        return "no layer is a formula for one of torch's activations"
    return None


@hookimpl
def perfadvisor_model(model: nn.Module, training: Training) -> None:
    _undo.setdefault(training, []).extend(
        replace_forward(layer, partial(_forward, name)) for layer, name in _found([model]).items()
    )


@hookimpl
def perfadvisor_edits(training: Training) -> list[Edit]:
    formulas = {
        type(layer).forward.__code__: name for layer, name in _found(training.models).items()
    }
    if not all(toolkit.is_user_file(code.co_filename) for code in formulas):
        return []
    sites = {f"{code.co_filename}:{code.co_firstlineno}": name for code, name in formulas.items()}
    return [Edit("return", f"torch.nn.functional.{sites[site]}", site=site) for site in sites]


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None]:
    def restore() -> None:
        for undo in _undo.pop(training, []):
            undo()

    return restore


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(_undo.get(training))
