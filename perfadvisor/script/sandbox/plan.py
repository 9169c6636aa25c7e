"""What a sandbox is told."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

PLAN_FILE = "sandbox.json"
#: Left in a worker's folder if what it writes is held in memory; and then set for the script.
IN_MEMORY_FILE, IN_MEMORY_VARIABLE = "writes-to-memory", "PERFADVISOR_WRITES_TO_MEMORY"


class SandboxPlan(NamedTuple):
    method: str
    scratch: str
    #: Files that the command is to find changed: for each, where its new content is.
    replacements: dict[str, str]
    closes_network: bool
    #: The most that it may write, if the scratch space cannot hold a layer.
    memory_bytes: int

    @classmethod
    def read(cls, folder: Path) -> SandboxPlan:
        return cls(*json.loads((folder / PLAN_FILE).read_bytes()))
