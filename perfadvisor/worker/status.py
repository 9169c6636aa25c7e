"""Builds a worker's report on its machine and its training."""

from __future__ import annotations

import platform

import torch

from perfadvisor.protocol import Status
from perfadvisor.worker.devices import device_of
from perfadvisor.worker.plugin import Stack
from perfadvisor.worker.process import (
    free_host_bytes,
    indirect_memory_bytes,
    local_ranks,
    machine_id,
    peak_resident_bytes,
)
from perfadvisor.worker.settings import precision
from perfadvisor.worker.tensors import weights_are_finite


def status(stack: Stack, has_stepped: bool = True) -> Status:
    training, resident = stack.training, peak_resident_bytes() + indirect_memory_bytes()
    device = device_of(training.device)
    details = [
        plugin.call("detail", training=training) if has_stepped else None for plugin in stack.asked
    ]
    preempted = map(stack.preempted.get, stack.asked)
    return Status(
        device="cuda" if device.is_gpu else "cpu",
        python=platform.python_version(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        gpu=device.describe(),
        precision=precision(training),
        setup_seconds=stack.setup_seconds,
        threads=torch.get_num_threads(),
        resident_bytes=resident,
        free_bytes=free_host_bytes(),
        machine=machine_id(),
        memory_bytes=device.peak_bytes() if device.is_gpu else resident,
        memory_limit=device.used_bytes() + device.free_bytes(local_ranks(training.ranks)),
        finite=weights_are_finite(training),
        parameters=sum(
            weight.numel() for model in training.models for weight in model.parameters()
        ),
        loader_workers=max((loader.num_workers for loader in training.loaders), default=0),
        prefetch_factor=max(
            (loader.prefetch_factor or 0 for loader in training.loaders), default=0
        ),
        details=[str(detail) if detail else None for detail in details],
        preempted=[by and (by[0].metadata().name, by[1]) for by in preempted],
    )
