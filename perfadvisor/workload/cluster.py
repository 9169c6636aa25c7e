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

# Below Linux's range for outgoing connections. Jobs that share a machine differ in their ids.
_FIRST_PORT, _PORTS = 20_000, 10_000


class ClusterRank(BaseModel, Sendable):
    launcher: str
    rank: int
    ranks: int
    local_rank: int
    #: On this machine; None where the launcher does not say.
    local_ranks: int | None
    address: str
    port: int
    #: What Slurm gave to this rank alone.
    cores: int | None = None
    has_own_gpu: bool = False

    def variables(self) -> dict[str, str]:
        """What torch's `env://` start reads."""
        variables = {"MASTER_ADDR": self.address, "MASTER_PORT": str(self.port)}
        # Left alone, gloo offers the address of the machine's name, which is often loopback.
        if "GLOO_SOCKET_IFNAME" not in os.environ and (name := self._interface()):
            variables["GLOO_SOCKET_IFNAME"] = name
        return variables

    def _interface(self) -> str | None:
        if self.local_ranks == self.ranks or re.fullmatch(r"localhost|127[.\d]+|::1", self.address):
            return "lo"
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((self.address, self.port))  # sends nothing: it only picks a route
            mine = probe.getsockname()[0]
            if ipaddress.ip_address(mine).is_loopback:  # the first machine, by its own name
                routes = Path("/proc/net/route").read_text()
                return next(iter(re.findall(r"^(\S+)\t00000000\t", routes, re.MULTILINE)), None)
            for name, addresses in psutil.net_if_addrs().items():
                if any(each.address == mine for each in addresses):
                    return str(name)
        return None


def _tasks_here(per_node: str, node: str) -> str | None:
    """From a Slurm list such as `4(x2),2`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", per_node)
    counts = [count for count, times in groups for _ in range(int(times or 1))]
    return counts[min(int(node), len(counts) - 1)] if counts and node.isdecimal() else None


def first_node(node_list: str) -> str:
    """Of a Slurm list such as `nid[001-004,009],login2`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _has_own_gpu(found: Mapping[str, str]) -> bool:
    """Slurm then shows each task only its own, which looks like one GPU for all."""
    binding = found.get("SLURM_GPU_BIND", "") + found.get("SLURM_TRES_BIND", "")
    if sharing := re.search(r"single:(\d+)", binding):
        return sharing[1] == "1"
    if "SLURM_NTASKS_PER_GPU" in found:
        return found["SLURM_NTASKS_PER_GPU"] == "1"
    if listed := re.search(r"(?:map|mask)_gpu:([\w,*]+)", binding):
        return "*" not in listed[1] and len(set(gpus := listed[1].split(","))) == len(gpus) > 1
    per_task = "SLURM_GPUS_PER_TASK" in found or "gpu" in found.get("SLURM_TRES_PER_TASK", "")
    return per_task or "per_task" in binding


def _from_slurm(found: Mapping[str, str]) -> dict[str, object] | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, without being one of the tasks.
    in_step = any(name in found for name in ("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"))
    was_told_where = "MASTER_ADDR" in found and found.get("ENVIRONMENT") != "BATCH"
    is_a_shell = "SLURM_PTY_PORT" in found  # srun --pty: only its first task has the terminal
    if "SLURM_PROCID" not in found or is_a_shell or not (in_step or was_told_where):
        return None
    ranks = found.get("SLURM_STEP_NUM_TASKS") or found.get("SLURM_NTASKS", "1")
    per_node = found.get("SLURM_STEP_TASKS_PER_NODE") or found.get("SLURM_TASKS_PER_NODE")
    names = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    nodes = next(filter(None, map(found.get, names)), None)
    job = re.sub(r"\D", "", found.get("SLURM_JOB_ID", "") + found.get("SLURM_STEP_ID", ""))
    return {
        "launcher": "srun",
        "rank": found["SLURM_PROCID"],
        "ranks": ranks,
        "local_rank": found.get("SLURM_LOCALID", 0),
        "local_ranks": _tasks_here(
            per_node or found.get("SLURM_NTASKS_PER_NODE", ""), found.get("SLURM_NODEID", "0")
        ),
        "address": found.get("MASTER_ADDR") or (nodes and first_node(nodes)),
        "port": found.get("MASTER_PORT") or _FIRST_PORT + int(job or 0) % _PORTS,
        "cores": found.get("SLURM_CPUS_PER_TASK"),
        "has_own_gpu": _has_own_gpu(found),
    }


def find_cluster_rank(found: Mapping[str, str] = os.environ) -> ClusterRank | None:
    given = _from_slurm(found)
    # Also under srun: there it starts one torchrun on each machine.
    if "RANK" in found and "WORLD_SIZE" in found:
        # Without torchrun's own variable, a wrapper has set these, and Slurm's facts still hold.
        slurm = {} if "LOCAL_WORLD_SIZE" in found else given or {}
        given = {
            **slurm,
            "launcher": "srun" if slurm else "torchrun",
            "rank": found["RANK"],
            "ranks": found["WORLD_SIZE"],
            "local_rank": found.get("LOCAL_RANK", slurm.get("local_rank", 0)),
            "local_ranks": found.get("LOCAL_WORLD_SIZE", slurm.get("local_ranks")),
            "address": found.get("MASTER_ADDR", slurm.get("address")),
            "port": found.get("MASTER_PORT", slurm.get("port")),
        }
    if given is None or given["ranks"] == "1":
        return None
    try:
        return ClusterRank.model_validate(given)
    except ValidationError as error:
        raise BadInput(
            f"this looks like a rank started by {given['launcher']}, but its "
            f"{error.errors()[0]['loc'][0]} is missing or wrong. Set MASTER_ADDR and MASTER_PORT, "
            "or unset RANK and WORLD_SIZE to run alone."
        ) from None


def require_no_launcher(command: str) -> None:
    if outside := find_cluster_rank():
        raise BadInput(
            f"{command} starts its own ranks, on one machine, so it cannot run under "
            f"{outside.launcher}. Start it alone."
        )
