"""Train with 16-bit weights, fp32 batch norm and fp32 master weights, like Apex's O2.

It needs only torch. Unlike autocast, it casts nothing between layers, and DDP sends half the bytes.
"""

from __future__ import annotations

import torch

from perfadvisor import Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit import BatchNorm, foreach_copy_

from . import loss_scaling


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="amp_o2",
        summary="16-bit weights over fp32 master weights and batch norm (Apex's O2)",
        aliases=("o2",),
        conflicts=("amp", "bf16"),
        hurts="Layers that need fp32, such as a softmax over many values, run in 16 bits and lose "
        "accuracy.",
        edit="model.half() except batch norm; step fp32 copies of the weights, and copy them back",
        saves={"forward": 0.5, "backward": 0.5},
        order=12,
        default_for=(),
    )


@hookimpl
def perfadvisor_unavailable(training: Training, choice: str | None) -> str | None:
    if training.host == "script":
        return "a script's own clipping and checkpoints would see 16-bit weights; use amp"
    is_bf16 = loss_scaling.half_type(training, choice) == torch.bfloat16
    return toolkit.why_no_bf16(training) if is_bf16 else None


@hookimpl
def perfadvisor_model(model: torch.nn.Module, training: Training, choice: str | None) -> None:
    if training.host == "script":
        return
    half = loss_scaling.half_type(training, choice)
    # The scaler is created now, so that the optimizer's plugins know about it.
    loss_scaling.scaler(training, choice)
    for layer in (layer for layer in model.modules() if not isinstance(layer, BatchNorm)):
        for buffer in layer.buffers(recurse=False):
            buffer.data = buffer.data.to(half) if buffer.is_floating_point() else buffer.data
        for weight in layer.parameters(recurse=False):
            if weight not in training.masters:
                training.masters[weight] = torch.nn.Parameter(weight.data, weight.requires_grad)
                weight.data = weight.data.to(half)
    model.register_forward_hook(lambda _, inputs, logits: logits.float())


@hookimpl
def perfadvisor_optimizer(optimizer: torch.optim.Optimizer, training: Training) -> None:
    for weight, master in training.masters.items():
        # Another plugin may have changed the weight's layout since the master was made.
        master.data = torch.empty_like(weight, dtype=master.dtype).copy_(master.data)
    for group in optimizer.param_groups:
        group["params"] = [training.masters.get(weight, weight) for weight in group["params"]]


@hookimpl
def perfadvisor_input(
    tensor: torch.Tensor, training: Training, choice: str | None
) -> torch.Tensor | None:
    if training.masters and tensor.is_floating_point():
        return tensor.to(loss_scaling.half_type(training, choice))
    return None


@hookimpl
def perfadvisor_optimizer_step(
    optimizer: torch.optim.Optimizer, training: Training, choice: str | None
) -> bool | None:
    if not training.masters:
        return None
    for weight, master in training.masters.items():
        if weight.grad is None:
            master.grad = None
        elif master.grad is None:
            master.grad = torch.empty_like(master)
    updated = {w: master for w, master in training.masters.items() if w.grad is not None}
    with torch.no_grad():
        foreach_copy_([m.grad for m in updated.values()], [w.grad for w in updated])  # type: ignore[misc]
        if not loss_scaling.step(optimizer, training, choice):
            optimizer.step()
        foreach_copy_(list(updated), list(updated.values()))
    return True


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(training.masters) and all(w.element_size() == 2 for w in training.masters)


perfadvisor_backward = hookimpl(loss_scaling.backward)
perfadvisor_save_state = hookimpl(loss_scaling.save)
perfadvisor_load_state = hookimpl(loss_scaling.load)
perfadvisor_detail = hookimpl(loss_scaling.describe)
