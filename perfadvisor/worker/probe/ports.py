"""Gives each worker its own rendezvous port.

Two running copies of a script would otherwise collide on its MASTER_PORT, wherever it sets that.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import torch.distributed

from perfadvisor.worker.process import free_port


def _agreed_port(folder: Path, requested: int, proposal: int) -> int:
    """Return the port that all of this worker's processes use in place of `requested`.

    The first process to ask decides for all, since a symbolic link is created atomically.
    """
    link = folder / f"port-{requested}"
    with contextlib.suppress(FileExistsError):
        link.symlink_to(str(proposal))
    return int(os.fspath(link.readlink()))


def give_own_ports(folder: Path, cluster_port: int = 0) -> None:
    """Patch `TCPStore` to open on a port of this worker's own.

    Several nodes cannot agree through a folder, so they replace the first port that the script
    requests with `cluster_port`.
    """
    open_store = torch.distributed.TCPStore.__init__

    def open_on_own_port(store: Any, host_name: str, port: int, *args: Any, **kwargs: Any) -> None:
        if cluster_port:
            actual_port = cluster_port if port and _agreed_port(folder, 0, port) == port else port
        else:
            actual_port = _agreed_port(folder, port, free_port("127.0.0.1")) if port else 0
        open_store(store, host_name, actual_port, *args, **kwargs)
        # The script may read the real port from the store and pass that on.
        _agreed_port(folder, store.port, store.port)

    torch.distributed.TCPStore.__init__ = open_on_own_port  # type: ignore[method-assign,assignment]
