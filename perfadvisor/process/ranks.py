"""The connections of one worker's ranks on this machine."""

import contextlib
import os
import selectors
import signal
import socket
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path


class Ranks:
    def __init__(
        self,
        folder: Path,
        selector: selectors.BaseSelector,
        on_line: Callable[[int, bytes], None],
    ) -> None:
        """Listen for ranks. `on_line` gets a connection's number and a line, or b"" when it closes.

        The owner of `selector` must call the `data` of each key that is ready.
        """
        self._selector, self._on_line = selector, on_line
        self._connections: list[tuple[socket.socket, int]] = []
        # The socket is a file, since an abstract socket is not visible in the script's network.
        self.address = str(folder / "coordinator")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        receive = partial(self._receive, len(self._connections), connection, bytearray())
        self._connections.append((connection, struct.unpack("3i", credentials)[0]))
        self._selector.register(connection, selectors.EVENT_READ, receive)

    def _receive(self, number: int, connection: socket.socket, buffer: bytearray) -> None:
        data = b""
        with contextlib.suppress(OSError):  # a broken connection counts as closed
            data = connection.recv(1 << 16)
        buffer += data
        if not data:
            self._selector.unregister(connection)
            self._on_line(number, b"")
        elif data.endswith(b"\n"):
            line = bytes(buffer)
            buffer.clear()
            self._on_line(number, line)

    def send(self, request: bytes) -> None:
        for connection, _ in self._connections:
            with contextlib.suppress(OSError):  # a dead rank is noticed when replies are collected
                connection.sendall(request)
        self.signal(signal.SIGCONT)

    def signal(self, number: signal.Signals) -> None:
        for _, pid in self._connections:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def has_dead_rank(self) -> bool:
        # A dead rank's socket can stay open in the loader workers that it forked.
        return any(not Path(f"/proc/{pid}").exists() for _, pid in self._connections)

    def close(self) -> None:
        for endpoint in (self._listener, *(connection for connection, _ in self._connections)):
            with contextlib.suppress(KeyError, ValueError):  # it may be unregistered already
                self._selector.unregister(endpoint)
            endpoint.close()
