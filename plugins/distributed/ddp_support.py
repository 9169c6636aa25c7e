"""Helpers shared by the DDP optimizations."""

from __future__ import annotations

from perfadvisor import Training


def why_no_ddp(training: Training) -> str | None:
    if training.models and not training.replicas:
        return "needs DDP" + (": give --gpus N" if training.host == "workload" else "")
    return None
