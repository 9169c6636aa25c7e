"""A connection between two nodes of one job, which carries lines of JSON over TLS.

The nodes share a key but no certificate, and the standard library has no pre-shared keys before
Python 3.13. So the TLS session is anonymous, and each node then signs that session's channel
binding with the key. A man in the middle cannot reuse the signature in another session. The
listening node sends nothing until it has checked its peer's signature.
"""

import contextlib
import hmac
import json
import socket
import ssl
from typing import Any

from perfadvisor.errors import Failure

#: These limit the wait for a peer, and the length of its lines, until it has authenticated.
GREETING_SECONDS, GREETING_BYTES = 3, 2**12
Message = dict[str, Any]


class NodeLost(Failure):
    pass


class UnknownPeer(Exception):
    """The peer belongs to another job, or is not perfadvisor at all."""


def _context(is_first: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_first else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    # TLS 1.3 has no anonymous key exchange.
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    try:
        context.set_ciphers("AECDH-AES256-SHA:@SECLEVEL=0")
    except ssl.SSLError:
        raise Failure(
            "this Python's OpenSSL has no anonymous key exchange, which the nodes need. "
            "Run perfadvisor in another Python."
        ) from None
    return context


class Link:
    def __init__(self, connection: socket.socket, name: str) -> None:
        self.connection, self.name = connection, name
        self._buffer = bytearray()

    def greet(self, key: bytes, is_first: bool, about: Message) -> Message:
        """Authenticate both ends, send `about`, and return what the peer says about itself."""

        def signature(of_first: bool) -> bytes:
            session = secured.get_channel_binding("tls-unique")
            if not session or secured.session_reused:
                raise UnknownPeer
            return hmac.new(key, bytes([of_first]) + session, "sha256").hexdigest().encode()

        def read_line() -> bytes:
            with secured.makefile("rb", 0) as lines:
                return lines.readline(GREETING_BYTES).strip()

        self.connection.settimeout(GREETING_SECONDS if is_first else 20 * GREETING_SECONDS)
        try:
            secured = _context(is_first).wrap_socket(self.connection, server_side=is_first)
            self.connection = secured
            if not is_first:
                secured.sendall(signature(False) + b"\n")
            if not hmac.compare_digest(read_line(), signature(not is_first)):
                raise UnknownPeer
            if is_first:
                secured.sendall(signature(True) + b"\n")
            secured.sendall(json.dumps(about).encode() + b"\n")
            about_peer = dict(json.loads(read_line()))
        except (OSError, ValueError):
            raise UnknownPeer from None
        self.connection.settimeout(None)
        return about_peer

    def give_up_after(self, seconds: float) -> None:
        """Turn on TCP keepalive, since a dead machine never closes its connection."""
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, 1),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, int(1000 * seconds)),
        ):
            self.connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def _lost(self, error: OSError | None) -> NodeLost:
        cause = "it stopped answering" if isinstance(error, TimeoutError) else "its command ended"
        if error and not isinstance(error, TimeoutError | ConnectionError | ssl.SSLError):
            cause = str(error.strerror).lower()
        return NodeLost(f"{self.name} was lost: {cause}. Start the command again on every node.")

    def send(self, kind: str, **fields: Any) -> None:
        try:
            self.connection.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")
        except OSError as error:
            raise self._lost(error) from None

    def receive(self) -> list[Message]:
        """Return the messages that have arrived in full. It blocks only if no data has arrived."""
        try:
            data = self.connection.recv(1 << 20)
        except OSError as error:
            raise self._lost(error) from None
        if not data:
            raise self._lost(None)
        self._buffer += data
        if b"\n" not in data:
            return []
        *lines, self._buffer = self._buffer.split(b"\n")
        return list(map(json.loads, lines))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            # Closing with unread bytes would reset the connection, and lose the last message.
            self.connection.shutdown(socket.SHUT_WR)
            self.connection.settimeout(1)
            while self.connection.recv(1 << 20):
                pass
        self.connection.close()
