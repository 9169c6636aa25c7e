"""Tell DDP that every step uses the same parameters, so that it stops looking for unused ones."""

from typing import Any

from perfadvisor import Optimization, Training, hookimpl

from .ddp_support import why_no_ddp


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="ddp_static_graph",
        summary="DDP assumes that the graph never changes",
        aliases=("static_graph",),
        changes="nothing",
        hurts="DDP fails or gives wrong gradients if the parameters in use change from step to "
        "step.",
        edit="DistributedDataParallel(..., static_graph=True)",
        saves={"backward": 0.03},
        order=52,
        default_for=(),
        unless_named="skip",
    )


@hookimpl
def perfadvisor_ddp(options: dict[str, Any]) -> None:
    options["static_graph"] = True


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(training.replicas) and all(replica.static_graph for replica in training.replicas)


perfadvisor_unavailable = hookimpl(why_no_ddp)
