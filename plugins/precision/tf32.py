"""Let fp32 matrix products use Tensor Cores, with 10 bits of mantissa in the multiplication."""

from __future__ import annotations

from collections.abc import Callable

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl

_ON = "torch.backends.cuda.matmul.allow_tf32 = True"


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="tf32",
        summary="TF32 Tensor Cores for fp32 matrix products and convolutions",
        aliases=("allow_tf32",),
        hurts="where products need all of fp32's precision",
        patch=(Edit("start", _ON),),
        saves={"forward": 0.3, "backward": 0.3},
        own_options=("tf32=true", "allow_tf32=true"),
        order=9,
        default_for=("script",),
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.device.type != "cuda" or torch.cuda.get_device_capability(training.device)[0] < 8:
        return "needs a CUDA GPU of the Ampere generation or newer"
    return None


@hookimpl
def perfadvisor_setup() -> None:
    # Only these two flags: mixing them with `fp32_precision` makes later reads raise.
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
        now = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return None

    def put_back() -> None:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = now

    return put_back
