"""A network with nothing in it but the command's own processes."""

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
#: A process cannot do without these: they look up users and groups, and share a GPU.
_OF_THE_SYSTEM = re.compile(r"nscd|/sss|userdb|winbind|nslcd|nvidia|munge")


def close(folder: Path) -> None:
    """This machine's own addresses go on loopback, since ranks may meet at them."""
    routes = Path("/proc/net/fib_trie").read_text()
    own = set(re.findall(r"([\d.]+)\n\s+/32 host LOCAL", routes)) - {"127.0.0.1"}
    system.call("a network namespace", "unshare", system.NEW_NETWORK)
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        for number, address in enumerate(own):
            for request, value in ((_SET_ADDRESS, address), (_SET_MASK, "255.255.255.255")):
                fields = b"lo:%d" % number, socket.AF_INET, socket.inet_aton(value)
                with contextlib.suppress(OSError):
                    fcntl.ioctl(control, request, struct.pack("16sH2x4s16x", *fields))
    _name_this_machine(folder)


def _name_this_machine(own: Path) -> None:
    """No name server can be asked for that any more."""
    with contextlib.suppress(OSError):
        line = f"\n127.0.0.1 {socket.gethostname()}\n".encode()
        (own / "hosts").write_bytes(Path("/etc/hosts").read_bytes() + line)
        system.bind(own / "hosts", "/etc/hosts")


def socket_files() -> list[Path]:
    """Those that servers listen on: in this network, or mounted into a container."""
    listening = rb" 00010000 \w+ \w+ +\d+ (/.*)$"
    names = re.findall(listening, Path("/proc/net/unix").read_bytes(), re.MULTILINE)
    mounted = (path for path in system.mounts() if "sock" in path.name)
    found = {*(Path(os.fsdecode(name)) for name in names), *mounted}
    return [path for path in found if not re.search(r"/perfadvisor-\w{8}/", str(path))]


def hold(paths: list[Path]) -> dict[Path, int]:
    """Before an overlay, through which no socket can be connected to."""
    held = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if path.is_socket():
                held[path] = os.open(path, os.O_PATH)
    return held


def settle(held: dict[Path, int], is_closed: bool) -> None:
    for path, opened in held.items():
        is_blocked = is_closed and not _OF_THE_SYSTEM.search(str(path))
        with contextlib.suppress(OSError):
            system.bind("/dev/null" if is_blocked else f"/proc/self/fd/{opened}", path)
        os.close(opened)
