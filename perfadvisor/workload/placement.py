"""Where the workload's ranks run."""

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

    @property
    def loader_cores(self) -> int:
        """On a CPU, loader workers share the cores with the arithmetic, and crowding is noisy."""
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


def place(
    device: str, ranks: int | None, gpus: int, cores: int, cluster: ClusterRank | None = None
) -> Placement:
    """`ranks` is what --gpus asked for; `gpus` and `cores` are what this machine has."""
    if device == "cuda" and not gpus:
        raise BadInput(
            "--device cuda was given, but torch finds no CUDA GPU. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if cluster and ranks not in (None, cluster.ranks):
        raise BadInput(
            f"--gpus is {ranks}, but {cluster.launcher} started {cluster.ranks} ranks. "
            "Leave --gpus out."
        )
    here = (cluster.local_ranks or min(cluster.ranks, gpus or 1)) if cluster else ranks or 1
    used = 0 if device == "cpu" else min(gpus, here)
    # NCCL refuses two ranks on one GPU.
    own_gpu = used == here or bool(used and cluster and cluster.has_own_gpu)
    share = min(cores, cluster.cores) if cluster and cluster.cores else cores // here
    return Placement(
        device="cuda" if used else "cpu",
        ranks=cluster.ranks if cluster else here,
        backend=None if ranks is None and not cluster else "nccl" if own_gpu else "gloo",
        gpus=used,
        cores_per_rank=max(1, share),
        cluster=cluster,
    )
