"""Chooses the strongest way that this system allows to keep a script from the user's files."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from perfadvisor.errors import Failure
from perfadvisor.process.scratch import Scratch
from perfadvisor.script import sandbox

_SANDBOX = (sys.executable, "-I", "-S", sandbox.__file__)
_TRIAL_SECONDS = 300

#: Measuring runs would fill a dashboard with dozens of stubs.
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVC_STUDIO_OFFLINE": "true",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass(frozen=True)
class Protection:
    method: str
    description: str
    #: What a script could still change.
    gap: str | None

    def wrap(
        self, command: Sequence[str], folder: Path, scratch: Path, replacements: Mapping[str, str]
    ) -> list[str]:
        plan = sandbox.Plan(self.method, str(scratch), dict(replacements))
        (folder / sandbox.PLAN_FILE).write_text(json.dumps(plan))
        return [*_SANDBOX, str(folder / sandbox.PLAN_FILE), *command]

    def copied_under(self, folder: Path) -> str:
        return "" if self.method == "overlay" else str(folder.resolve() / "copy")


METHODS = (
    Protection("overlay", "whatever the script writes goes to memory and is thrown away", None),
    Protection(
        "landlock",
        "the script runs in a copy of this folder, and writing elsewhere is refused",
        "files in /dev/shm, and the permissions and timestamps of files outside this folder",
    ),
    Protection(
        "copy",
        "the script runs in a copy of this folder; files elsewhere are NOT protected",
        "every file outside this folder, and any that the script reaches by an absolute path or "
        "a link",
    ),
)


def strongest_protection(scratch: Scratch) -> Protection:
    for protection in METHODS:
        folder = scratch.new_folder()
        command = protection.wrap(
            [sys.executable, "-I", "-S", "-c", ""], folder, scratch.folder, {}
        )
        with (folder / "log").open("wb") as log:
            trial = scratch.start(command, os.environ, log)
        code = trial.exit_code(_TRIAL_SECONDS)
        trial.kill()
        if code == 0:
            return protection
    raise Failure(
        (folder / "log").read_text(errors="replace").strip() or "cannot copy this folder."
    )
