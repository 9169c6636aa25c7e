"""Keep FSDP2's weights whole from the forward pass to the backward: one all-gather, not two."""

from __future__ import annotations

from typing import Any

from perfadvisor import Edit, Optimization, Training, hookimpl
from perfadvisor.worker.torch_compat import shard_groups

from ._sharding import sharded, why_no_blocks


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="fsdp_keep_gathered",
        summary="FSDP2 keeps the weights gathered after the forward pass",
        aliases=("no_reshard", "no_reshard_after_forward", "zero2"),
        changes="nothing",
        hurts="every rank holds all the weights at the end of the forward pass",
        edit="fully_shard(..., reshard_after_forward=False)",
        patch=(Edit("keyword", "reshard_after_forward=False", "fully_shard"),),
        saves={"backward": 0.2},
        own_options=("reshard_after_forward=false", "fsdp_reshard_after_forward=false"),
        order=45,
        default_for=("script",),
    )


@hookimpl
def perfadvisor_shard(options: dict[str, Any]) -> None:
    options["reshard_after_forward"] = False


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return all(group.post_forward_mesh_info is None for group in shard_groups(sharded(training)))


perfadvisor_unavailable = hookimpl(why_no_blocks)
