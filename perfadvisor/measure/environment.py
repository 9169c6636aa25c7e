"""Describes the hardware and software that a result was measured on."""

import platform
import re
from pathlib import Path

import psutil

from perfadvisor import __version__
from perfadvisor.process.target import Target
from perfadvisor.protocol import Status
from perfadvisor.results.base import Environment


def _cpu_name() -> str:
    match = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


def describe_environment(target: Target, statuses: list[Status], pinned: bool) -> Environment:
    status = statuses[0]
    gpus = {rank.gpu.uuid: rank.gpu.name for rank in statuses if rank.gpu}
    placement, backend = target.describe_placement(statuses)
    return Environment(
        device=status.device,
        ranks=len(statuses),
        backend=backend,
        placement=placement,
        gpus=list(gpus.values()),
        cpu=_cpu_name(),
        cores=len(psutil.Process().cpu_affinity() or []),
        threads=status.threads,
        allocator="pinned" if pinned else "default",
        system=f"{platform.system()} {platform.release()}",
        perfadvisor=__version__,
        cudnn=status.gpu.cudnn if status.gpu else None,
        python=status.python,
        torch=status.torch,
        cuda=status.cuda,
    )
