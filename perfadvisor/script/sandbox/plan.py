"""The settings that the coordinator passes to a sandbox."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

PLAN_FILE = "sandbox.json"
#: If a worker's writes are held in memory, this file is left in its folder, and this variable is
#: set for the script.
IN_MEMORY_FILE, IN_MEMORY_VARIABLE = "writes-to-memory", "PERFADVISOR_WRITES_TO_MEMORY"


class SandboxPlan(NamedTuple):
    method: str
    scratch: str
    #: Maps each file that the command should see changed to the file that has its new content.
    replacements: dict[str, str]
    closes_network: bool
    #: How much the command may write when the scratch disk cannot hold an overlay.
    memory_bytes: int

    @classmethod
    def read(cls, folder: Path) -> SandboxPlan:
        return cls(*json.loads((folder / PLAN_FILE).read_bytes()))
