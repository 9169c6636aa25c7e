"""What the fused and batched optimizers share."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from perfadvisor import Training
from perfadvisor.worker.torch_compat import let_unscale, unscales


def why_not_fusable(optimizers: Iterable[torch.optim.Optimizer]) -> str | None:
    groups = (group for each in optimizers for group in each.param_groups if not group.get("fused"))
    for parameter in (parameter for group in groups for parameter in group["params"]):
        if parameter.dtype not in (torch.float32, torch.float64):
            return "a fused optimizer can silently skip parameters that are not fp32"
        if parameter.grad is not None and parameter.grad.is_sparse:
            return "a fused optimizer cannot take sparse gradients"
    return None


def undo(training: Training) -> Callable[[], None]:
    optimizers = {each: unscales(each) for each in training.optimizers}
    groups = [group for each in optimizers for group in each.param_groups]
    flags: list[dict[str, object]] = [
        {name: group[name] for name in ("fused", "foreach") if name in group} for group in groups
    ]
    states = (state for each in optimizers for state in each.state.values())
    # An unfused Adam that counted its steps on the GPU would wait for each count.
    counts = [
        (s, s["step"].device)
        for s in states
        if isinstance(s, dict) and torch.is_tensor(s.get("step"))
    ]

    def put_back() -> None:
        for optimizer, did_unscale in optimizers.items():
            let_unscale(optimizer, did_unscale)
        for group, own in zip(groups, flags):
            group.update(own)
        for state, device in counts:
            state["step"] = state["step"].to(device)

    return put_back
