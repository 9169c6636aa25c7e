"""Installs the probe in a script's process, as soon as torch has been imported."""

from __future__ import annotations

import os
import sys
from types import TracebackType
from typing import Any

import torch

from perfadvisor.protocol import INSTRUCTIONS_FILE, Instructions
from perfadvisor.worker import process, repeatable
from perfadvisor.worker.devices import Device
from perfadvisor.worker.faults import fault_of, write_fault
from perfadvisor.worker.probe import patches, side_effect_guards
from perfadvisor.worker.probe.ports import give_own_ports
from perfadvisor.worker.probe.probe import Probe
from perfadvisor.worker.probe.sampling import repeat_batches, shorten_epochs, shrink_batches
from perfadvisor.worker.profiling.loading import follow_loaders
from perfadvisor.worker.torch_compat import never_time_out

_installed: list[Probe] = []


def _note_uncaught_errors() -> None:
    report = sys.excepthook

    def note_and_report(kind: Any, error: BaseException, trace: TracebackType | None) -> None:
        write_fault(fault_of(error))
        if _installed and _installed[0].memory:
            _installed[0].memory.note_error(error)
        report(kind, error, trace)

    sys.excepthook = note_and_report


def attach() -> None:
    folder = process.own_folder()
    if not (folder / INSTRUCTIONS_FILE).exists():
        return  # this process has outlived the perfadvisor command
    instructions = process.read_instructions()
    proof = instructions.mode.proof
    if instructions.mode.pin_allocator:
        process.pin_allocator()
    if instructions.address or proof:
        _note_uncaught_errors()
        process.show_stacks_when_asked()
        side_effect_guards.install()
        repeatable.seed_everything(int(os.environ.get("RANK", 0)))
        if torch.distributed.is_available():
            give_own_ports(folder, instructions.port)
            never_time_out()
    if instructions.mode.checking or proof:
        repeatable.seed_fresh_generators()
    if proof:
        repeatable.seed_loaders(proof.rerun * proof.different_rng)
    if instructions.mode.same_batches and not instructions.mode.checking:
        repeatable.seed_shuffles()
    if instructions.mode.short_epochs:
        shorten_epochs(instructions.mode.short_epochs)
    if instructions.mode.repeats_batches:
        repeat_batches()
    Device.held_by_partner = instructions.mode.partner_bytes
    if instructions.mode.live_profile:
        follow_loaders(folder)
    _install(Probe(instructions, folder))
    if instructions.mode.batch_divisor > 1:  # this comes last, to shrink the largest batch too
        shrink_batches(instructions.mode.batch_divisor)


def _install(probe: Probe) -> None:
    patches.install(probe)
    _installed.append(probe)


def probe_of_this_process() -> Probe:
    """Return the probe that is attached to this script, installing one if there is none."""
    if not _installed:
        _install(Probe(Instructions("applied"), None))
    return _installed[0]
