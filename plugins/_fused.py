"""What the fused optimizers share."""

from __future__ import annotations

from collections.abc import Iterable

import torch


def why_not_fusable(optimizers: Iterable[torch.optim.Optimizer]) -> str | None:
    groups = (group for each in optimizers for group in each.param_groups if not group.get("fused"))
    for parameter in (parameter for group in groups for parameter in group["params"]):
        if parameter.dtype not in (torch.float32, torch.float64):
            return "a fused optimizer can silently skip parameters that are not fp32"
        if parameter.grad is not None and parameter.grad.is_sparse:
            return "a fused optimizer cannot take sparse gradients"
    return None
