"""Let fp32 matrix products use Tensor Cores, with 10 bits of mantissa in the multiplication."""

from __future__ import annotations

from collections.abc import Callable

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl, toolkit

_ON = "torch.backends.cuda.matmul.allow_tf32 = True"


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="tf32",
        summary="TF32 Tensor Cores for fp32 matrix products and convolutions",
        aliases=("allow_tf32",),
        hurts="Matrix products keep only 10 bits of mantissa, which hurts a model that needs full "
        "fp32 precision.",
        patch=(Edit("start", _ON),),
        saves={"forward": 0.3, "backward": 0.3},
        own_options=("tf32=true", "allow_tf32=true"),
        order=9,
        default_for=("script",),
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if toolkit.device_of(training.device).capability() < (8, 0):
        return "needs a CUDA GPU of the Ampere generation or newer"
    return None


@hookimpl
def perfadvisor_setup() -> None:
    # Setting the flag on top of the script's own "medium" would make later reads of it raise.
    if not perfadvisor_in_effect():
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.allow_tf32 = True


@hookimpl
def perfadvisor_in_effect() -> bool:
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32)
    except RuntimeError:  # the script has chosen through `fp32_precision`
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@hookimpl
def perfadvisor_switch() -> Callable[[], None] | None:
    try:
        current = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    except RuntimeError:  # the script uses `fp32_precision`, so the flags cannot be restored
        return None

    def restore() -> None:
        if not current[0]:
            torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = current

    return restore
