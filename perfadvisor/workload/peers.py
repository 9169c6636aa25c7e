"""A rank's connection to the other ranks."""

from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as distributed

from perfadvisor.worker import process
from perfadvisor.workload.placement import Placement

#: How long ranks wait for a silent one. It is long enough for a compilation or a download.
SILENCE_SECONDS = 600
Value = TypeVar("Value")


class Peers:
    def __init__(self, placement: Placement, rank: int, timeout: float | None = None) -> None:
        self.rank, self.ranks = rank, placement.ranks
        #: In `run` and `train` under torchrun or srun, every rank has its own coordinator.
        self.has_own_coordinator = placement.cluster is not None and not placement.per_member
        self.device = torch.device("cpu")
        self._group: Any = None
        self._vote: tuple[torch.Tensor, Any] | None = None
        if placement.device == "cuda":
            own_ranks = placement.own_ranks
            first_local_rank = (
                placement.cluster.local_rank * len(own_ranks) if placement.cluster else 0
            )
            local_rank = first_local_rank + own_ranks.index(rank)
            self.device = torch.device("cuda", local_rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        if placement.backend is None:
            return
        store = None
        if placement.cluster is None:
            # A file store, because torch's TCP store listens on every interface.
            path = process.own_folder() / "store"
            store = distributed.FileStore(str(path), self.ranks)
        limit = timedelta(seconds=timeout or SILENCE_SECONDS)
        distributed.init_process_group(
            placement.backend, store=store, rank=rank, world_size=self.ranks, timeout=limit
        )
        if placement.backend == "nccl":  # bookkeeping over NCCL would wait for the GPU's queue
            self._group = distributed.new_group(backend="gloo", timeout=limit)

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.ranks
        if self.ranks > 1:
            distributed.all_gather_object(values, value, self._group)
        return values

    def from_first(self, value: Value) -> Value:
        """Return the first rank's value on every rank."""
        values = [value]
        if self.ranks > 1:
            distributed.broadcast_object_list(values, 0, self._group)
        return values[0]

    def any(self, vote: bool) -> bool:
        """Whether any rank passed True.

        With several ranks the answer is that of the previous call, so that no step waits for it.
        """
        if self.ranks == 1:
            return vote
        previous, votes = self._vote, torch.tensor([int(vote)])
        if previous:
            previous[1].wait()
        self._vote = votes, distributed.all_reduce(votes, group=self._group, async_op=True)
        return bool(previous and previous[0])
