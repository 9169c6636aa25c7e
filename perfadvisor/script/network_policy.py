"""What a measured script may reach: a server only if allowed, and never a tracker or an upload."""

from dataclasses import dataclass
from pathlib import Path

from perfadvisor.integration import integrations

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


@dataclass
class Network:
    """One for a command. Every copy of its target has the same."""

    #: Empty while it is closed.
    why_open: str = ""
    #: Frameworks are told that they are offline, unless the user has allowed the network.
    is_wanted: bool = False

    def variables(self) -> dict[str, str]:
        found = _TRACKERS_OFF | ({} if self.why_open else _ON_LOOPBACK)
        for each in integrations():
            found |= {**each.variables, **({} if self.is_wanted else each.offline_variables)}
        return found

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
