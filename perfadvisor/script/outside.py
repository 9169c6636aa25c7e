"""What a measured script may reach: no server at first, and never a tracker or an upload."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from perfadvisor.process.worker import WorkerFailed

#: Measuring runs would fill a dashboard with dozens of stubs.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "offline",  # the one mode that both of its clients have
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVC_STUDIO_OFFLINE": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
#: So that what is cached loads at once, and ranks look for each other on loopback.
_WHILE_CLOSED = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_OF_THE_NETWORK = re.compile(
    r"(?i)unreachable|connection ?(refused|error|timed)|name resolution|gaierror|not known"
    r"|(n't|not|failed to|unable to) (connect|reach|resolve)|urlerror|offline|connecterror"
    r"|no route to host|unable to find address|no socket interface|assign requested address"
)


@dataclass
class Network:
    """One for a command. Every copy of its target has the same."""

    #: Empty while it is closed.
    why_open: str = ""
    may_open: bool = True
    on_opening: Callable[[str], None] = lambda notice: None

    def variables(self) -> dict[str, str]:
        return _TRACKERS_OFF | ({} if self.why_open else _WHILE_CLOSED)

    def is_missed_in(self, fault: str, output: str) -> bool:
        return not self.why_open and bool(_OF_THE_NETWORK.search(fault + output[-4000:]))

    def opens_for(self, failure: WorkerFailed) -> bool:
        """Whether the script, as it stands, failed for want of it. Then it is open from now on."""
        is_missed = self.is_missed_in(failure.fault.text, failure.output)
        if not (self.may_open and is_missed) or failure.fault.kind == "finished":
            return False
        self.why_open = "the script does not train without it"
        self.on_opening(
            f"With no network the script failed: {failure.fault.text}. It gets the network from "
            "now on, in each of its many runs; --no-network forbids that."
        )
        return True

    def describe(self) -> str:
        if not self.why_open:
            return "closed: the script reaches no server"
        return (
            f"OPEN, because {self.why_open}. The usual trackers and Hub uploads are off; whatever "
            "else the script sends is sent"
        )


def tracking_variables(folder: Path) -> dict[str, str]:
    """A file store, since mlflow-skinny has no database."""
    return {"MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri()}
