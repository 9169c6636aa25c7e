"""Change the size of DDP's gradient buckets.

Small buckets start their all-reduce sooner, and large ones need fewer calls.
"""

from __future__ import annotations

from typing import Any

from perfadvisor import Optimization, Training, hookimpl

from .ddp_support import why_no_ddp

_DEFAULT_MIB = 50  # twice torch's default


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="ddp_bucket_size",
        summary="a different DDP bucket size; a ladder finds it, or give ddp_bucket_size=MIB",
        aliases=("bucket_size", "bucket_cap_mb"),
        hurts="If a bucket is too large, its all-reduce starts too late to overlap the backward "
        "pass.",
        edit="DistributedDataParallel(..., bucket_cap_mb=N)",
        saves={"backward": 0.04},
        order=53,
        default_for=(),
    )


def _mib(choice: str | None) -> int:
    if choice is not None and not (choice.isdecimal() and int(choice)):
        raise ValueError(
            f"ddp_bucket_size={choice} is not a size; write it like ddp_bucket_size=50"
        )
    return int(choice or _DEFAULT_MIB)


@hookimpl
def perfadvisor_choices() -> list[str]:
    return ["10", "50", "200"]


@hookimpl
def perfadvisor_ddp(options: dict[str, Any], choice: str | None) -> None:
    options["bucket_cap_mb"] = _mib(choice)


@hookimpl
def perfadvisor_in_effect(training: Training, choice: str | None) -> bool:
    return {replica.bucket_bytes_cap for replica in training.replicas} == {_mib(choice) << 20}


perfadvisor_unavailable = hookimpl(why_no_ddp)
