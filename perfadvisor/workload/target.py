"""The reference workload, as the coordinator sees it."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, ClassVar, Self

from perfadvisor.errors import BadInput, plural, unknown
from perfadvisor.hooks import HostName
from perfadvisor.process.scratch import torch_failure
from perfadvisor.process.target import Launch
from perfadvisor.protocol import Machine, Message, Mode, Status
from perfadvisor.worker.process import profiler_attached
from perfadvisor.workload.cluster import find_cluster_rank
from perfadvisor.workload.config import STEP_KEYS, Config
from perfadvisor.workload.placement import Placement, place

OWN_MODELS = ("resnet50", "convnet", "fastresnet", "cifar10_convnet")
SAMPLE_MODEL = "_sample"
_SHARE_GPUS = (
    "NCCL cannot reach the GPUs that Slurm hides from a task: ask for --gpus-per-node, or add "
    "--gres-flags=allow-task-sharing"
)
BASELINE = (
    "fp32, NCHW, no cuDNN autotuning, and torch's newer defaults pinned off: SGD as a plain loop, "
    "gradients filled with zeros. Your own script likely has set_to_none already"
)


def _require_model(name: str) -> None:
    if name not in (*OWN_MODELS, SAMPLE_MODEL):
        command = [sys.executable, "-P", "-m", "perfadvisor.workload.models"]
        listed = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if listed.returncode:
            raise torch_failure(listed.stderr)
        if name not in listed.stdout.split():
            choices = f"{', '.join(OWN_MODELS)}, or a torchvision classifier"
            raise unknown("model", name, [*OWN_MODELS, *listed.stdout.split()], choices)


class SavedData(Message):
    folder: str
    description: str
    images: int
    classes: int
    checksum: str | None
    is_generated: bool


class WorkloadTarget(Message):
    """The workload to measure. The coordinator also sends this message to each rank."""

    config: Config
    placement: Placement
    data: SavedData
    workers_were_capped: bool = False
    #: Report the wait for other ranks as a phase of its own.
    time_waiting: bool = False
    kind: ClassVar[HostName] = "workload"
    steps_before_ready: ClassVar[int] = 0

    @classmethod
    def prepare(
        cls,
        asked: Config,
        machine: Machine,
        folder: Path,
        test: bool = False,
        is_shared: bool = False,
    ) -> Self:
        """Place the ranks, and save the data in `folder`. `test` adds the validation images.

        With `is_shared`, the first command that the launcher started coordinates the ranks of all.
        """
        gpus, cluster = len(machine.gpus), find_cluster_rank()
        placement = place(asked.device, asked.gpus, gpus, machine.cores, cluster, is_shared)
        config = asked.placed(placement)
        _require_model(config.model)
        from perfadvisor.workload import sources  # late, since a script's run needs no numpy

        images = sources.load(config.data, config.data_path, test)
        if len(images.labels) < config.batch_size:
            raise BadInput(
                f"the data has {len(images.labels)} training images, fewer than one batch of "
                f"{config.batch_size}. Give a smaller --batch-size."
            )
        classes = config.num_classes or images.classes
        if classes < images.classes:
            raise BadInput(
                f"num_classes is {classes}, but the data has {images.classes}. Leave that key out."
            )
        images.save(folder)
        checksum = images.checksum() if test else None
        count, is_generated = len(images.labels), images.is_generated
        data = SavedData(str(folder), images.description, count, classes, checksum, is_generated)
        capped = config.workers < asked.workers
        return cls(config.unless_given(images.defaults), placement, data, capped)

    def launch(self, folder: Path, mode: Mode) -> Launch:
        placement = self.placement
        threads = placement.cores_per_rank
        if placement.device == "cpu":
            threads -= min(self.config.workers, placement.loader_cores)
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        variables |= placement.cluster.variables() if placement.cluster else loopback
        return Launch(
            variables | {"WORLD_SIZE": str(placement.ranks)},
            "perfadvisor.workload.rank",
            placement.own_ranks,
            # A profiler does not survive a fork, nor does CUDA if an import has started it.
            may_fork=(mode.forked or placement.device == "cpu") and not profiler_attached(),
            setup=self,
            remedy=lambda fault, output: (
                _SHARE_GPUS if "device ordinal" in fault + output else None
            ),
        )

    def spread(self, ranks: int) -> Self:
        """Return a copy with this many ranks, which fill the nodes in order."""
        return dataclasses.replace(
            self, placement=self.placement.model_copy(update={"ranks": ranks})
        )

    def for_other_nodes(self) -> dict[str, Any]:
        config = self.config.model_dump(mode="json")
        return {"config": config, "ranks": self.placement.ranks, "time_waiting": self.time_waiting}

    def plan_fork_server(self, statuses: list[Status]) -> bool:
        return not profiler_attached()

    def finish_preloading(self) -> None:
        pass

    def settings(self) -> dict[str, Any]:
        step = self.config.model_dump(mode="json", include=set(STEP_KEYS))
        return {**step, "data": self.data.description}

    def describe_placement(self, statuses: list[Status]) -> tuple[str, str | None]:
        return self.placement.describe(), self.placement.backend

    def header(self, status: Status | None = None, with_baseline: bool = False) -> dict[str, str]:
        config = self.config
        workers = f"{plural(config.workers, 'loader worker')} per rank"
        if self.workers_were_capped:
            workers += " (limited by the cores; the recipe has 6)"
        return {
            "Workload": f"{config.model}, global batch {config.batch_size}, {workers}",
            "Data": self.data.description,
            **({"Baseline": BASELINE} if with_baseline else {}),
        }
