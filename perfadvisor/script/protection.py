"""Chooses the strongest sandbox that this system supports."""

import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from perfadvisor.errors import Failure
from perfadvisor.process.scratch import Scratch
from perfadvisor.script.sandbox.copying import MAX_FILES
from perfadvisor.script.sandbox.plan import PLAN_FILE, SandboxPlan

_SANDBOX = (sys.executable, "-I", "-S", str(Path(__file__).with_name("sandbox") / "__main__.py"))
_TRIAL_SECONDS = 300
#: A worker may write at most this many bytes, and at most this share of the free disk or of memory.
WRITE_LIMIT, DISK_SHARE, MEMORY_SHARE = 16 * 2**30, 1 / 4, 1 / 8


@dataclass(frozen=True)
class Protection:
    method: str
    description: str
    #: What a script could still change under this method.
    gap: str | None
    #: Why no stronger method works here.
    cause: str = ""
    #: Why the network cannot be closed. It is empty if it can.
    why_network_stays_open: str = ""
    #: How much one worker may write to disk, and how much if its writes are held in memory.
    disk_bytes: int = WRITE_LIMIT
    memory_bytes: int = 2**30

    def plan(
        self, scratch: Path, replacements: Mapping[str, str], closes_network: bool
    ) -> SandboxPlan:
        return SandboxPlan(
            self.method, str(scratch), dict(replacements), closes_network, self.memory_bytes
        )

    def wrap(
        self,
        command: Sequence[str],
        folder: Path,
        scratch: Path,
        replacements: Mapping[str, str],
        closes_network: bool = False,
    ) -> list[str]:
        """Write the sandbox's plan into `folder`, and return the command that runs inside it."""
        plan = self.plan(scratch, replacements, closes_network)
        (folder / PLAN_FILE).write_text(json.dumps(plan))
        return [*_SANDBOX, str(folder / PLAN_FILE), *command]

    def copied_under(self, folder: Path) -> str:
        """Return the root of the project's copy, or "" if this method makes no copy."""
        return "" if self.method == "overlay" else str(folder.resolve() / "copy")


METHODS = (
    Protection("overlay", "whatever the script writes is thrown away", None),
    Protection(
        "landlock",
        "the script runs in a copy of this folder, and writing elsewhere is refused",
        "files in /dev/shm, and the permissions and timestamps of files outside this folder",
    ),
    Protection(
        "copy",
        "the script runs in a copy of this folder; large data sets and files elsewhere are NOT "
        "protected",
        f"every file outside this folder, data sets of over {MAX_FILES:,} files, virtual "
        "environments, and any file that the script reaches by an absolute path or a link",
    ),
)


def _refusal(protection: Protection, scratch: Scratch, closes_network: bool) -> str:
    """Run an empty program in the sandbox. Return why that failed, or "" if it worked."""
    folder, empty_program = scratch.new_folder(), [sys.executable, "-I", "-S", "-c", ""]
    command = protection.wrap(empty_program, folder, scratch.folder, {}, closes_network)
    with (folder / "log").open("wb") as log:
        trial = scratch.start(command, os.environ, log)
    code = trial.exit_code(_TRIAL_SECONDS)
    trial.kill()
    last_line = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
    return "" if code == 0 else last_line.removeprefix("cannot protect your files: ") or "it failed"


def strongest_protection(scratch: Scratch, write_limit: int | None = None) -> Protection:
    disk = write_limit or min(WRITE_LIMIT, int(DISK_SHARE * shutil.disk_usage(scratch.folder).free))
    memory = write_limit or min(disk, int(MEMORY_SHARE * psutil.virtual_memory().total))
    causes: list[str] = []
    for method in METHODS:
        protection = replace(method, disk_bytes=disk, memory_bytes=max(memory, 2**20))
        network_refusal = _refusal(protection, scratch, closes_network=True)
        if not (cause := network_refusal and _refusal(protection, scratch, closes_network=False)):
            return replace(
                protection, cause="; ".join(causes), why_network_stays_open=network_refusal
            )
        causes.append(cause)
    raise Failure(f"cannot protect your files: {causes[-1]}")
