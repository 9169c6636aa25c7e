"""Replace handwritten attention with torch's fused `scaled_dot_product_attention`.

The plugin observes one forward pass to find the modules that compute attention. From then on, it
defers their matrix products. If anything but attention follows a product, it is computed as
written.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from perfadvisor import Edit, Optimization, Training, hookimpl, model_switches, toolkit
from perfadvisor.toolkit.deferred import (
    Deferred,
    Expression,
    Shadows,
    Trail,
    computed,
    given_one_tensor,
    plain_name,
    replace_forward,
)

from .attention_matching import scores_of

_LAYOUT_AGNOSTIC_CALLS = {"transpose", "permute", "reshape", "contiguous"}


@dataclass
class AttentionSite:
    """A module with handwritten attention."""

    lines: str
    takes_any_layout: bool = False
    #: The size at which its mask is causal. That holds while the module still matches
    #: `fingerprint`.
    causal_size: tuple[int, ...] | None = None
    fingerprint: object = None
    has_fused: bool = False


@dataclass
class _State:
    sites: WeakKeyDictionary[nn.Module, AttentionSite] = field(default_factory=WeakKeyDictionary)
    has_observed: bool = False
    was_fused: bool = False
    #: Whether a module has products and a softmax that cannot be fused.
    has_look_alike: bool = False
    is_on: bool = False
    #: Whether the observed modules are to be patched at the start of the next step.
    is_due: bool = False
    undo: dict[int, Callable[[], object]] = field(default_factory=dict)


_states: WeakKeyDictionary[Training, _State] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="sdpa",
        summary="attention written by hand, as scaled_dot_product_attention",
        aliases=("fused_attention", "flash_attention", "scaled_dot_product_attention"),
        hurts="On a CPU, attention is fused only without dropout. Dropout uses different random "
        "numbers.",
        edit="F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p), in place of the "
        'lines that the table names; or the model\'s own attn_implementation="sdpa"',
        patch=(Edit("keyword", 'attn_implementation="sdpa"'),),
        saves={"forward": 0.2, "backward": 0.2},
        own_options=("attn_implementation=sdpa", "attn_impl=sdpa", "sdpa=true"),
        order=22,
        default_for=("script",),
    )


def _state_of(training: Training) -> _State:
    return _states.setdefault(training, _State())


def _begin(name: str, args: Any, kwargs: Any, result: Any) -> tuple[Expression, Tensor] | None:
    if name == "multi_head_attention_forward" and result[1] is not None:
        return Expression(), result[1]
    plan = scores_of(name, args, kwargs)
    return (plan, result) if plan else None


def _fingerprint(module: nn.Module) -> object:
    """Return a cheap summary of the module's attributes and buffers, which changes with them."""
    buffers = [(id(buffer), toolkit.count_writes(buffer)) for buffer in module.buffers(False)]
    attributes = (value for name, value in vars(module).items() if name != "forward")
    return buffers, [
        value if type(value) in (bool, int, float) else id(value) for value in attributes
    ]


def _site(module: nn.Module, trails: list[Trail]) -> AttentionSite | None:
    """Return the module's site if all its attention can be fused, else None."""
    if type(module) is nn.MultiheadAttention:
        is_unused = not any(trail.has_other_uses or trail.is_returned for trail in trails)
        return AttentionSite(f"{trails[0].began} (need_weights=False)") if is_unused else None
    complete = [trail for trail in trails if trail.endings]
    if not complete or any(
        trail.endings > 1 or trail.has_other_uses or trail.is_returned for trail in complete
    ):
        return None
    first, last = complete[0].began, complete[0].ended
    site = AttentionSite(f"{first}-{last.rpartition(':')[2]}" if first != last else first)
    site.takes_any_layout = all(
        trail.then and trail.then <= _LAYOUT_AGNOSTIC_CALLS for trail in complete
    )
    # A mask that comes with the batch may be causal only by chance.
    if all(trail.is_alone and trail.last for trail in complete):
        site.causal_size, site.fingerprint = complete[0].last, _fingerprint(module)
    return site


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    with Shadows(_begin).following() as shadows:
        yield
    state = _state_of(training)
    by_module: dict[nn.Module, list[Trail]] = {}
    for trail in shadows.trails:
        by_module.setdefault(trail.module, []).append(trail)
    state.has_observed = True
    state.was_fused = "scaled_dot_product_attention" in shadows.called
    for module, trails in by_module.items():
        if site := _site(module, trails):
            state.sites[module] = site
        state.has_look_alike |= not site and "softmax" in shadows.called
    # Patching must wait, because gradient checkpointing may still recompute this pass.
    state.is_due = True


