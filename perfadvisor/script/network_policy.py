"""Decides what a measured script may reach: servers only if allowed, never trackers or uploads."""

from dataclasses import dataclass
from pathlib import Path

from perfadvisor.integration import integrations

#: Experiment trackers are off, or measuring would fill the user's dashboard with dozens of runs.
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
#: A cloud image may force a network plugin on NCCL, which cannot start without its interfaces.
#: Between the GPUs of one machine, NCCL uses neither that plugin nor the sockets for its data.
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}


@dataclass
class Network:
    """The network policy of one command, which all copies of its target share."""

    #: Why the network is open. It is empty while the network is closed.
    why_open: str = ""
    #: Frameworks are told that they are offline, unless the user has allowed the network.
    is_wanted: bool = False

    def variables(self) -> dict[str, str]:
        variables = _TRACKERS_OFF | ({} if self.why_open else _ON_LOOPBACK)
        for integration in integrations():
            variables |= {
                **integration.variables,
                **({} if self.is_wanted else integration.offline_variables),
            }
        return variables

    def describe(self) -> str:
        if not self.why_open:
            return "closed: the script reaches no server"
        return (
            f"OPEN, because {self.why_open}. The usual trackers and Hub uploads are off, but "
            "nothing else that the script sends is blocked"
        )


def tracking_variables(folder: Path) -> dict[str, str]:
    """Point MLflow at a file store in the worker's folder, since mlflow-skinny has no database."""
    return {"MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri()}
