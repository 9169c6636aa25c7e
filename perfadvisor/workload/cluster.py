"""Finds out whether torchrun or Slurm's srun started this command as one rank of several."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from perfadvisor.errors import BadInput
from perfadvisor.protocol import Sendable

# The port is derived from the job id, so that jobs on one machine get different ones. The range
# lies below Linux's ports for outgoing connections.
_FIRST_PORT, _PORTS = 20_000, 10_000


class ClusterRank(BaseModel, Sendable):
    launcher: str
    rank: int
    ranks: int
    local_rank: int
    #: The number of ranks on this machine, or None if the launcher does not say.
    local_ranks: int | None
    address: str
    port: int
    #: The cores that Slurm reserved for this rank.
    cores: int | None = None
    has_own_gpu: bool = False

    def variables(self) -> dict[str, str]:
        """Return the environment variables that torch's `env://` initialization reads."""
        variables = {"MASTER_ADDR": self.address, "MASTER_PORT": str(self.port)}
        # By default, gloo uses the address of the host name, which is often a loopback address.
        if "GLOO_SOCKET_IFNAME" not in os.environ and (name := self._interface()):
            variables["GLOO_SOCKET_IFNAME"] = name
        return variables

    def _interface(self) -> str | None:
        """Return the network interface that reaches the first rank, or None to let gloo choose."""
        if self.local_ranks == self.ranks or re.fullmatch(r"localhost|127[.\d]+|::1", self.address):
            return "lo"
        # If the address is unreachable, torch reports that when the ranks connect.
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((self.address, self.port))  # sends nothing: it only picks a route
            local_address = probe.getsockname()[0]
            # This is the first machine, and its name resolves to loopback. Use the default route.
            if ipaddress.ip_address(local_address).is_loopback:
                routes = Path("/proc/net/route").read_text()
                return next(iter(re.findall(r"^(\S+)\t00000000\t", routes, re.MULTILINE)), None)
            for name, addresses in psutil.net_if_addrs().items():
                if any(entry.address == local_address for entry in addresses):
                    return str(name)
        return None


def _tasks_here(per_node: str, node: str) -> str | None:
    """Return this node's number of tasks, from a Slurm list such as `4(x2),2`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", per_node)
    counts = [count for count, times in groups for _ in range(int(times or 1))]
    return counts[min(int(node), len(counts) - 1)] if counts and node.isdecimal() else None


def first_node(node_list: str) -> str:
    """Return the first name in a Slurm node list such as `nid[001-004,009],login2`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _has_own_gpu(environ: Mapping[str, str]) -> bool:
    """Whether Slurm bound this task to a GPU of its own.

    Each task then sees only its own GPU, which looks as if all tasks shared one.
    """
    binding = environ.get("SLURM_GPU_BIND", "") + environ.get("SLURM_TRES_BIND", "")
    if sharing := re.search(r"single:(\d+)", binding):
        return sharing[1] == "1"
    if "SLURM_NTASKS_PER_GPU" in environ:
        return environ["SLURM_NTASKS_PER_GPU"] == "1"
    if listed := re.search(r"(?:map|mask)_gpu:([\w,*]+)", binding):
        return "*" not in listed[1] and len(set(gpus := listed[1].split(","))) == len(gpus) > 1
    per_task = "SLURM_GPUS_PER_TASK" in environ or "gpu" in environ.get("SLURM_TRES_PER_TASK", "")
    return per_task or "per_task" in binding


def _from_slurm(environ: Mapping[str, str]) -> dict[str, object] | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, without being one of the tasks.
    in_step = any(name in environ for name in ("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"))
    has_address = "MASTER_ADDR" in environ and environ.get("ENVIRONMENT") != "BATCH"
    is_a_shell = "SLURM_PTY_PORT" in environ  # srun --pty: only its first task has the terminal
    if "SLURM_PROCID" not in environ or is_a_shell or not (in_step or has_address):
        return None
    ranks = environ.get("SLURM_STEP_NUM_TASKS") or environ.get("SLURM_NTASKS", "1")
    per_node = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE")
    names = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    nodes = next(filter(None, map(environ.get, names)), None)
    job = re.sub(r"\D", "", environ.get("SLURM_JOB_ID", "") + environ.get("SLURM_STEP_ID", ""))
    return {
        "launcher": "srun",
        "rank": environ["SLURM_PROCID"],
        "ranks": ranks,
        "local_rank": environ.get("SLURM_LOCALID", 0),
        "local_ranks": _tasks_here(
            per_node or environ.get("SLURM_NTASKS_PER_NODE", ""), environ.get("SLURM_NODEID", "0")
        ),
        "address": environ.get("MASTER_ADDR") or (nodes and first_node(nodes)),
        "port": environ.get("MASTER_PORT") or _FIRST_PORT + int(job or 0) % _PORTS,
        "cores": environ.get("SLURM_CPUS_PER_TASK"),
        "has_own_gpu": _has_own_gpu(environ),
    }


def find_cluster_rank(environ: Mapping[str, str] = os.environ) -> ClusterRank | None:
    fields = _from_slurm(environ)
    # These variables win over Slurm's, since srun may start one torchrun on each machine.
    if "RANK" in environ and "WORLD_SIZE" in environ:
        # Only torchrun sets LOCAL_WORLD_SIZE. Without it, a wrapper script has set RANK and
        # WORLD_SIZE, and Slurm's other values still hold.
        slurm = {} if "LOCAL_WORLD_SIZE" in environ else fields or {}
        fields = {
            **slurm,
            "launcher": "srun" if slurm else "torchrun",
            "rank": environ["RANK"],
            "ranks": environ["WORLD_SIZE"],
            "local_rank": environ.get("LOCAL_RANK", slurm.get("local_rank", 0)),
            "local_ranks": environ.get("LOCAL_WORLD_SIZE", slurm.get("local_ranks")),
            "address": environ.get("MASTER_ADDR", slurm.get("address")),
            "port": environ.get("MASTER_PORT", slurm.get("port")),
        }
    if fields is None or fields["ranks"] == "1":
        return None
    try:
        return ClusterRank.model_validate(fields)
    except ValidationError as error:
        raise BadInput(
            f"this looks like a rank started by {fields['launcher']}, but its "
            f"{error.errors()[0]['loc'][0]} is missing or wrong. Set MASTER_ADDR and MASTER_PORT, "
            "or unset RANK and WORLD_SIZE to run alone."
        ) from None


def require_no_launcher(command: str) -> None:
    if cluster := find_cluster_rank():
        raise BadInput(
            f"{command} starts its own ranks, on one machine, so it cannot run under "
            f"{cluster.launcher}. Start it directly."
        )
