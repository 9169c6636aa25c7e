"""Finds out whether this command is one of several, from its launcher's flags or from srun."""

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
    #: None where the first node is whichever has the address, as in torch's rendezvous.
    index: int | None
    #: The job's own. No worker uses that port, since each gets one of its own.
    address: str
    port: int
    #: What the nodes of one job have in common, and another job of the same user has not.
    job: str


def _flags(command: Sequence[str], found: Mapping[str, str]) -> dict[str, str]:
    text = " " + " ".join(command)
    if re.search(r"[ /](ba|z|da|k)?sh -\w*c ", text):  # which has yet to expand its variables
        text = re.sub(r"\$\{?(\w+)\}?", lambda m: found.get(m[1], m[0]), text)
        text = re.sub(r"[\"';]", "", text)
    text = next(filter(None, (each.as_torchrun(text) for each in integrations())), text)
    if launcher := re.search(_UP_TO_THE_SCRIPT, text):  # what follows is the script's own
        text = launcher[0]
    given = {name: found.get(f"PET_{name.upper()}", "") for name in _FLAGS}
    for name in _FLAGS:
        if value := re.search(rf"\s--{name.replace('_', '.')}[= ](\S+)", text):
            given[name] = value[1]
    return given


def _number(text: str, flag: str) -> int:
    if not text.isdecimal():
        raise BadInput(f"{flag} is {text!r}. To measure on several nodes, give it one number.")
    return int(text)


def find_membership(
    command: Sequence[str], found: Mapping[str, str] = os.environ
) -> Membership | None:
    scripts = re.findall(r"([^/\s]+\.(?:py|ipynb))\b", " ".join(command))
    given = _flags(command, found)
    job = " ".join([found.get("SLURM_JOB_ID", ""), given["rdzv_id"], *scripts])
    # Of an elastic range, the most: both sides of a race must have the same nodes.
    count = given["nnodes"].rpartition(":")[2] or "1"
    nodes = 1 if "$" in count and "SLURM_PROCID" not in found else _number(count, "--nnodes")
    if nodes > 1:
        if unknown := next((value for value in given.values() if "$" in value), None):
            raise BadInput(f"the nodes cannot meet by {unknown}. Export it, or write its value.")
        is_static = given["rdzv_backend"] in ("", "static")
        index = given["node_rank"] or "0" if is_static else ""
        endpoint = re.fullmatch(r"\[?(.*?)\]?(?::(\d+))?", given["rdzv_endpoint"])
        address, port = endpoint.groups() if endpoint and endpoint[1] else (None, None)
        usual = _STATIC_PORT if is_static else _RENDEZVOUS_PORT
        return Membership(
            nodes,
            _number(index, "--node-rank") if index else None,
            address or given["master_addr"] or "127.0.0.1",
            _number(port or (given["master_port"] if is_static else "") or str(usual), "the port"),
            job,
        )
    if (outside := find_cluster_rank(found)) is None:
        return None
    # A torchrun around this command has its own store on that port.
    port = outside.port + (outside.launcher == "torchrun")
    return Membership(outside.ranks, outside.rank, outside.address, port, job)
