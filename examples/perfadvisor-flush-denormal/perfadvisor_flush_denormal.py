"""A complete third-party plugin: treat denormal floats as zero, since CPUs are slow at them."""

import torch

from perfadvisor import Optimization, Training, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="flush_denormal",
        summary="treat denormal floats as zero on the CPU",
        hurts="Values below about 1e-38 become zero, which hurts a model that depends on them.",
        edit="torch.set_flush_denormal(True)",
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    return None if training.device.type == "cpu" else "it changes only a CPU's arithmetic"


@hookimpl
def perfadvisor_setup() -> None:
    torch.set_flush_denormal(True)


@hookimpl
def perfadvisor_in_effect() -> bool:
    return float(torch.tensor(1e-30) * 1e-10) == 0
