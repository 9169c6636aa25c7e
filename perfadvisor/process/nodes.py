"""The first node's handle on the other nodes, each of which runs its part of every worker."""

import base64
import contextlib
import itertools
import selectors
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perfadvisor.errors import Failure
from perfadvisor.process.link import Link, Message, NodeLost

#: How long a node may take to end its part of a worker.
_CLOSING_SECONDS = 30


@dataclass
class RemoteParts:
    """The parts of one worker that run on the other nodes."""

    nodes: "Nodes"
    number: int
    #: The worker's folder on the first node. The other nodes' faults and losses are copied into it.
    folder: Path
    exit_codes: dict[str, int | None]
    on_line: Callable[[tuple[str, int], bytes], None] = lambda rank, line: None
    #: The nodes that have not yet confirmed that their part has ended.
    open: set[str] = field(default_factory=set)

    def tell(self, kind: str, **fields: Any) -> None:
        for link in self.nodes.links:
            link.send(kind, worker=self.number, **fields)

    def take(self, node: str, message: Message) -> None:
        kind = message["kind"]
        if kind == "line":
            self.on_line((node, message["rank"]), message["line"].encode())
        elif kind == "exit":
            self.exit_codes[node] = message["code"]
        elif kind == "closed":
            self.open.discard(node)
        elif kind == "file":
            path = (self.folder / message["path"]).resolve()
            if path.is_relative_to(self.folder.parent) and path.parent.is_dir():
                with path.open("ab" if message["appends"] else "wb") as file:
                    file.write(base64.b64decode(message["content"]))

    def close(self) -> None:
        if not self.nodes.are_all_connected or self.number not in self.nodes.parts:
            return
        self.tell("close")
        deadline = time.monotonic() + _CLOSING_SECONDS
        while self.open and time.monotonic() < deadline:
            self.nodes.listen(0.25)
        del self.nodes.parts[self.number]
        if self.open:
            self.nodes.are_all_connected = False
            raise NodeLost(f"{min(self.open)} was lost: it stopped answering.")


class Nodes:
    def __init__(self, own_name: str, links: Sequence[Link], are_separate_machines: bool) -> None:
        self.own_name, self.links = own_name, links
        #: Whether every node is a different machine.
        self.are_separate_machines = are_separate_machines
        self.parts: dict[int, RemoteParts] = {}
        #: This turns False once a node is lost or has failed.
        self.are_all_connected = True
        self._numbers = itertools.count()
        self._selector = selectors.EpollSelector()
        for link in links:
            self._selector.register(link.connection, selectors.EVENT_READ, link)

    def fileno(self) -> int:
        """Return a descriptor that is readable whenever any node has sent something."""
        return self._selector.fileno()

    def start(self, folder: Path, **fields: Any) -> RemoteParts:
        names = [link.name for link in self.links]
        parts = RemoteParts(
            self, next(self._numbers), folder, dict.fromkeys(names), open=set(names)
        )
        self.parts[parts.number] = parts
        parts.tell("start", scratch=str(folder.parent), **fields)
        return parts

    def listen(self, seconds: float = 0) -> None:
        """Handle incoming messages. Raise `NodeLost`, or the `Failure` that ended another node."""
        try:
            for key, _ in self._selector.select(seconds):
                for message in key.data.receive():
                    if message["kind"] == "failed":
                        raise Failure(f"on {key.data.name}: {message['text']}")
                    if parts := self.parts.get(message["worker"]):
                        parts.take(key.data.name, message)
        except Failure:
            self.are_all_connected = False
            raise

    def end(self, code: int, text: str) -> None:
        for link in self.links:
            with contextlib.suppress(NodeLost):  # the remaining nodes must still be told
                link.send("end", code=code, text=text)
        for link in self.links:
            link.close()
        self._selector.close()
