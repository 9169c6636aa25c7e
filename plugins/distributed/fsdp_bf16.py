"""Use FSDP2's own mixed precision: weights are stored in fp32, but gathered and used in bf16."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl
from perfadvisor.toolkit import fsdp_param_groups, why_no_bf16

from .fsdp_support import sharded, why_no_fsdp

_POLICY = (
    "mp_policy=torch.distributed.fsdp.MixedPrecisionPolicy("
    "param_dtype=torch.bfloat16, reduce_dtype=torch.float32)"
)


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="fsdp_bf16",
        summary="FSDP2's mixed precision: half the bytes to gather, and products in bf16",
        aliases=("fsdp_mixed_precision", "mp_policy"),
        conflicts=("amp", "bf16"),
        hurts="Unlike autocast, it keeps no layer in fp32, and the model's outputs are bf16.",
        patch=(Edit("keyword", _POLICY, "fully_shard"),),
        saves={"forward": 0.5, "backward": 0.5},
        computes_in="bf16",
        own_options=("mixed_precision=bf16", "bf16=true"),
        order=13,
        default_for=("script",),
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    return why_no_fsdp(training) or why_no_bf16(training)


@hookimpl
def perfadvisor_shard(options: dict[str, Any]) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy = options.get("mp_policy") or MixedPrecisionPolicy()
    if policy.param_dtype in (None, torch.float32):
        types = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
        options["mp_policy"] = dataclasses.replace(policy, **types)  # type: ignore[arg-type]


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    types = {group.mp_policy.param_dtype for group in fsdp_param_groups(sharded(training))}
    return bool(types & {torch.bfloat16, torch.float16})