class _Deferring(TorchFunctionMode):
    """Defers each product that could be attention's scores."""

    def __init__(self, site: AttentionSite) -> None:
        super().__init__()
        self._site, self._is_paused = site, False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = plain_name(toolkit.function_name(function))[0]
        if self._is_paused or (plan := scores_of(name, args, kwargs, self._site)) is None:
            return function(*args, **kwargs)

        def as_written() -> Any:
            self._is_paused = True
            product = function(*args)
            self._is_paused = False
            return product

        return Deferred(plan, as_written)


def _fused(
    module: nn.Module, site: AttentionSite, original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    # The grad mode would be the wrong test: it differs between a checkpoint's two passes.
    if not module.training:
        return original(*args, **kwargs)
    # Other arguments may affect the mask.
    if site.causal_size and not given_one_tensor(args, kwargs):
        site.causal_size = None
    with _Deferring(site):
        output = original(*args, **kwargs)
    # Attention weights that are returned beside the result were seen to be unused, so they stay
    # deferred.
    return output if type(output) in (tuple, list) else computed(output)


def _without_weights(
    module: nn.Module, site: AttentionSite, original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run `nn.MultiheadAttention` with `need_weights=False`, so that it can be fused."""
    if len(args) > 4 or not module.training:
        return original(*args, **kwargs)
    site.has_fused = True
    output, _ = original(*args, **{**kwargs, "need_weights": False})
    return output, Deferred(Expression(), lambda: original(*args, **kwargs)[1])


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    state = _state_of(training)
    if training.host != "script":
        return "the built-in models have no attention"
    has_switch = model_switches(training.models, "sdpa")
    if not state.has_observed or state.sites or state.was_fused or state.undo or has_switch:
        return None
    if state.has_look_alike:
        return "the products around its softmax are not standard attention, or the weights are used"
    return "the model has no attention written by hand"


@hookimpl
def perfadvisor_model(model: nn.Module, training: Training) -> None:
    state = _state_of(training)
    state.is_on = True
    for owner, turn_on in model_switches([model], "sdpa"):
        state.undo[id(owner)] = turn_on()
        for part in owner.modules():
            state.sites.pop(part, None)
    for module in model.modules():
        if (site := state.sites.get(module)) and id(module) not in state.undo:
            run = _without_weights if type(module) is nn.MultiheadAttention else _fused
            state.undo[id(module)] = replace_forward(module, partial(run, module, site))


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> None:
    state = _state_of(training)
    if name == "step" and state.is_due:
        state.is_due = False
        for model in training.models:
            perfadvisor_model(model, training)
    if name != "forward":
        return
    for module, site in state.sites.items():
        if site.causal_size and training.is_real_run and module.training:
            site.causal_size = (
                site.causal_size if _fingerprint(module) == site.fingerprint else None
            )


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None]:
    state = _state_of(training)

    def restore() -> None:
        state.is_on = False
        while state.undo:
            state.undo.popitem()[1]()

    return restore


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    state = _state_of(training)
    if state.sites:
        return state.is_on and any(site.has_fused for site in state.sites.values())
    return bool(state.undo) or (state.was_fused and not model_switches(training.models, "sdpa"))


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    sites = list(_state_of(training).sites.values())
    places = ", ".join(list(dict.fromkeys(site.lines for site in sites))[:3])
    return f"in {len(sites)} modules: {places}" if sites else "by the model's own switch"
