"""Connects the nodes of one job to each other, at the job's rendezvous address."""

import contextlib
import errno
import hashlib
import ipaddress
import os
import secrets
import socket
import sys
import time
from pathlib import Path

from perfadvisor import __version__
from perfadvisor.commands._nodes.membership import Membership
from perfadvisor.errors import BadInput, Failure
from perfadvisor.process.link import Link, Message, UnknownPeer
from perfadvisor.process.nodes import Nodes
from perfadvisor.worker.process import machine_id

KEY_VARIABLE = "PERFADVISOR_JOB_KEY"
#: How long to wait for all nodes to connect.
MEETING_SECONDS = 600
#: How long a node may be silent before it counts as lost. A hung worker gets longer.
SILENCE_SECONDS = 30
_SAME_JOB_HINT = (
    "Each node needs the same perfadvisor, command and script, and the same key: a shared home "
    f"folder, or one secret in {KEY_VARIABLE}"
)


def _secret() -> str:
    """Return the secret that the nodes share, from the environment or the user's key file."""
    if secret := os.environ.get(KEY_VARIABLE):
        return secret
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "perfadvisor/job-key")
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(secrets.token_hex(8))
            draft.touch(0o600)
            draft.write_text(secrets.token_hex(32))
            # If nodes race to create the file, the first link wins and all read that key.
            with contextlib.suppress(FileExistsError):
                path.hardlink_to(draft)
            draft.unlink()
        return path.read_text().strip()
    except OSError as error:
        raise BadInput(f"cannot use {path}: {error.strerror}. {_SAME_JOB_HINT}.") from None


def _name(index: int, host: str) -> str:
    return f"node {index} ({host})"


class Meeting:
    def __init__(self, member: Membership, kind: str, timeout: float | None) -> None:
        self._member, self._endpoint = member, f"{member.address}:{member.port}"
        job = f"{__version__} {kind} {member.nodes} {member.job}"
        # The hash is slow on purpose: anyone listening at the job's address receives a signature,
        # and could try to guess the secret from it.
        self._key = hashlib.scrypt(os.fsencode(_secret()), salt=os.fsencode(job), n=2**14, r=8, p=1)
        self._deadline = time.monotonic() + max(timeout or MEETING_SECONDS, 60)
        self._silence_seconds = max(2, min(SILENCE_SECONDS, (timeout or 2 * SILENCE_SECONDS) / 2))
        self._identity = {
            "index": member.index,
            "host": socket.gethostname(),
            "machine": machine_id(),
        }

    def listener(self) -> socket.socket | None:
        """Return a listening socket on the first node, and None on every other node."""
        member = self._member
        if member.index:
            return None
        try:
            family, *_, address = socket.getaddrinfo(member.address, member.port)[0]
            is_named = member.address not in ("localhost", address[0])
            # A machine often resolves its own name to loopback, which no other node can reach.
            if is_named and ipaddress.ip_address(address[0]).is_loopback:
                family, address = socket.AF_INET, ("", member.port)
            return socket.create_server(address, family=family, backlog=member.nodes + 16)
        except OSError as error:
            if member.index is None and error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE):
                return None
            cause = str(error.strerror).partition(" (")[0]
            raise BadInput(
                f"the first node cannot listen at {self._endpoint}: {cause}. "
                "Give its own address and a free port, and every other node a rank above 0."
            ) from None

    def gather(self, listener: socket.socket, welcome: Message) -> Nodes:
        """On the first node, wait for all other nodes to connect, and send each `welcome`."""
        count = self._member.nodes
        links: dict[int, Link] = {}
        machines = {self._identity["machine"]}
        print(f"Waiting at {self._endpoint} for the job's other nodes.", file=sys.stderr)
        while len(links) < count - 1:
            missing = [index for index in range(1, count) if index not in links]
            listener.settimeout(max(0.01, self._deadline - time.monotonic()))
            try:
                connection, (peer, *_) = listener.accept()
            except TimeoutError:
                text = (
                    f"node {', '.join(map(str, missing))} never connected to {self._endpoint}. "
                    "Start the same command on every node; --timeout raises this limit."
                )
                Nodes("", list(links.values()), are_separate_machines=False).end(1, text)
                raise Failure(text) from None
            link = Link(connection, "")
            try:
                identity = link.greet(self._key, True, self._identity)
                if (index := identity["index"] or missing[0]) not in missing:
                    raise UnknownPeer
            except UnknownPeer:
                print(f"Rejected {peer}, which is not a node of this job.", file=sys.stderr)
                link.connection.close()
                continue
            link.name, links[index] = _name(index, identity["host"]), link
            link.give_up_after(self._silence_seconds)
            link.send("welcome", name=link.name, **welcome)
            machines.add(identity["machine"])
        others = [links[index] for index in sorted(links)]
        return Nodes(_name(0, socket.gethostname()), others, len(machines) == count)

    def join(self) -> Link:
        """On any other node, connect to the first node. Retry until the deadline."""
        while True:
            try:
                connection = socket.create_connection((self._member.address, self._member.port), 10)
                break
            except OSError as error:
                if time.monotonic() > self._deadline:
                    raise Failure(
                        f"the first node never answered at {self._endpoint} ({error}). Start the "
                        "same command there; --timeout raises this limit."
                    ) from None
                time.sleep(0.5)
        link = Link(connection, "")
        try:
            link.name = _name(0, link.greet(self._key, False, self._identity)["host"])
        except UnknownPeer:
            link.connection.close()
            raise BadInput(
                f"{self._endpoint} is not a node of this job. {_SAME_JOB_HINT}."
            ) from None
        link.give_up_after(self._silence_seconds)
        return link
