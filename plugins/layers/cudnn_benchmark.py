"""Let cuDNN time its convolution algorithms for each new shape, and keep the fastest."""

from __future__ import annotations

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="cudnn_benchmark",
        summary="cuDNN autotuning of convolution algorithms",
        aliases=("cudnn", "cudnn_autotune"),
        hurts="cuDNN tunes again for each new input shape, which slows training if the shapes "
        "keep changing.",
        patch=(Edit("start", "torch.backends.cudnn.benchmark = True"),),
        saves={"forward": 0.1, "backward": 0.1},
        own_options=("cudnn_benchmark=true",),
        order=50,
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.device.type != "cuda":
        return "needs CUDA: cuDNN does not run on a CPU"
    if not torch.backends.cudnn.is_available():
        return "this build of torch has no cuDNN"
    if training.models and all(p.dim() < 3 for m in training.models for p in m.parameters()):
        return "the model has no convolutions"
    return None


@hookimpl
def perfadvisor_setup() -> None:
    torch.backends.cudnn.benchmark = True


@hookimpl
def perfadvisor_in_effect() -> bool:
    return bool(torch.backends.cudnn.benchmark)
