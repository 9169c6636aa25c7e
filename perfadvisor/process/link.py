"""A connection between two nodes of one job: lines of JSON, once each has proved that it is one."""

import contextlib
import hmac
import json
import secrets
import socket
from typing import Any

from perfadvisor.errors import Failure

#: Until a peer has proved itself, it gets this long, and this many bytes of a line.
GREETING_SECONDS, GREETING_BYTES = 3, 2**12
Message = dict[str, Any]


class NodeLost(Failure):
    pass


class Stranger(Exception):
    """The peer is of another job, or is no perfadvisor at all."""


class Link:
    def __init__(self, connection: socket.socket, name: str) -> None:
        self.connection, self.name = connection, name
        self._held = bytearray()

    def greet(self, key: bytes, is_first: bool, about: Message) -> Message:
        """Returns what the peer says about itself. Each signs a number that the other chose."""

        def signature(of_first: bool, nonce: object, said: object) -> str:
            signed = json.dumps([of_first, nonce, said], sort_keys=True).encode()
            return hmac.new(key, signed, "sha256").hexdigest()

        def exchange(message: Message) -> Any:
            self.connection.sendall(json.dumps(message).encode() + b"\n")
            with self.connection.makefile("rb", 0) as lines:
                return json.loads(lines.readline(GREETING_BYTES))

        self.connection.settimeout(GREETING_SECONDS if is_first else 20 * GREETING_SECONDS)
        try:
            theirs = exchange({"nonce": (ours := secrets.token_hex(16))})["nonce"]
            answer = exchange({"about": about, "signature": signature(is_first, theirs, about)})
            expected = signature(not is_first, ours, answer["about"])
            if not hmac.compare_digest(expected, answer["signature"]):
                raise Stranger
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise Stranger from None
        self.connection.settimeout(None)
        return dict(answer["about"])

    def give_up_after(self, seconds: float) -> None:
        """A dead machine says nothing, so the kernel keeps asking."""
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, 1),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, int(1000 * seconds)),
        ):
            self.connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def _lost(self, error: OSError | None) -> NodeLost:
        how = "it stopped answering" if isinstance(error, TimeoutError) else "its command ended"
        if error and not isinstance(error, TimeoutError | ConnectionError):
            how = str(error.strerror).lower()
        return NodeLost(f"{self.name} was lost: {how}. Start the command again on every node.")

    def send(self, kind: str, **fields: Any) -> None:
        try:
            self.connection.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")
        except OSError as error:
            raise self._lost(error) from None

    def receive(self) -> list[Message]:
        """Those that are whole. It blocks only if nothing has arrived."""
        try:
            data = self.connection.recv(1 << 20)
        except OSError as error:
            raise self._lost(error) from None
        if not data:
            raise self._lost(None)
        self._held += data
        if b"\n" not in data:
            return []
        *lines, self._held = self._held.split(b"\n")
        return list(map(json.loads, lines))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            # Closing with unread bytes would reset the connection, and lose the last message.
            self.connection.shutdown(socket.SHUT_WR)
            self.connection.settimeout(1)
            while self.connection.recv(1 << 20):
                pass
        self.connection.close()
