"""The reference workload, as the coordinator sees it."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perfadvisor.errors import BadInput
from perfadvisor.hooks import HostName
from perfadvisor.measure.cards import Card
from perfadvisor.measure.host import Launch
from perfadvisor.worker.process import profiler_attached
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
        self._workers_were_capped = request.workers is None and self.config.workers < 6
        images = sources.load(request.data, scratch)
        if len(images.labels) < self.config.batch_size:
            raise BadInput(
                f"the data has {len(images.labels)} training images, fewer than one batch of "
                f"{self.config.batch_size}. Give a smaller --batch-size."
            )
        images.save(scratch)
        self._data, self._classes, self._scratch = images.description, images.classes, scratch

    def launch(self, folder: Path, stack: Sequence[Card], checking: bool) -> Launch:
        threads = self.placement.cores_per_rank
        if self.placement.device == "cpu":
            threads -= min(self.config.workers, self.placement.loader_cores)
        variables = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        # CUDA and profilers do not survive a fork.
        fork = self.placement.device == "cpu" and not profiler_attached()
        workload = {
            "fork": fork,
            "placement": self.placement.model_dump(),
            "config": self.config.model_dump(),
            "data": str(self._scratch),
            "classes": self._classes,
        }
        module = "perfadvisor.workload.launch"
        command = [sys.executable, "-P", "-m", module]
        return Launch(command, variables, {"workload": workload}, module if fork else None)

    def settings(self) -> dict[str, Any]:
        return {**self.config.model_dump(), "data": self._data}

    def describe_placement(self, statuses: list[dict[str, Any]]) -> tuple[str, str | None]:
        return self.placement.describe(), self.placement.backend

    def header(self, status: dict[str, Any]) -> dict[str, str]:
        config = self.config
        workers = f"{config.workers} loader worker{'s' * (config.workers != 1)} a rank"
        if self._workers_were_capped:
            workers += " (the recipe has 6; no more than the cores allow)"
        return {
            "Workload": f"{config.model}, global batch {config.batch_size}, {workers}",
            "Data": self._data,
            "Baseline": BASELINE,
        }
