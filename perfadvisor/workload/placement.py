"""Decides where the workload's ranks run: the device, the backend and the cores."""

from typing import Literal

from pydantic import BaseModel

from perfadvisor.errors import BadInput, plural
from perfadvisor.protocol import Sendable
from perfadvisor.workload.cluster import ClusterRank

CPU_CORES_PER_LOADER_WORKER = 4
MAX_RANKS = 64  # on one machine; a typing slip must not start thousands of processes


class Placement(BaseModel, Sendable):
    device: Literal["cpu", "cuda"]
    ranks: int
    backend: Literal["nccl", "gloo"] | None
    gpus: int
    cores_per_rank: int
    #: Set when an outside launcher started this command as one of the ranks.
    cluster: ClusterRank | None = None
    #: If above 0, each command that the launcher started runs this many ranks, and the first
    #: command coordinates them all.
    per_member: int = 0

    @property
    def own_ranks(self) -> range:
        """The ranks that this command starts."""
        if self.cluster is None:
            return range(self.ranks)
        count = self.per_member or 1
        return range(self.ranks)[self.cluster.rank * count :][:count]

    @property
    def loader_cores(self) -> int:
        """The cores for loader workers. On a CPU they compete with the model, which adds noise."""
        return self.cores_per_rank // (1 if self.device == "cuda" else CPU_CORES_PER_LOADER_WORKER)

    @property
    def is_first(self) -> bool:
        """Whether this command is the one that prints and saves."""
        return self.cluster is None or self.cluster.rank == 0

    def describe(self) -> str:
        if self.backend is None:
            return f"one process on {'one GPU' if self.gpus else 'the CPU'}, without DDP"
        ranks = plural(self.ranks, "DDP rank")
        if self.cluster:
            ranks += f" from {self.cluster.launcher}"
        if self.backend == "nccl":
            return f"{ranks} over NCCL, one GPU each"
        if self.gpus:
            return f"{ranks} sharing {plural(self.gpus, 'GPU')} over gloo"
        cores = plural(self.cores_per_rank, "core")
        return f"{ranks} on the CPU over gloo, {cores} each; no GPU is used"


def _ranks_per_command(ranks: int | None, gpus: int, cluster: ClusterRank) -> int:
    if ranks and ranks % cluster.ranks:
        raise BadInput(
            f"--gpus counts the ranks on all nodes, and {ranks} does not divide by the "
            f"{cluster.ranks} tasks that {cluster.launcher} started."
        )
    if ranks:
        return ranks // cluster.ranks
    return (gpus or 1) if cluster.local_ranks == 1 else 1


def place(
    device: str,
    ranks: int | None,
    gpus: int,
    cores: int,
    cluster: ClusterRank | None = None,
    is_shared: bool = False,
) -> Placement:
    """Place the ranks. `ranks` is the value of --gpus; `gpus` and `cores` are this machine's.

    With `is_shared`, the first command that the launcher started coordinates the ranks of all.
    """
    if device == "cuda" and not gpus:
        raise BadInput(
            "--device cuda was given, but torch finds no CUDA GPU. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    usable_gpus = 0 if device == "cpu" else gpus
    per_command = _ranks_per_command(ranks, usable_gpus, cluster) if cluster and is_shared else 1
    if cluster and not is_shared and ranks not in (None, cluster.ranks):
        raise BadInput(
            f"--gpus is {ranks}, but {cluster.launcher} started {cluster.ranks} ranks. "
            "Leave --gpus out."
        )
    local_ranks = (cluster.local_ranks or min(cluster.ranks, gpus or 1)) if cluster else ranks or 1
    if cluster and per_command > 1:
        local_ranks = per_command * (cluster.local_ranks or 1)
    used_gpus = 0 if device == "cpu" else min(gpus, local_ranks)
    # NCCL refuses two ranks on one GPU.
    has_gpu_each = used_gpus == local_ranks or bool(
        used_gpus >= per_command and cluster and cluster.has_own_gpu
    )
    cores_per_rank = (
        min(cores, cluster.cores) // per_command
        if cluster and cluster.cores
        else cores // local_ranks
    )
    return Placement(
        device="cuda" if used_gpus else "cpu",
        ranks=cluster.ranks * per_command if cluster else local_ranks,
        backend=None if ranks is None and not cluster else "nccl" if has_gpu_each else "gloo",
        gpus=used_gpus,
        cores_per_rank=max(1, cores_per_rank),
        cluster=cluster,
        per_member=per_command if cluster and is_shared else 0,
    )
