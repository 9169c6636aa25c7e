"""What a measured script may reach: no server at first, and never a tracker or an upload."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from perfadvisor.integration import integrations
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
}
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_OF_THE_NETWORK = re.compile(
    r"(?i)unreachable|connection ?(refused|error|timed)|name resolution|gaierror|not known"
    r"|(n't|not|failed to|unable to) (connect|reach|resolve)|urlerror|connecterror"
    r"|offline.?mode|hub.offline|LocalEntryNotFound|\b(curl|wget|gsutil|rclone|aws s3)\b"
    r"|no route to host|unable to find address|no socket interface|assign requested address"
)
#: Not a warning, which a script may well have outlived, nor a line of a traceback's code.
_ERROR_LINE = re.compile(
    r"(?m)^(?:\[rank\d+\]: )?(?:[\w.]*(?:[Ee]rror|Exception|Enabled)\b|(?:curl|wget|fatal):).*"
)


@dataclass
class Network:
    """One for a command. Every copy of its target has the same."""

    #: Empty while it is closed.
    why_open: str = ""
    may_open: bool = True
    on_opening: Callable[[str], None] = lambda notice: None
    #: Frameworks are told that they are offline until the script shows that it needs more.
    is_wanted: bool = False

    def variables(self) -> dict[str, str]:
        found = _TRACKERS_OFF | ({} if self.why_open else _ON_LOOPBACK)
        for each in integrations():
            found |= {**each.variables, **({} if self.is_wanted else each.offline_variables)}
        return found

    def is_missed_in(self, fault: str, output: str) -> bool:
        errors = "\n".join([fault, *_ERROR_LINE.findall(output[-8000:])])
        return not self.is_wanted and bool(_OF_THE_NETWORK.search(errors))

    def opens_for(self, failure: WorkerFailed) -> bool:
        """Whether the script, as it stands, failed for want of it. Then it is open from now on."""
        is_missed = self.is_missed_in(failure.fault.text, failure.output)
        if not (self.may_open and is_missed) or failure.fault.kind == "finished":
            return False
        if not self.why_open:
            self.why_open = "the script does not train without it"
            self.on_opening(
                f"With no network the script failed: {failure.fault.text}. It gets the network "
                "from now on, in each of its many runs; --no-network forbids that."
            )
        self.is_wanted = True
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
