"""Turn off DDP's `find_unused_parameters` for a model that uses all its parameters.

That saves a walk of the autograd graph and an extra all-reduce in every step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit import upstream_leaves

from .ddp_support import why_no_ddp

#: The name of a parameter that was seen to get no gradient.
_unused: WeakKeyDictionary[Training, str] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="ddp_no_unused",
        summary="DDP without find_unused_parameters, where no parameter is unused",
        aliases=("no_find_unused", "find_unused_parameters_off"),
        changes="nothing",
        hurts="DDP raises an error if a later step leaves a parameter unused.",
        edit="DistributedDataParallel(..., find_unused_parameters=False)",
        patch=(Edit("keyword", "find_unused_parameters=False"),),
        remedies={"Expected to have finished reduction": "some steps leave a parameter unused"},
        saves={"forward": 0.05, "backward": 0.05},
        own_options=("find_unused_parameters=false", "ddp_find_unused_parameters=false"),
        order=50,
        default_for=(),
        unless_named="skip",
    )


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    def note_unused(model: torch.nn.Module, _: Any, output: Any) -> None:
        tensors = [leaf for leaf in toolkit.tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        used = set(map(id, upstream_leaves(tensors)))
        if not used:
            return
        for name, weight in model.named_parameters():
            if weight.requires_grad and id(weight) not in used:
                _unused.setdefault(training, name)

    with contextlib.ExitStack() as hooks:
        for replica in training.replicas:
            hooks.enter_context(replica.module.register_forward_hook(note_unused))
        yield


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training in _unused and not perfadvisor_in_effect(training):
        return f"{_unused[training]} gets no gradient, so DDP has to look for it"
    return why_no_ddp(training)


@hookimpl
def perfadvisor_ddp(options: dict[str, Any]) -> None:
    if options.get("find_unused_parameters"):
        options["find_unused_parameters"] = False


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return not any(replica.find_unused_parameters for replica in training.replicas)
