"""Keep FSDP2's weights gathered after the forward pass, which saves the second all-gather."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from perfadvisor import Edit, Optimization, Training, hookimpl
from perfadvisor.toolkit import all_sharded_modules, fsdp_param_groups

from .fsdp_support import sharded, why_no_blocks

#: Each group's original `post_forward_mesh_info`, which is None if it was not to be resharded.
_original_mesh_info: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="fsdp_keep_gathered",
        summary="FSDP2 keeps the weights gathered after the forward pass",
        aliases=("no_reshard", "no_reshard_after_forward", "zero2"),
        changes="nothing",
        hurts="Every rank holds all the weights at the end of the forward pass. In an edited "
        "script, a model with no backward pass, such as a teacher, is left with stale weights.",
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
    """Keep the weights gathered only if a backward pass will follow.

    Nothing else reshards them, and gathered weights miss any update to the shards.
    """
    for group in fsdp_param_groups([module]):
        original = _original_mesh_info.setdefault(group, group.post_forward_mesh_info)
        keeps = torch.is_grad_enabled() and _is_trained(module)
        group.post_forward_mesh_info = None if keeps else original


@hookimpl
def perfadvisor_shard(module: nn.Module) -> None:
    module.register_forward_pre_hook(_keep_if_backward_follows)


@hookimpl
def perfadvisor_phase(name: str) -> None:
    if name != "optimizer":
        return
    for group in _original_mesh_info:
        if group.post_forward_mesh_info is None and _original_mesh_info[group] is not None:
            group.reshard()  # its backward pass may never have come


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    def stay_gathered(modules: list[Any]) -> bool:
        return all(group.post_forward_mesh_info is None for group in fsdp_param_groups(modules))

    if any(original is not None for original in _original_mesh_info.values()):
        return True
    model_modules = sharded(training)
    trained = list(filter(_is_trained, model_modules))
    others = [module for module in all_sharded_modules() if module not in model_modules]
    # An edit that also affects a teacher model is not what was measured.
    return stay_gathered(trained) and not (len(others) > 1 and stay_gathered(others))


perfadvisor_unavailable = hookimpl(why_no_blocks)
