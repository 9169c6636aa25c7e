"""A user's script, as the coordinator sees it."""

import base64
import contextlib
import functools
import json
import operator
import os
import re
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar

import psutil

from perfadvisor.errors import plural
from perfadvisor.hooks import HostName
from perfadvisor.process.keeper import TERMINAL_VARIABLE
from perfadvisor.process.launcher import write_limit_message
from perfadvisor.process.target import Launch
from perfadvisor.protocol import (
    ARGUMENTS_VARIABLE,
    CONFIGS_VARIABLE,
    HEARTBEAT_FILE,
    IMPORT_LOG_VARIABLE,
    READ_ONLY_MAP_FILE,
    Fault,
    Mode,
    Status,
)
from perfadvisor.script import interpreter, summary
from perfadvisor.script.network_policy import Network, tracking_variables
from perfadvisor.script.preloading import END_OF_NOTES
from perfadvisor.script.protection import Protection
from perfadvisor.script.sandbox.plan import IN_MEMORY_FILE
from perfadvisor.script.staging import LOST_PROBE, notebook_of, runnable
from perfadvisor.script.startup import SAW_PYTHON, SAW_TORCH, TOO_OLD
from perfadvisor.worker.notebook import read_cells

#: How long an interpreter may take to reach its `sitecustomize`.
_FIRST_NOTE_SECONDS = 5
_DISK_FULL = "No space left|disk is full|file write failed|unexpected pos"
#: Maps a part of an error message that the sandbox can cause to advice for the user.
_REMEDIES = {
    "Value too large for defined data type": "that file has another owner or group. Without "
    "root, a measuring run can change only the newest such files in this folder. Give the script "
    "an output folder of its own",
    "Read-only file system": "a measuring run cannot write there. Give the script an output folder "
    "inside this one",
}


@functools.cache
def _terminal_variables() -> dict[str, str]:
    for stream in (0, 1, 2):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(stream)
            return {TERMINAL_VARIABLE: f"{rows} {columns}"}
    return {}


def _runs_torch(keeper: int) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        for child in psutil.Process(keeper).children(recursive=True):
            if b"libtorch_cpu" in Path(f"/proc/{child.pid}/maps").read_bytes():
                return True
    return False


def why_no_step(folder: Path, keeper: int | None = None) -> Fault | None:
    """Explain why a command ended without a training step.

    If the pid of its `keeper` is given, the command may still be running. The result is then None
    unless it is already certain that no step will be seen.
    """
    if (folder / TOO_OLD).exists() and (refusal := (folder / TOO_OLD).read_text()):
        return Fault("too_old", refusal)
    if keeper is not None and (not _runs_torch(keeper) or (folder / SAW_TORCH).exists()):
        return None
    # The heartbeat's third field, if there is one, is the number of the last training that ran.
    with contextlib.suppress(OSError, IndexError):
        trainings = plural(int((folder / HEARTBEAT_FILE).read_bytes().split()[2]), "training")
        return Fault("no_step", f"it has only {trainings}. Give --training a lower number")
    if keeper is not None or not (folder / SAW_PYTHON).exists():
        return Fault("no_step", f"perfadvisor could not attach to it: {LOST_PROBE}")
    if not (folder / SAW_TORCH).exists():
        reason = f"it never imported torch, or not in a process that we could reach: {LOST_PROBE}"
        return Fault("no_step", reason)
    return Fault(
        "no_step",
        "it never took a training step: no optimizer.step() or backward() ran in the main thread, "
        "outside torch.compile",
    )


@dataclass(frozen=True)
class ForkServerPlan:
    """What is needed to start the script's fork server."""

    #: The command whose imports were recorded, and the command line of its training interpreter.
    program: list[str]
    interpreter: list[str]
    notes: Path


