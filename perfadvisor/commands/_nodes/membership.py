"""Detects whether this command is one node of a multi-node job, from torchrun's flags or srun."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perfadvisor.errors import BadInput
from perfadvisor.integration import integrations
from perfadvisor.workload.cluster import find_cluster_rank

_FLAGS = (
    "nnodes",
    "node_rank",
    "master_addr",
    "master_port",
    "rdzv_endpoint",
    "rdzv_id",
    "rdzv_backend",
)
_UP_TO_THE_SCRIPT = r"(torchrun|torch\.distributed\.\w+) .*?\.py\b"
_STATIC_PORT, _RENDEZVOUS_PORT = 29500, 29400


@dataclass(frozen=True)
class Membership:
    nodes: int
    #: This node's rank. It is None under torch's dynamic rendezvous, where the first node is
    #: whichever one has the address.
    index: int | None
    #: The job's rendezvous address and port. The port is free, since workers get their own ports.
    address: str
    port: int
    #: An identifier that this job's nodes share, and that differs from the user's other jobs.
    job: str


def _flags(command: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the launcher's multi-node flags, from the command or from PET_* variables."""
    text = " " + " ".join(command)
    # The shell has not yet expanded the variables in its command, so do that here.
    if re.search(r"[ /](ba|z|da|k)?sh -\w*c ", text):
        text = re.sub(r"\$\{?(\w+)\}?", lambda m: environ.get(m[1], m[0]), text)
        text = re.sub(r"[\"';]", "", text)
    text = next(
        filter(None, (integration.as_torchrun(text) for integration in integrations())), text
    )
    # Any flags after the script's name belong to the script.
    if launcher := re.search(_UP_TO_THE_SCRIPT, text):
        text = launcher[0]
    flags = {name: environ.get(f"PET_{name.upper()}", "") for name in _FLAGS}
    for name in _FLAGS:
        if value := re.search(rf"\s--{name.replace('_', '.')}[= ](\S+)", text):
            flags[name] = value[1]
    return flags


def _number(text: str, flag: str) -> int:
    if not text.isdecimal():
        raise BadInput(f"{flag} is {text!r}. To measure on several nodes, give it one number.")
    return int(text)


def find_membership(
    command: Sequence[str], environ: Mapping[str, str] = os.environ
) -> Membership | None:
    """Return this node's place in a multi-node job, or None if there is only one node."""
    scripts = re.findall(r"([^/\s]+\.(?:py|ipynb))\b", " ".join(command))
    flags = _flags(command, environ)
    job = " ".join([environ.get("SLURM_JOB_ID", ""), flags["rdzv_id"], *scripts])
    # Use the maximum of an elastic range, since baseline and candidate need the same nodes.
    count = flags["nnodes"].rpartition(":")[2] or "1"
    nodes = 1 if "$" in count and "SLURM_PROCID" not in environ else _number(count, "--nnodes")
    if nodes > 1:
        if unexpanded := next((value for value in flags.values() if "$" in value), None):
            raise BadInput(
                f"the nodes cannot connect, since {unexpanded} is not set. "
                "Export it, or write its value."
            )
        is_static = flags["rdzv_backend"] in ("", "static")
        index = (flags["node_rank"] or "0") if is_static else ""
        endpoint = re.fullmatch(r"\[?(.*?)\]?(?::(\d+))?", flags["rdzv_endpoint"])
        address, port = endpoint.groups() if endpoint and endpoint[1] else (None, None)
        default_port = _STATIC_PORT if is_static else _RENDEZVOUS_PORT
        return Membership(
            nodes,
            _number(index, "--node-rank") if index else None,
            address or flags["master_addr"] or "127.0.0.1",
            _number(
                port or (flags["master_port"] if is_static else "") or str(default_port), "the port"
            ),
            job,
        )
    if (cluster := find_cluster_rank(environ)) is None:
        return None
    # If torchrun launched this command, its store occupies that port, so use the next one.
    port = cluster.port + (cluster.launcher == "torchrun")
    return Membership(cluster.ranks, cluster.rank, cluster.address, port, job)
