"""Starts one rank of the reference workload, and runs the steps that the coordinator asks for."""

import faulthandler
import multiprocessing
import os
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from perfadvisor.hooks import Training
from perfadvisor.protocol import Instructions, Status
from perfadvisor.worker import process
from perfadvisor.worker.agent import Agent
from perfadvisor.worker.checking.check import Check
from perfadvisor.worker.faults import fault_of, write_fault
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.plugin import Plugin, Stack
from perfadvisor.worker.profiling.loading import follow_loaders
from perfadvisor.worker.torch_compat import never_time_out
from perfadvisor.workload.peers import Peers
from perfadvisor.workload.target import WorkloadTarget
from perfadvisor.workload.trainer import Trainer


def start(instructions: Instructions, timeout: float | None = None) -> tuple[Trainer, Peers]:
    target, rank = instructions.setup, int(os.environ["RANK"])
    assert isinstance(target, WorkloadTarget)
    placement, data = target.placement, target.data
    if instructions.mode.pin_allocator:
        process.pin_allocator()
    if placement.cluster is None:
        os.environ["LOCAL_RANK"] = str(rank)  # as under torchrun, for plugins
    if instructions.port:
        os.environ["MASTER_PORT"] = str(instructions.port)
    if instructions.address and (placement.cluster is None or placement.per_member):
        never_time_out()
    peers = Peers(placement, rank, timeout)
    training = Training(peers.device, "workload", rank, placement.ranks, placement.cores_per_rank)
    mode = instructions.mode
    check = Check(training, mode.spare_bytes, mode.may_use_rng) if mode.checking else None
    stack = Stack((Plugin(**vars(spec)) for spec in instructions.plugins), training)
    phases = Phases(stack, instructions.mode.profiling.sync_ranges)
    trainer = Trainer(target.config, Path(data.folder), data.classes, phases, check)
    if target.time_waiting:
        trainer.time_waiting()
    return trainer, peers


def _run_steps(instructions: Instructions) -> None:
    if instructions.mode.live_profile:
        follow_loaders(process.own_folder())
    trainer, peers = start(instructions)
    losses: list[torch.Tensor] = []

    def complete(status: Status) -> Status:
        status.steps_per_epoch, status.losses = trainer.steps_per_epoch, list(map(float, losses))
        return status

    gather = peers.gather if peers.has_own_coordinator else None
    agent = Agent(instructions, trainer.phases, complete, trainer.check, gather)
    while True:
        agent.between_steps()
        loss = trainer.step()
        agent.samples += trainer.batch_size
        if instructions.mode.keep_losses:
            losses.append(loss)


def main(job: Callable[[Instructions], None] = _run_steps) -> None:
    process.die_with_parent()
    faulthandler.enable()
    process.show_stacks_when_asked()
    # Fork loader workers on every Python version, so that starting an epoch always costs the same.
    multiprocessing.set_start_method("fork", force=True)
    try:
        job(process.read_instructions())
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and process.profiler_attached():
            raise
        fault = replace(fault_of(error), rank=int(os.environ["RANK"]))
        if int(os.environ["WORLD_SIZE"]) > 1:
            fault.text = f"rank {fault.rank}: {fault.text}"
        write_fault(fault)
        if fault.kind != "lost_peer":
            traceback.print_exc()
        os._exit(1)
