"""Runs once torch is imported: puts the probe in place."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from perfadvisor.attach.probe import patches
from perfadvisor.attach.probe.ports import give_own_ports
from perfadvisor.attach.probe.probe import Probe
from perfadvisor.worker import process, repeatable

_UNWATCHED: dict[str, Any] = {
    **dict.fromkeys(("measuring", "checking", "sync_ranges", "op_ranges"), False),
    **dict.fromkeys(("steps", "trace_into")),
    "copied_under": "",
    "label": "applied",
    "plugins": [],
    "warm_up": 3,
}
_installed: list[Probe] = []


def _note_uncaught_errors() -> None:
    report = sys.excepthook

    def note_and_report(kind: Any, error: BaseException, trace: TracebackType | None) -> None:
        process.leave_failure_note(process.describe_error(error))
        report(kind, error, trace)

    sys.excepthook = note_and_report


def attach() -> None:
    folder = Path(os.environ[process.FOLDER_VARIABLE])
    if not (folder / "instructions.json").exists():
        return  # a process that outlived the command
    instructions = process.read_instructions()
    if instructions["measuring"]:
        _note_uncaught_errors()
        repeatable.seed_everything(int(os.environ.get("RANK", 0)))
        if torch.distributed.is_available():
            give_own_ports(folder)
    if instructions["checking"]:
        repeatable.seed_fresh_generators()
    _install(Probe(instructions, folder))


def _install(probe: Probe) -> None:
    patches.install(probe)
    _installed.append(probe)


def probe_of_this_process() -> Probe:
    """The one that is measuring this script, or else one of its own."""
    if not _installed:
        _install(Probe(_UNWATCHED, None))
    return _installed[0]
