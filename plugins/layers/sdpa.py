"""Attention that is written by hand, as torch's one fused operator.

It is found from what a module computes in one watched pass. From then on that module's products are
put off, and so are computed as written if anything but attention follows.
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

from .attention_matching import Attention, scores_of

_ANY_LAYOUT = {"transpose", "permute", "reshape", "contiguous"}


@dataclass
class AttentionSite:
    """A module that attends by hand."""

    lines: str
    takes_any_layout: bool = False
    #: The size at which its mask is causal, for as long as the module stays as it was seen.
    causal_size: tuple[int, ...] | None = None
    seen: object = None
    has_fused: bool = False


@dataclass
class _Found:
    sites: WeakKeyDictionary[nn.Module, AttentionSite] = field(default_factory=WeakKeyDictionary)
    has_watched: bool = False
    was_fused: bool = False
    has_look_alike: bool = False
    is_on: bool = False
    is_due: bool = False
    undo: dict[int, Callable[[], object]] = field(default_factory=dict)


_found: WeakKeyDictionary[Training, _Found] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="sdpa",
        summary="attention written by hand, as scaled_dot_product_attention",
        aliases=("fused_attention", "flash_attention", "scaled_dot_product_attention"),
        hurts="on a CPU it is fused only without dropout; its dropout masks are other ones",
        edit="F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p), in place of the "
        'lines that the table names; or the model\'s own attn_implementation="sdpa"',
        patch=(Edit("keyword", 'attn_implementation="sdpa"'),),
        saves={"forward": 0.2, "backward": 0.2},
        own_options=("attn_implementation=sdpa", "attn_impl=sdpa", "sdpa=true"),
        order=22,
        default_for=("script",),
    )


def _of(training: Training) -> _Found:
    return _found.setdefault(training, _Found())


def _begin(name: str, args: Any, kwargs: Any, result: Any) -> tuple[Expression, Tensor] | None:
    if name == "multi_head_attention_forward" and result[1] is not None:
        return Expression(), result[1]
    plan = scores_of(name, args, kwargs)
    return (plan, result) if plan else None


def _glance(module: nn.Module) -> object:
    buffers = [(id(each), toolkit.count_writes(each)) for each in module.buffers(False)]
    own = (each for name, each in vars(module).items() if name != "forward")
    return buffers, [each if type(each) in (bool, int, float) else id(each) for each in own]


def _site(module: nn.Module, trails: list[Trail]) -> AttentionSite | None:
    if type(module) is nn.MultiheadAttention:
        is_unused = not any(each.has_other_uses or each.is_returned for each in trails)
        return AttentionSite(f"{trails[0].began} (need_weights=False)") if is_unused else None
    whole = [each for each in trails if each.endings]
    if not whole or any(e.endings > 1 or e.has_other_uses or e.is_returned for e in whole):
        return None
    first, last = whole[0].began, whole[0].ended
    site = AttentionSite(f"{first}-{last.rpartition(':')[2]}" if first != last else first)
    site.takes_any_layout = all(each.then and each.then <= _ANY_LAYOUT for each in whole)
    # A mask that comes with the batch may be causal only by chance.
    if all(e.is_alone and isinstance(e.last, Attention) and e.last.is_causal() for e in whole):
        site.causal_size, site.seen = whole[0].last.shape[-2:], _glance(module)  # type: ignore[union-attr]
    return site


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    with Shadows(_begin).following() as shadows:
        yield
    found, by_module = _of(training), dict[nn.Module, list[Trail]]()
    for trail in shadows.trails:
        by_module.setdefault(trail.module, []).append(trail)
    found.has_watched, found.was_fused = True, "scaled_dot_product_attention" in shadows.called
    for module, trails in by_module.items():
        if site := _site(module, trails):
            found.sites[module] = site
        found.has_look_alike |= not site and "softmax" in shadows.called
    found.is_due = True  # not yet: a checkpoint may compute this pass again


class _Deferring(TorchFunctionMode):
    def __init__(self, site: AttentionSite) -> None:
        super().__init__()
        self._site, self._is_paused = site, False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = plain_name(toolkit.name_of(function))[0]
        if self._is_paused or (plan := scores_of(name, args, kwargs, self._site)) is None:
            return function(*args, **kwargs)

        def as_written() -> Any:
            self._is_paused = True
            product = function(*args)
            self._is_paused = False
            return product

        return Deferred(plan, as_written)


def _fused(module: nn.Module, site: AttentionSite, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not module.training:  # not by the grad mode, in which a checkpoint's two passes differ
        return usual(*args, **kwargs)
    if site.causal_size and not given_one_tensor(args, kwargs):  # the rest may shape its mask
        site.causal_size = None
    with _Deferring(site):
        output = usual(*args, **kwargs)
    # Weights that are returned beside the result were seen to be dropped.
    return output if type(output) in (tuple, list) else computed(output)


def _without_weights(
    module: nn.Module, site: AttentionSite, usual: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if len(args) > 4 or not module.training:
        return usual(*args, **kwargs)
    site.has_fused = True
    output, _ = usual(*args, **{**kwargs, "need_weights": False})
    return output, Deferred(Expression(), lambda: usual(*args, **kwargs)[1])


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    found = _of(training)
    if training.host != "script":
        return "the built-in models have no attention"
    has_switch = model_switches(training.models, "sdpa")
    if not found.has_watched or found.sites or found.was_fused or found.undo or has_switch:
        return None
    if found.has_look_alike:
        return "its products around a softmax are no plain attention, or their weights are used"
    return "the model has no attention written by hand"


@hookimpl
def perfadvisor_model(model: nn.Module, training: Training) -> None:
    found = _of(training)
    found.is_on = True
    for each, turn_on in model_switches([model], "sdpa"):
        found.undo[id(each)] = turn_on()
        for part in each.modules():
            found.sites.pop(part, None)
    for module in model.modules():
        if (site := found.sites.get(module)) and id(module) not in found.undo:
            run = _without_weights if type(module) is nn.MultiheadAttention else _fused
            found.undo[id(module)] = replace_forward(module, partial(run, module, site))


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> None:
    found = _of(training)
    if name == "step" and found.is_due:
        found.is_due = False
        for model in training.models:
            perfadvisor_model(model, training)
    for module, site in found.sites.items() if name == "forward" else ():
        if site.causal_size and training.is_real_run and module.training:
            site.causal_size = site.causal_size if _glance(module) == site.seen else None


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None]:
    found = _of(training)

    def put_back() -> None:
        found.is_on = False
        while found.undo:
            found.undo.popitem()[1]()

    return put_back


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    found = _of(training)
    if found.sites:
        return found.is_on and any(site.has_fused for site in found.sites.values())
    return bool(found.undo) or (found.was_fused and not model_switches(training.models, "sdpa"))


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    sites = list(_of(training).sites.values())
    places = ", ".join(list(dict.fromkeys(site.lines for site in sites))[:3])
    return f"in {len(sites)} modules: {places}" if sites else "by the model's own switch"
