"""Send gradients between ranks as bf16, which halves the bytes."""

from __future__ import annotations

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from perfadvisor import Optimization, Training, hookimpl
from perfadvisor.toolkit import communication_hooks

from .ddp_support import why_no_ddp


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="ddp_compress",
        summary="all-reduce the gradients in bf16",
        aliases=("compressed_gradients", "ddp_compressed_gradients", "bf16_compress"),
        changes="gradients",
        hurts="Gradients keep only 8 bits of precision. On a fast link, the casts cost more than "
        "the smaller transfer saves.",
        edit="ddp.register_comm_hook(None, default_hooks.bf16_compress_hook)",
        saves={"backward": 0.08},
        order=54,
        default_for=(),
    )


# DDP recognises torch's hook by its name and refuses it for gloo, although gloo can add bf16.
def _send_as_bf16(group: Any, bucket: Any) -> Any:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    return bf16_compress_hook(group, bucket)


# DDP accepts only its exact annotations, or none
_send_as_bf16.__annotations__ = {}


def _hook_names(replica: DistributedDataParallel) -> list[str]:
    return [getattr(hook, "__name__", "") for hook in communication_hooks(replica)]


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if any(
        _hook_names(replica) not in ([], [_send_as_bf16.__name__]) for replica in training.replicas
    ):
        return "DDP takes one communication hook, and the script has its own"
    return why_no_ddp(training)


@hookimpl
def perfadvisor_replica(replica: DistributedDataParallel) -> None:
    replica.register_comm_hook(replica.process_group, _send_as_bf16)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(training.replicas) and all(
        _send_as_bf16.__name__ in _hook_names(replica) for replica in training.replicas
    )
