"""Two live copies of a script would collide on its MASTER_PORT, wherever it sets it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import torch.distributed

from perfadvisor.worker.process import free_port


def _agreed_port(folder: Path, asked: int, proposal: int) -> int:
    """The first process of this worker to ask decides for all; a link is created atomically."""
    link = folder / f"port-{asked}"
    with contextlib.suppress(FileExistsError):
        link.symlink_to(str(proposal))
    return int(os.fspath(link.readlink()))


def give_own_ports(folder: Path, of_all_nodes: int = 0) -> None:
    """Nodes cannot agree through a folder, so there the first port asked for is `of_all_nodes`."""
    open_store = torch.distributed.TCPStore.__init__

    def open_on_own_port(store: Any, host_name: str, port: int, *args: Any, **kwargs: Any) -> None:
        if of_all_nodes:
            own = of_all_nodes if port and _agreed_port(folder, 0, port) == port else port
        else:
            own = _agreed_port(folder, port, free_port("127.0.0.1")) if port else 0
        open_store(store, host_name, own, *args, **kwargs)
        # The script may read the real port from the store and pass that on.
        _agreed_port(folder, store.port, store.port)

    torch.distributed.TCPStore.__init__ = open_on_own_port  # type: ignore[method-assign,assignment]
