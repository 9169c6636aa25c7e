"""One rank of the reference workload: its start, and its steps for the coordinator."""

import faulthandler
import multiprocessing
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from perfadvisor.hooks import Training
from perfadvisor.worker import process
from perfadvisor.worker.agent import Agent
from perfadvisor.worker.check import Check
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.plugin import Plugin, Stack
from perfadvisor.workload.config import Config
from perfadvisor.workload.peers import Peers
from perfadvisor.workload.placement import Placement
from perfadvisor.workload.trainer import Trainer

Job = Callable[[dict[str, Any], Trainer, Peers], None]


def _start(instructions: dict[str, Any], rank: int) -> tuple[Trainer, Peers]:
    workload = instructions["workload"]
    placement = Placement(**workload["placement"])
    peers = Peers(placement, rank, instructions.get("timeout"))
    training = Training(peers.device, "workload", rank, placement.ranks, placement.cores_per_rank)
    check = Check(training) if instructions["checking"] else None
    stack = Stack((Plugin(**plugin) for plugin in instructions["plugins"]), training)
    phases = Phases(stack, instructions["sync_ranges"])
    config = Config(**workload["config"])
    trainer = Trainer(config, Path(workload["data"]), workload["classes"], phases, check)
    if workload["time_waiting"]:
        trainer.time_waiting()
    return trainer, peers


def _obey(instructions: dict[str, Any], trainer: Trainer, peers: Peers) -> None:
    losses: list[torch.Tensor] = []

    def facts() -> dict[str, Any]:
        return {"steps_per_epoch": trainer.steps_per_epoch, "losses": [float(x) for x in losses]}

    # Under an outside launcher every rank has a coordinator of its own.
    gather = peers.gather if instructions["workload"]["placement"]["seat"] else None
    agent = Agent(instructions, trainer.phases, facts, trainer.check, gather)
    keep_losses = instructions["alone"]
    while True:
        agent.between_steps()
        loss = trainer.step()
        agent.samples += trainer.batch_size
        if keep_losses:
            losses.append(loss)


def main(job: Job = _obey) -> None:
    process.die_with_parent()
    faulthandler.enable()
    # Loader workers are forked on every Python, so that an epoch starts at the same cost.
    multiprocessing.set_start_method("fork", force=True)
    rank = int(os.environ["RANK"])
    try:
        instructions = process.read_instructions()
        job(instructions, *_start(instructions, rank))
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and process.profiler_attached():
            raise
        where = f"rank {rank}: " if int(os.environ["WORLD_SIZE"]) > 1 else ""
        if lost := process.describe_lost_peer(error):
            process.leave_failure_note(where + lost)
        else:
            process.leave_failure_note(where + process.describe_error(error))
            traceback.print_exc()
        os._exit(1)
