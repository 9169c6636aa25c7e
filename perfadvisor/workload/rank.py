"""One rank of the reference workload: steps for as long as the coordinator says."""

import faulthandler
import multiprocessing
import os
import traceback
from pathlib import Path
from typing import Any

import torch
import torch.distributed

from perfadvisor.hooks import Training
from perfadvisor.worker import process
from perfadvisor.worker.agent import Agent
from perfadvisor.worker.check import Check
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.plugin import Plugin, Stack
from perfadvisor.workload.config import Config, Placement
from perfadvisor.workload.trainer import Trainer


def _join(placement: Placement, rank: int) -> torch.device:
    device = torch.device("cpu")
    if placement.device == "cuda":
        device = torch.device("cuda", rank % placement.gpus)
        torch.cuda.set_device(device)
    if placement.backend:
        # A file store, because torch's TCP store listens on every interface.
        path = Path(os.environ[process.FOLDER_VARIABLE], "store")
        store = torch.distributed.FileStore(str(path), placement.ranks)
        torch.distributed.init_process_group(
            placement.backend, store=store, rank=rank, world_size=placement.ranks
        )
    return device


def _train(instructions: dict[str, Any], rank: int) -> None:
    workload = instructions["workload"]
    placement = Placement(**workload["placement"])
    device = _join(placement, rank)
    training = Training(device, "workload", rank, placement.ranks, placement.cores_per_rank)
    check = Check(training) if instructions["checking"] else None
    stack = Stack((Plugin(*plugin) for plugin in instructions["plugins"]), training)
    phases = Phases(stack, instructions["sync_ranges"])
    config = Config(**workload["config"])
    trainer = Trainer(config, Path(workload["data"]), workload["classes"], phases, check)
    losses: list[torch.Tensor] = []

    def facts() -> dict[str, Any]:
        return {"steps_per_epoch": trainer.steps_per_epoch, "losses": [float(x) for x in losses]}

    agent = Agent(instructions, phases, facts, check)
    keep_losses = instructions["alone"]
    while True:
        agent.between_steps()
        loss = trainer.step()
        agent.samples += trainer.batch_size
        if keep_losses:
            losses.append(loss)


def main() -> None:
    process.die_with_parent()
    faulthandler.enable()
    # Loader workers are forked on every Python, so that an epoch starts at the same cost.
    multiprocessing.set_start_method("fork", force=True)
    rank = int(os.environ["RANK"])
    try:
        _train(process.read_instructions(), rank)
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and process.profiler_attached():
            raise
        where = f"rank {rank}: " if int(os.environ["WORLD_SIZE"]) > 1 else ""
        process.leave_failure_note(where + process.describe_error(error))
        traceback.print_exc()
        os._exit(1)
