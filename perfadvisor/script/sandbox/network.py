"""Isolates a command in a network that contains only its own processes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import socket
import struct
from pathlib import Path

from . import system

_SET_FLAGS, _SET_ADDRESS, _SET_MASK, _UP = 0x8914, 0x8916, 0x891C, 0x41
#: These sockets stay reachable, since they serve user and group lookups, and GPU sharing.
_SYSTEM_SOCKETS = re.compile(r"nscd|/sss|userdb|winbind|nslcd|nvidia|munge")


def close(folder: Path) -> None:
    """Enter an empty network namespace.

    This machine's own addresses are added to the loopback interface, since ranks may use them for
    their rendezvous.
    """
    routes = Path("/proc/net/fib_trie").read_text()
    addresses = set(re.findall(r"([\d.]+)\n\s+/32 host LOCAL", routes)) - {"127.0.0.1"}
    system.call("a network namespace", "unshare", system.NEW_NETWORK)
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        for number, address in enumerate(addresses):
            for request, value in ((_SET_ADDRESS, address), (_SET_MASK, "255.255.255.255")):
                fields = b"lo:%d" % number, socket.AF_INET, socket.inet_aton(value)
                # If this fails, a script that needs the address gets a connection error.
                with contextlib.suppress(OSError):
                    fcntl.ioctl(control, request, struct.pack("16sH2x4s16x", *fields))
    _add_hostname_to_hosts(folder)


def _add_hostname_to_hosts(folder: Path) -> None:
    """Keep this machine's name resolvable, although no name server can be reached any more."""
    with contextlib.suppress(OSError):  # few scripts look the name up, and those report the failure
        line = f"\n127.0.0.1 {socket.gethostname()}\n".encode()
        (folder / "hosts").write_bytes(Path("/etc/hosts").read_bytes() + line)
        system.bind(folder / "hosts", "/etc/hosts")


def socket_files() -> list[Path]:
    """Return the Unix sockets that servers listen on, here or mounted into this container."""
    listening = rb" 00010000 \w+ \w+ +\d+ (/.*)$"
    names = re.findall(listening, Path("/proc/net/unix").read_bytes(), re.MULTILINE)
    mounted = (path for path in system.mounts() if "sock" in path.name)
    paths = {*(Path(os.fsdecode(name)) for name in names), *mounted}
    return [path for path in paths if not re.search(r"/perfadvisor-\w{8}/", str(path))]


def open_sockets(paths: list[Path]) -> dict[Path, int]:
    """Open the sockets before mounting overlays, since an overlay cuts off those below it."""
    descriptors = {}
    for path in paths:
        with contextlib.suppress(OSError):  # the script cannot reach this one either
            if path.is_socket():
                descriptors[path] = os.open(path, os.O_PATH)
    return descriptors


def restore_or_block(sockets: dict[Path, int], is_closed: bool) -> None:
    """Mount each socket back at its path, or mount /dev/null there to block it."""
    for path, descriptor in sockets.items():
        is_blocked = is_closed and not _SYSTEM_SOCKETS.search(str(path))
        try:
            system.bind("/dev/null" if is_blocked else f"/proc/self/fd/{descriptor}", path)
        except OSError as error:
            # The network must not be reported as closed while a server is still reachable.
            if is_blocked and os.path.lexists(path):
                raise OSError(error.errno, f"{error.strerror}, for", str(path)) from None
        os.close(descriptor)
