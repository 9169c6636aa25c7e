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
    #: Above 0, the first of those commands coordinates them all, and each runs this many ranks.
    per_member: int = 0

    @property
    def own_ranks(self) -> range:
        """Those that this command starts."""
        if self.cluster is None:
            return range(self.ranks)
        count = self.per_member or 1
        return range(self.ranks)[self.cluster.rank * count :][:count]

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


def _ranks_each(ranks: int | None, gpus: int, cluster: ClusterRank) -> int:
    if ranks and ranks % cluster.ranks:
        raise BadInput(
            f"--gpus counts all nodes' ranks, and {ranks} do not divide among {cluster.ranks}."
        )
    return ranks // cluster.ranks if ranks else (gpus or 1) if cluster.local_ranks == 1 else 1


def place(
    device: str,
    ranks: int | None,
    gpus: int,
    cores: int,
    cluster: ClusterRank | None = None,
    is_shared: bool = False,
) -> Placement:
    """`ranks` is what --gpus asked for; `gpus` and `cores` are what this machine has."""
    if device == "cuda" and not gpus:
        raise BadInput(
            "--device cuda was given, but torch finds no CUDA GPU. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    each = _ranks_each(ranks, gpus * (device != "cpu"), cluster) if cluster and is_shared else 1
    if cluster and not is_shared and ranks not in (None, cluster.ranks):
        raise BadInput(
            f"--gpus is {ranks}, but {cluster.launcher} started {cluster.ranks} ranks. "
            "Leave --gpus out."
        )
    here = (cluster.local_ranks or min(cluster.ranks, gpus or 1)) if cluster else ranks or 1
    here = each * (cluster.local_ranks or 1) if cluster and each > 1 else here
    used = 0 if device == "cpu" else min(gpus, here)
    # NCCL refuses two ranks on one GPU.
    own_gpu = used == here or bool(used >= each and cluster and cluster.has_own_gpu)
    share = min(cores, cluster.cores) // each if cluster and cluster.cores else cores // here
    return Placement(
        device="cuda" if used else "cpu",
        ranks=cluster.ranks * each if cluster else here,
        backend=None if ranks is None and not cluster else "nccl" if own_gpu else "gloo",
        gpus=used,
        cores_per_rank=max(1, share),
        cluster=cluster,
        per_member=each * bool(cluster and is_shared),
    )
