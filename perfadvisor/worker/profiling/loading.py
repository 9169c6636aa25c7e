"""Traces the lines that make a batch, inside a loader's worker processes."""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import time
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from perfadvisor.protocol import encode
from perfadvisor.worker.profiling.lines import LineTracer
from perfadvisor.worker.profiling.messages import LOADER_FILES, LOADER_WANTED_FILE, LoaderLines
from perfadvisor.worker.torch_compat import IndexFetcher, StreamFetcher

_UNTRACED_BATCHES = 20


class _Follower:
    def __init__(self, folder: Path) -> None:
        self._folder, self._batches = folder, 0
        self._untraced_seconds: list[float] = []
        self._tracer = LineTracer({}, lambda: True)

    def fetch(self, original: Any, fetcher: Any, indices: Any) -> Any:
        if get_worker_info() is None:
            return original(fetcher, indices)
        if not (self._folder / LOADER_WANTED_FILE).exists():
            began = time.perf_counter()
            batch = original(fetcher, indices)
            self._untraced_seconds[:] = [
                *self._untraced_seconds[-_UNTRACED_BATCHES:],
                time.perf_counter() - began,
            ]
            return batch
        with self._tracer.following(with_callers=False):
            batch = original(fetcher, indices)
        self._save()
        return batch

    def _save(self) -> None:
        visits, nodes = self._tracer.visits, self._tracer.nodes
        for start, node, end in zip(visits[::2], visits[1::2], visits[2::2]):
            nodes[int(node)].seconds += end - start
        del visits[:]
        self._batches += 1
        untraced = statistics.median(self._untraced_seconds) if self._untraced_seconds else None
        partial = self._folder / f"partial-{os.getpid()}"
        with contextlib.suppress(OSError):  # the folder may be gone by now
            partial.write_bytes(encode(LoaderLines(nodes, self._batches, untraced)))
            partial.replace(self._folder / LOADER_FILES.replace("*", str(os.getpid())))


def follow_loaders(folder: Path) -> list[tuple[Any, str, Any, Any]]:
    """Trace the loader processes that are forked from now on.

    Returns the patches in the probe's format: (owner, name, original, replacement).
    """
    follower, patched = _Follower(folder), []
    for fetcher_class in (IndexFetcher, StreamFetcher):
        replacement = functools.partialmethod(_fetch, follower, fetcher_class.fetch)
        patched.append((fetcher_class, "fetch", fetcher_class.fetch, replacement))
        fetcher_class.fetch = replacement  # type: ignore[method-assign,assignment]
    return patched


def _fetch(fetcher: Any, follower: _Follower, original: Any, indices: Any) -> Any:
    return follower.fetch(original, fetcher, indices)
