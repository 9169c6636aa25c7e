"""Keep FSDP2's weights whole from the forward pass to the backward: one all-gather, not two."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from perfadvisor import Edit, Optimization, Training, hookimpl
from perfadvisor.toolkit import every_sharded_module, shard_groups

from .fsdp_support import sharded, why_no_blocks

#: Where each group was to be sharded after a forward pass, if anywhere.
_as_written: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="fsdp_keep_gathered",
        summary="FSDP2 keeps the weights gathered after the forward pass",
        aliases=("no_reshard", "no_reshard_after_forward", "zero2"),
        changes="nothing",
        hurts="every rank holds all the weights at the end of the forward pass; as an edit, it "
        "leaves stale weights in a model with no backward pass, such as a teacher",
        patch=(Edit("keyword", "reshard_after_forward=False", "fully_shard"),),
        saves={"backward": 0.2},
        own_options=("reshard_after_forward=false", "fsdp_reshard_after_forward=false"),
        order=45,
        default_for=("script",),
        unless_named="no_edit",
    )


def _is_trained(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _keep_if_backward_follows(module: nn.Module, _: Any) -> None:
    """Only a backward pass shards it again, and whole weights miss what happens to the shards."""
    for group in shard_groups([module]):
        usual = _as_written.setdefault(group, group.post_forward_mesh_info)
        keeps = torch.is_grad_enabled() and _is_trained(module)
        group.post_forward_mesh_info = None if keeps else usual


@hookimpl
def perfadvisor_shard(module: nn.Module) -> None:
    module.register_forward_pre_hook(_keep_if_backward_follows)


@hookimpl
def perfadvisor_phase(name: str) -> None:
    for group in _as_written if name == "optimizer" else ():
        if group.post_forward_mesh_info is None and _as_written[group] is not None:
            group.reshard()  # its backward pass may never have come


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    def keep(modules: list[Any]) -> bool:
        return all(group.post_forward_mesh_info is None for group in shard_groups(modules))

    if any(usual is not None for usual in _as_written.values()):
        return True
    own = sharded(training)
    trained = list(filter(_is_trained, own))
    others = [each for each in every_sharded_module() if each not in own]
    # An edit that reaches a teacher too is not what was measured.
    return keep(trained) and not (len(others) > 1 and keep(others))


perfadvisor_unavailable = hookimpl(why_no_blocks)
