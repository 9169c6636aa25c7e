"""Use automatic mixed precision: convolutions and matrix products run in 16 bits.

The weights stay in fp32. Give `amp=bf16` or `amp=fp16` to choose the type; fp16 adds loss scaling.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit import has_shards

from . import loss_scaling
from .fp32_outputs import autocast, exposes_activations


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="amp",
        summary="mixed precision: autocast, with loss scaling for fp16",
        aliases=("autocast", "mixed_precision", "amp_o1"),
        hurts="bf16 is much slower on CPUs without bf16 instructions.",
        patch=(Edit("forward", 'torch.autocast("{device}", dtype=torch.bfloat16)'),),
        saves={"forward": 0.5, "backward": 0.5},
        computes_in="bf16",
        own_options=loss_scaling.OWN_OPTIONS,
        order=10,
    )


@hookimpl
def perfadvisor_unavailable(training: Training, choice: str | None) -> str | None:
    is_bf16 = loss_scaling.half_type(training, choice) == torch.bfloat16
    if training.models and all(type(model) is torch.nn.Embedding for model in training.models):
        return "the steps call only embeddings, which autocast leaves in fp32"
    if not is_bf16 and has_shards(training):
        return "fp16's loss scale cannot reach sharded gradients; use bf16"
    return toolkit.why_no_bf16(training) if is_bf16 else None


@hookimpl
def perfadvisor_model(training: Training, choice: str | None) -> None:
    # The scaler is created now, so that the optimizer's plugins know about it.
    loss_scaling.scaler(training, choice)
    if has_shards(training) and (why := perfadvisor_unavailable(training, choice)):
        training.step_aside("amp", why)


@hookimpl
def perfadvisor_choices(training: Training) -> list[str]:
    """Choose fp16 explicitly on a GPU without bf16, so that the result and the edits name it."""
    return ["fp16"] if training.host == "script" and toolkit.why_no_bf16(training) else []


@hookimpl
def perfadvisor_phase(
    name: str, training: Training, choice: str | None
) -> AbstractContextManager[Any] | None:
    if name == "forward" and "amp" not in training.stepped_aside:
        loss_scaling.keep_statistics(training, choice)
        return autocast(training, loss_scaling.half_type(training, choice))
    return loss_scaling.around_an_update(training, choice) if name == "optimizer" else None


@hookimpl
def perfadvisor_edits(training: Training) -> list[Edit] | None:
    # Under `nn.DataParallel`, an edit's bf16 would become fp16 in the threads.
    return [] if exposes_activations(training) or training.is_data_parallel else None


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return training.autocast_dtype is not None


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return lambda: None


perfadvisor_backward = hookimpl(loss_scaling.backward_anywhere)
perfadvisor_optimizer_step = hookimpl(loss_scaling.step)
perfadvisor_save_state = hookimpl(loss_scaling.save)
perfadvisor_load_state = hookimpl(loss_scaling.load)
perfadvisor_detail = hookimpl(loss_scaling.describe)
