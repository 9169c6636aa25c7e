"""An internal plugin that multiplies the batch size by its choice, for `search`'s advice."""

from __future__ import annotations

from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from perfadvisor.hooks import Optimization, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(name="batch_factor", summary="another batch size")


@hookimpl
def perfadvisor_loader(loader: DataLoader[Any], choice: str) -> None:
    if isinstance(batches := loader.batch_sampler, BatchSampler):
        batches.batch_size = max(1, round(batches.batch_size * float(choice)))
        vars(loader)["batch_size"] = batches.batch_size
