"""Another size for DDP's buckets: small ones start sooner, and large ones need fewer calls."""

from __future__ import annotations

from typing import Any

from perfadvisor import Optimization, Training, hookimpl

from .ddp_support import why_no_ddp

_USUAL_MIB = 50  # twice torch's own


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="ddp_bucket_size",
        summary="another size of DDP's buckets; a ladder finds it, or give ddp_bucket_size=MIB",
        aliases=("bucket_size", "bucket_cap_mb"),
        hurts="too large a bucket leaves no backward pass to hide its all-reduce behind",
        edit="DistributedDataParallel(..., bucket_cap_mb=N)",
        saves={"backward": 0.04},
        order=53,
        default_for=(),
    )


def _mib(choice: str | None) -> int:
    if choice is not None and not (choice.isdecimal() and int(choice)):
        raise ValueError(f"ddp_bucket_size={choice} is no size; write it like ddp_bucket_size=50")
    return int(choice or _USUAL_MIB)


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