@dataclass
class ScriptTarget:
    command: list[str]
    staged: Mapping[str, str]
    scratch: Path
    #: This is None for the real run, which writes its files normally.
    protection: Protection | None
    #: Maps each file that the script should see changed to the file that has its new content.
    replacements: Mapping[str, str] = field(default_factory=dict)
    kind: ClassVar[HostName] = "script"
    steps_before_ready: ClassVar[int] = 1
    fork_plan: ForkServerPlan | None = None
    network: Network = field(default_factory=Network)
    #: The values of --training and --total-steps, if the user gave them.
    training: int | None = None
    total_steps: int | None = None

    @property
    def program(self) -> list[str]:
        return runnable(self.command)

    def launch(self, folder: Path, mode: Mode) -> Launch:
        if self.protection is None:
            return Launch(dict(self.staged), self.program)
        protection = self.protection
        is_closed = not self.network.why_open
        command = protection.wrap(self.program, folder, self.scratch, self.replacements, is_closed)
        variables = {**self.staged, **self.network.variables(), **_terminal_variables()}
        launch = Launch(variables, command, why_no_step=why_no_step)
        launch.copied_under = protection.copied_under(folder)
        launch.training = self.training or 1
        launch.write_limit = protection.disk_bytes
        launch.remedy = functools.partial(self._remedy, folder)
        launch.own_variables |= tracking_variables(folder)
        if mode.forked and (fork_plan := self.fork_plan):
            launch.program, launch.fork_server = fork_plan.interpreter, [str(fork_plan.notes)]
            launch.fork_server.append(json.dumps(protection.plan(self.scratch, {}, is_closed)))
            launch.may_fork = True
            old, new = fork_plan.program, self.program
            if old != new:  # only the script's own arguments can have changed
                common_words = len(list(takewhile(bool, map(operator.eq, old, new))))
                launch.own_variables[ARGUMENTS_VARIABLE] = json.dumps(
                    [len(old) - common_words, new[common_words:]]
                )
        elif mode.notes_imports:
            launch.own_variables[IMPORT_LOG_VARIABLE] = str(self._notes)
        if mode.notes_sources:
            launch.own_variables[CONFIGS_VARIABLE] = "1"
        if mode.checking or launch.may_fork:
            launch.variables["PYTHONHASHSEED"] = "0"
        return launch

    def _remedy(self, folder: Path, fault: str, output: str) -> str | None:
        text = fault + output[-2000:]
        if self.protection and (folder / IN_MEMORY_FILE).exists() and re.search(_DISK_FULL, text):
            return write_limit_message(self.protection.memory_bytes)
        with contextlib.suppress(OSError):  # the file exists only if a guard made a map read-only
            if re.search("read-only|SIGSEGV", text):
                return (folder / READ_ONLY_MAP_FILE).read_text()
        return next((remedy for symptom, remedy in _REMEDIES.items() if symptom in fault), None)

    @property
    def has_launcher(self) -> bool:
        return not Path(self.program[0]).name.startswith("python")

    @property
    def _notes(self) -> Path:
        (folder := self.scratch / "fork-server").mkdir(exist_ok=True)
        if self.has_launcher:
            (folder / "imports").mkdir(exist_ok=True)
        return folder / "imports"

    def plan_fork_server(self, statuses: list[Status]) -> bool:
        if not (self.protection and self.protection.method == "overlay"):
            return False
        if not self.has_launcher:
            deadline = time.monotonic() + _FIRST_NOTE_SECONDS
            while (
                not (words := interpreter.command_line(self._notes)) and time.monotonic() < deadline
            ):
                time.sleep(0.01)
            if words and words[1:] == self.program[1:]:
                self.fork_plan = ForkServerPlan(self.program, words, self._notes)
        elif len(statuses) == 1 and statuses[0].script and not statuses[0].script.backend:
            path = self.staged["PYTHONPATH"]
            if launched := interpreter.behind_a_launcher(self._notes, self.program, path):
                self.fork_plan = ForkServerPlan(self.program, *launched)
        return self.fork_plan is not None

    def finish_preloading(self) -> None:
        assert self.fork_plan is not None
        with self.fork_plan.notes.open("ab") as notes:
            notes.write(END_OF_NOTES)

    def for_other_nodes(self) -> dict[str, Any]:
        contents = {path: Path(copy).read_bytes() for path, copy in self.replacements.items()}
        files = {path: base64.b64encode(content).decode() for path, content in contents.items()}
        return {"command": self.command, "files": files, "wants_network": self.network.is_wanted}

    def settings(self) -> dict[str, Any]:
        return {"command": shlex.join(self.command)}

    def describe_placement(self, statuses: list[Status]) -> tuple[str, str | None]:
        backend = statuses[0].script.backend if statuses[0].script else None
        gpus = len({status.gpu.uuid for status in statuses if status.gpu})
        where = plural(gpus, "GPU") if gpus else "the CPU"
        if backend is None:
            return f"one process on {where}", None
        if (nodes := len({status.node for status in statuses})) > 1:
            where += f" of {nodes} nodes"
        sharding = statuses[0].script and statuses[0].script.sharding
        ranks = plural(len(statuses), f"{sharding} rank" if sharding else "rank")
        return f"{ranks} on {where} over {backend}", backend

    def steps_in_the_run(self, status: Status) -> int | None:
        return self.total_steps or summary.total_steps(status, is_picked=bool(self.training))

    def header(self, status: Status, with_baseline: bool = False) -> dict[str, str]:
        rows = {"Script": shlex.join(self.command)}
        path = notebook_of(self.command)
        if skipped := path and sum(cell.skipped for cell in read_cells(path)):
            rows["Not run"] = f"shell commands and magics: {skipped}"
        if self.protection and status.script:
            rows |= summary.describe(status.script, status.steps_per_epoch, self.total_steps)
            if with_baseline:
                rows["Baseline"] = "the script as it stands"
            rows["Your files"] = self.protection.description
            rows["Network"] = self.network.describe()
        return rows
