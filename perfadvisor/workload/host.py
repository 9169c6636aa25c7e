"""The reference workload, as the coordinator sees it."""

import os
import sys
from pathlib import Path
from typing import Any

from perfadvisor.errors import BadInput
from perfadvisor.hooks import HostName
from perfadvisor.measure.host import Launch
from perfadvisor.workload import sources
from perfadvisor.workload.config import Request, configure, place

BASELINE = (
    "fp32, NCHW, no cuDNN autotuning, and torch's newer defaults pinned off: SGD as a plain loop, "
    "gradients filled with zeros. Your own script likely has set_to_none already"
)


class WorkloadHost:
    name: HostName = "workload"
    steps_before_ready = 0

    def __init__(self, request: Request, gpus: int, cores: int, scratch: Path) -> None:
        self.placement = place(request, gpus, cores)
        self.config = configure(request, self.placement)
        images = sources.load(request.data, scratch)
        if len(images.labels) < self.config.batch_size:
            raise BadInput(
                f"the data has {len(images.labels)} training images, fewer than one batch of "
                f"{self.config.batch_size}. Give a smaller --batch-size."
            )
        images.save(scratch)
        self._data, self._classes, self._scratch = images.description, images.classes, scratch

    def launch(self, folder: Path, stack: Any, checking: bool) -> Launch:
        variables = {
            "OMP_NUM_THREADS": os.environ.get(
                "OMP_NUM_THREADS", str(self.placement.cores_per_rank)
            ),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        workload = {
            "placement": self.placement.model_dump(),
            "config": self.config.model_dump(),
            "data": str(self._scratch),
            "classes": self._classes,
        }
        command = [sys.executable, "-P", "-m", "perfadvisor.workload.launch"]
        return Launch(command, variables, {"workload": workload})

    def settings(self) -> dict[str, Any]:
        return {**self.config.model_dump(), "data": self._data}

    def describe_placement(self, statuses: list[dict[str, Any]]) -> tuple[str, str | None]:
        return self.placement.describe(), self.placement.backend

    def header(self, status: dict[str, Any]) -> dict[str, str]:
        config = self.config
        workers = f"{config.workers} loader worker{'s' * (config.workers != 1)} a rank"
        return {
            "Workload": f"{config.model}, global batch {config.batch_size}, {workers}",
            "Data": self._data,
            "Baseline": BASELINE,
        }
