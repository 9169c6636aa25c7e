"""Make gradients views into DDP's buckets, which saves two copies and their memory."""

from typing import Any

from perfadvisor import Optimization, Training, hookimpl

from .ddp_support import why_no_ddp


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="ddp_bucket_views",
        summary="gradients as views into DDP's buckets",
        aliases=("bucket_views", "gradient_as_bucket_view"),
        changes="nothing",
        hurts="Calling detach_() on a gradient raises an error. With set_to_none, only one of the "
        "two copies is saved.",
        edit="DistributedDataParallel(..., gradient_as_bucket_view=True)",
        saves={"backward": 0.05},
        order=51,
        default_for=(),
    )


@hookimpl
def perfadvisor_ddp(options: dict[str, Any]) -> None:
    options["gradient_as_bucket_view"] = True


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(training.replicas) and all(r.gradient_as_bucket_view for r in training.replicas)


perfadvisor_unavailable = hookimpl(why_no_ddp)
