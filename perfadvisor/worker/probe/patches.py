"""Routes the few torch calls that make up a step through the probe.

Classes are patched, because global module hooks break torch.compile's graphs, and hooks on an
instance break `torch.save(model)`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from perfadvisor.patching import holders_of
from perfadvisor.worker.probe.import_hooks import AfterImport
from perfadvisor.worker.probe.probe import Probe
from perfadvisor.worker.probe.state import Running
from perfadvisor.worker.torch_compat import (
    MAKE_ITERATOR,
    REPLICATE,
    SHARDING_MODULE,
    LoaderIterator,
    direct_call,
)

Patch = tuple[Any, str, Any, Any]  # owner, name, original, replacement


def _routed(probe: Probe, original: Any, handler: Callable[..., Any]) -> Any:
    """Wrap `original` so that the script's own calls to it go to `handler`."""

    def routed(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not probe.is_listening():
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    probe.transparent_code.add(routed.__code__)
    return functools.wraps(original)(routed)


def _module_call(probe: Probe) -> Any:
    original = torch.nn.Module.__call__
    check, script = probe.check, Running.SCRIPT

    # This runs for every layer, so it does as little as possible.
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(module, *args, **kwargs)
        if probe.running is not script and check is None:
            return direct_call(module)(*args, **kwargs)
        if not probe.is_listening():
            if check and probe.running is Running.MODEL:
                check.saw_forward()  # some trainers enter autocast inside the model
            return original(module, *args, **kwargs)
        return probe.forward(original, module, args, kwargs)

    probe.transparent_code |= {call.__code__, direct_call.__code__}
    return call


def _noting_creation(probe: Probe, original: Any) -> Any:
    @functools.wraps(original)
    def construct(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not is_dynamo_compiling() and probe.running is Running.SCRIPT:
            probe.observations.note_creation(self)

    return construct


def install(probe: Probe) -> list[Patch]:
    """Patch torch, and return the patches. Optimizer classes are added as the script uses them."""
    installed: list[Patch] = []

    def patch(owner: Any, name: str, replacement: Any) -> None:
        installed.append((owner, name, getattr(owner, name), replacement))
        setattr(owner, name, replacement)

    def route(owner: Any, name: str, handler: Callable[..., Any]) -> None:
        patch(owner, name, _routed(probe, getattr(owner, name), handler))

    def route_steps(optimizer: Any) -> None:
        is_inherited = any(type(optimizer).step is patched for *_, patched in installed)
        if not (
            is_inherited or any(o is type(optimizer) and n == "step" for o, n, *_ in installed)
        ):
            route(type(optimizer), "step", probe.optimizer_step)

    for optimizer in list(probe.optimizers.earlier):
        route_steps(optimizer)
        # A scheduler wraps `step` on the instance, and its wrapper calls the unpatched method.
        if wrapper := vars(optimizer).get("step"):
            unbound = _routed(
                probe, lambda _, *a, wrapper=wrapper, **k: wrapper(*a, **k), probe.optimizer_step
            )
            patch(
                optimizer, "step", functools.wraps(wrapper)(functools.partial(unbound, optimizer))
            )

    construct_optimizer = torch.optim.Optimizer.__init__

    @functools.wraps(construct_optimizer)
    def construct_and_track(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        construct_optimizer(optimizer, *args, **kwargs)
        route_steps(optimizer)
        if probe.running is Running.SCRIPT:
            probe.optimizers.constructed(optimizer)
            probe.trainings.constructed(optimizer, probe.optimizers.stepped)
            probe.observations.note_creation(optimizer)

    patch(torch.optim.Optimizer, "__init__", construct_and_track)
    patch(torch.nn.Module, "__call__", _module_call(probe))
    replicate = getattr(torch.nn.Module, REPLICATE)
    patch(
        torch.nn.Module,
        REPLICATE,
        lambda module: probe.parallel_copies.replicate(replicate, module),
    )
    route(torch.autograd, "backward", probe.backward)
    route(torch.nn.Module, "zero_grad", probe.zero_grad)
    route(torch.optim.Optimizer, "zero_grad", probe.zero_grad)
    route(torch.optim.Optimizer, "state_dict", probe.optimizers.save)
    route(torch.optim.Optimizer, "load_state_dict", probe.optimizers.load)
    route(torch.amp.GradScaler, "step", probe.scaler_step)
    route(DistributedDataParallel, "__init__", probe.wrap_in_ddp)

    def route_sharding(module: Any) -> None:
        original = module.fully_shard
        patched = _routed(probe, original, probe.shard)
        for holder, _ in holders_of("fully_shard", original):
            patch(holder, "fully_shard", patched)

    if (
        probe.make_follower is None
    ):  # `perfadvisor.profile()` has no plugins, and must leave no import hook behind.
        AfterImport(SHARDING_MODULE, route_sharding)
    route(DataLoader, "__iter__", probe.open_loader)
    route(DataLoader, MAKE_ITERATOR, probe.open_loader)  # for a subclass with its own `__iter__`
    route(LoaderIterator, "__next__", probe.next_batch)
    if probe.measuring or probe.live_profile:
        route(torch.nn.Module, "state_dict", probe.saving)
        route(torch, "save", probe.saving)
    if probe.curve:
        route(torch.amp.GradScaler, "scale", probe.scaler_scale)
    if probe.observations.is_observing:
        for kind in (torch.nn.Module, DataLoader):
            patch(kind, "__init__", _noting_creation(probe, kind.__init__))
        # A model that is copied or unpickled is never constructed.
        patch(
            torch.nn.Module, "__setstate__", _noting_creation(probe, torch.nn.Module.__setstate__)
        )
        if probe.make_follower is None:
            probe.frameworks.note_option_calls(probe.observations.configured)
    return installed
