"""What torch says about this machine."""

from __future__ import annotations

import os
import platform
from pathlib import Path
from typing import Any

import torch


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    limit = Path("/sys/fs/cgroup/cpu.max")
    if limit.exists():
        quota, period = limit.read_text().split()
        if quota != "max":
            cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def software() -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }


def gpu(device: torch.device) -> dict[str, Any] | None:
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return {
        "name": properties.name,
        "uuid": f"GPU-{properties.uuid}",
        "cudnn": torch.backends.cudnn.version(),
        "free_bytes": torch.cuda.mem_get_info(device)[0],
        "reserved_bytes": torch.cuda.max_memory_reserved(device),
    }
