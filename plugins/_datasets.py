"""A data set's own state, which loader workers copy, and so neither share nor keep."""

from __future__ import annotations

import collections
import contextlib
import io
import logging
import multiprocessing
import random
import socket
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

#: The walk is breadth first, and ends after this many objects.
MOST_OBJECTS, MOST_ITEMS, MOST_BYTES = 20_000, 16, 2**24
#: The first sample may open a file or build an index once, which each worker can do for itself.
TRIED_SAMPLES = 4
TRIAL_SECONDS = 120
_SCALARS = (bool, int, float, str, bytes, type(None))
_SEQUENCES = (list, tuple, set, collections.deque)
_OPAQUE = (types.ModuleType, type, logging.Logger, logging.Handler, torch.optim.Optimizer)


def _globals_used(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    if "-packages/" not in function.__code__.co_filename:  # a library's caches are its own affair
        names = set(function.__code__.co_names) & function.__globals__.keys()
        yield from ((name, function.__globals__[name]) for name in sorted(names))


def _parts(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, types.FunctionType):
        yield from _globals_used(thing)
    elif isinstance(thing, dict):
        yield from ((f"{name}[{key!r}]", thing[key]) for key, _ in zip(thing, range(MOST_ITEMS)))
    elif isinstance(thing, _SEQUENCES):
        yield from ((f"{name}[{n}]", item) for n, item in zip(range(MOST_ITEMS), thing))
    elif isinstance(thing, types.MethodType):
        yield name, thing.__self__
    elif not isinstance(thing, (*_SCALARS, torch.Tensor)):
        kinds = [
            k for k in type(thing).__mro__ if not k.__module__.startswith(("torch.", "typing"))
        ]
        owners = [thing, *(kind for kind in kinds if kind.__module__ != "builtins")]
        attributes = collections.ChainMap(*(getattr(each, "__dict__", {}) for each in owners))
        yield from [(f"{name}.{key}", value) for key, value in attributes.items()]


def _walk(loader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    tops = loader.dataset, loader.collate_fn
    waiting = collections.deque((type(top).__name__, top) for top in tops)
    seen: dict[int, Any] = {}
    while waiting and len(seen) < MOST_OBJECTS:
        name, thing = waiting.popleft()
        if isinstance(thing, _SCALARS):
            yield name, thing
        elif id(thing) not in seen and not isinstance(thing, _OPAQUE):
            seen[id(thing)] = thing
            yield name, thing
            waiting.extend(_parts(name, thing))


def _contents(array: Any) -> object:
    """None for one that workers share, or that is too large to read each time."""
    if isinstance(array, torch.Tensor):
        is_plain = array.device.type == "cpu" and array.layout == torch.strided
        if not is_plain or array.is_shared() or array.nbytes > MOST_BYTES:
            return None
        return repr(float(array.detach().abs().sum(dtype=torch.float64)))
    if hasattr(array, "filename") or array.nbytes > MOST_BYTES:
        return None
    return zlib.crc32(array.tobytes())


def _mark(thing: Any) -> object:
    """Something small that changes when `thing` does."""
    numpy = sys.modules.get("numpy")
    if isinstance(thing, _SCALARS):
        return repr(thing) if isinstance(thing, float) else thing  # NaN is not itself
    if isinstance(thing, (dict, *_SEQUENCES)):
        return len(thing), hash(
            tuple(map(id, thing.values() if isinstance(thing, dict) else thing))
        )
    if isinstance(thing, torch.Tensor) or (numpy and isinstance(thing, numpy.ndarray)):
        return _contents(thing)
    if type(thing) is random.Random:
        return hash(thing.getstate())
    if isinstance(thing, torch.Generator):
        return _contents(thing.get_state())
    if numpy and isinstance(thing, numpy.random.Generator):
        return repr(thing.bit_generator.state)
    if numpy and isinstance(thing, numpy.random.RandomState):
        return repr(thing.get_state())
    if hasattr(type(thing), "cache_info"):
        return thing.cache_info().currsize
    return type(thing)


def state_of(loader: DataLoader[Any]) -> dict[str, object]:
    return {name: _mark(thing) for name, thing in _walk(loader)}


def first_change(before: dict[str, object], after: dict[str, object]) -> str | None:
    return next((name for name in after if name not in before or before[name] != after[name]), None)


def _is_open(thing: Any) -> bool:
    if isinstance(thing, (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)):
        return not thing.closed and thing.readable() and thing is not sys.stdin
    # A database's connection has these, whichever driver made it.
    is_database = all(hasattr(type(thing), method) for method in ("cursor", "commit"))
    return is_database or (isinstance(thing, socket.socket) and thing.fileno() >= 0)


def _read_samples(loader: DataLoader[Any], answer: Any) -> None:
    changed = None
    with contextlib.suppress(Exception):  # the loader itself will report it
        torch.set_num_threads(1)
        dataset: Any = loader.dataset
        first, *others = range(0, len(dataset), max(1, len(dataset) // TRIED_SAMPLES))
        dataset[first]
        before = state_of(loader)
        for index in others:
            dataset[index]
        changed = first_change(before, state_of(loader))
    answer.send(changed)


def _changed_by_reading(loader: DataLoader[Any]) -> str | None:
    """In a fork, so that the script's own data set and random numbers stay as they are."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    trial = context.Process(target=_read_samples, args=(loader, theirs), daemon=True)
    with ours, theirs:
        trial.start()
        theirs.close()
        try:
            return ours.recv() if ours.poll(TRIAL_SECONDS) else None
        except EOFError:
            return None
        finally:
            trial.kill()
            trial.join()


def why_workers_would_harm(loader: DataLoader[Any]) -> str | None:
    """For a loader that has none, before its first batch."""
    if loader.worker_init_fn:
        return None  # the script has prepared for them
    if name := next((name for name, thing in _walk(loader) if _is_open(thing)), None):
        return f"{name} is open, and workers would read it at once; open it in __getitem__"
    if not isinstance(loader.dataset, IterableDataset) and (name := _changed_by_reading(loader)):
        return f"reading a sample changes {name}, which workers would throw away in every epoch"
    return None
