"""Builds a worker's report on its machine and its training."""

from __future__ import annotations

import contextlib
import ctypes
import platform
from pathlib import Path

import torch

from perfadvisor.protocol import Gpu, Status
from perfadvisor.worker.plugin import Stack
from perfadvisor.worker.process import (
    free_host_bytes,
    indirect_memory_bytes,
    machine_id,
    peak_resident_bytes,
)
from perfadvisor.worker.settings import precision
from perfadvisor.worker.tensors import weights_are_finite
from perfadvisor.worker.torch_compat import gpu_uuid


def _gpu(device: torch.device) -> Gpu:
    return Gpu(
        name=torch.cuda.get_device_name(device),
        uuid=gpu_uuid(device),
        cudnn=torch.backends.cudnn.version(),
        free_bytes=torch.cuda.mem_get_info(device)[0],
        reserved_bytes=torch.cuda.max_memory_reserved(device),
    )


def reset_peak(device: torch.device) -> None:
    """Reset the memory peak, so that it does not include a stack that has been switched off."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        return
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        malloc_trim(0)
    # Some sandboxed kernels lack this file. The peak then stays an upper bound.
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def status(stack: Stack, has_stepped: bool = True) -> Status:
    training, resident = stack.training, peak_resident_bytes() + indirect_memory_bytes()
    on_gpu = training.device.type == "cuda"
    details = [
        plugin.call("detail", training=training) if has_stepped else None for plugin in stack.asked
    ]
    preempted = map(stack.preempted.get, stack.asked)
    return Status(
        device="cuda" if on_gpu else "cpu",
        python=platform.python_version(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        gpu=_gpu(training.device) if on_gpu else None,
        precision=precision(training),
        setup_seconds=stack.setup_seconds,
        threads=torch.get_num_threads(),
        resident_bytes=resident,
        free_bytes=free_host_bytes(),
        machine=machine_id(),
        memory_bytes=torch.cuda.max_memory_allocated(training.device) if on_gpu else resident,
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
