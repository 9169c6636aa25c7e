"""A user's script, as the coordinator sees it."""

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from perfadvisor.attach import summary
from perfadvisor.attach.protection import TRACKERS_OFF, Protection
from perfadvisor.attach.staging import LOST_PROBE
from perfadvisor.hooks import HostName
from perfadvisor.measure.cards import Card
from perfadvisor.measure.host import Launch

_NOT_ATTACHED = f"perfadvisor could not attach to it: {LOST_PROBE}"


def _runs_torch(keeper: int) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        for child in psutil.Process(keeper).children(recursive=True):
            if b"libtorch_cpu" in Path(f"/proc/{child.pid}/maps").read_bytes():
                return True
    return False


def why_no_step(folder: Path, keeper: int | None = None) -> str | None:
    """For a command that ended without a step or, given its keeper, one that is sure to."""
    if keeper is not None:
        return (
            _NOT_ATTACHED if _runs_torch(keeper) and not (folder / "saw-torch").exists() else None
        )
    if not (folder / "saw-python").exists():
        return _NOT_ATTACHED
    if not (folder / "saw-torch").exists():
        return f"it never imported torch, or not in a process that we could reach: {LOST_PROBE}"
    return (
        "it never took a training step: no optimizer.step() or backward() ran in the main thread, "
        "outside torch.compile"
    )


@dataclass
class ScriptHost:
    command: list[str]
    staged: Mapping[str, str]
    scratch: Path
    #: None for the real run, which writes normally.
    protection: Protection | None
    #: Files that the script is to find changed: for each, where its new content is.
    replacements: Mapping[str, str] = field(default_factory=dict)
    name: HostName = "script"
    steps_before_ready: int = 1

    def launch(self, folder: Path, stack: Sequence[Card], checking: bool) -> Launch:
        assert self.protection is not None
        variables = {
            **self.staged,
            **TRACKERS_OFF,
            "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
        }
        if checking:
            variables["PYTHONHASHSEED"] = "0"
        instructions = {"measuring": True, "copied_under": self.protection.copied_under(folder)}
        command = self.protection.wrap(self.command, folder, self.scratch, self.replacements)
        return Launch(command, variables, instructions, why_no_step=why_no_step)

    def settings(self) -> dict[str, Any]:
        return {"command": shlex.join(self.command)}

    def describe_placement(self, statuses: list[dict[str, Any]]) -> tuple[str, str | None]:
        backend = statuses[0]["backend"]
        gpus = len({status["gpu"]["uuid"] for status in statuses if status["gpu"]})
        where = f"{gpus} GPU{'s' * (gpus > 1)}" if gpus else "the CPU"
        if backend is None:
            return f"one process on {where}", None
        return f"{len(statuses)} rank{'s' * (len(statuses) > 1)} on {where} over {backend}", backend

    def header(self, status: dict[str, Any]) -> dict[str, str]:
        rows = {"Script": shlex.join(self.command)}
        if self.protection:
            rows |= summary.describe(status)
            rows["Baseline"] = "the script as it stands"
            rows["Your files"] = f"{self.protection.description}; experiment trackers are off"
        return rows
