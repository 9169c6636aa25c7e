"""Inspects a data set's own state.

Each loader worker has its own copy of that state, so changes to it are neither shared nor kept.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import dis
import functools
import io
import itertools
import logging
import pickle
import random
import socket
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from perfadvisor.integration import integrations_in_use
from perfadvisor.worker import torch_compat

#: The walk is breadth first, and ends after MAX_OBJECTS. It follows the first MAX_ITEMS items of a
#: list or dict, and covers the others with one checksum.
MAX_OBJECTS, MAX_ITEMS = 20_000, 16
#: A numpy array up to this size is checksummed again for each batch.
MAX_QUICK_BYTES = 2**20
#: The number of objects that are checked again for each batch.
MAX_WATCHED = 200
_SCALARS: tuple[type, ...] = (bool, int, float, str, bytes, type(None))
_SEQUENCES = (list, tuple, set, collections.deque)
_CACHED = type(functools.cache(len))
_OPAQUE = (types.ModuleType, type, logging.Logger, logging.Handler, torch.optim.Optimizer)


@functools.lru_cache(4096)
def global_names(code: types.CodeType) -> frozenset[str]:
    """Return the global names that the code loads, including those in its nested functions."""
    names = {
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL"
    }
    return frozenset(names).union(
        *(global_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    )


def is_array(obj: Any) -> bool:
    """Return whether it is a numpy array, which unlike a tensor has no version counter."""
    numpy = sys.modules.get("numpy")
    return bool(numpy) and isinstance(obj, numpy.ndarray)  # type: ignore[union-attr]


def is_user_function(function: Any) -> bool:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return code is None or "-packages/" not in code.co_filename


def _globals_used(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    if is_user_function(function):  # a library's own caches are not our concern
        names = global_names(function.__code__) & function.__globals__.keys()
        yield from ((name, function.__globals__[name]) for name in sorted(names))


def _is_model_or_trainer(obj: Any) -> bool:
    """A collator may refer to the model or the trainer, whose constant changes do not count."""
    if issubclass(type(obj), torch.nn.Module):
        return any(weight.requires_grad for weight in obj.parameters())
    is_own_trainer = type(obj).__name__.endswith("Trainer")
    return is_own_trainer or any(
        integration.is_trainer(obj) for integration in integrations_in_use()
    )


def _parts(name: str, obj: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, types.FunctionType):
        yield from _globals_used(obj)
    elif isinstance(obj, dict):
        yield from ((f"{name}[{key!r}]", obj[key]) for key, _ in zip(obj, range(MAX_ITEMS)))
    elif isinstance(obj, _SEQUENCES):
        yield from ((f"{name}[{n}]", item) for n, item in zip(range(MAX_ITEMS), obj))
    elif isinstance(obj, types.MethodType):
        yield name, obj.__self__
    elif not isinstance(obj, (*_SCALARS, torch.Tensor)):
        kinds = [
            kind
            for kind in type(obj).__mro__
            if not kind.__module__.startswith(("torch.", "typing"))
        ]
        owners = [obj, *(kind for kind in kinds if kind.__module__ != "builtins")]
        attributes = collections.ChainMap(*(getattr(owner, "__dict__", {}) for owner in owners))
        yield from [(f"{name}.{key}", value) for key, value in attributes.items()]


def _walk(loader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    roots = loader.dataset, loader.collate_fn
    waiting = collections.deque((type(root).__name__, root) for root in roots)
    seen: dict[int, Any] = {}
    while waiting and len(seen) < MAX_OBJECTS:
        name, obj = waiting.popleft()
        if type(obj) in _SCALARS:
            yield name, obj
        elif id(obj) not in seen and not issubclass(type(obj), _OPAQUE):
            seen[id(obj)] = obj
            yield name, obj
            # Inspecting a user's object can raise anything. Its parts are then left out.
            with contextlib.suppress(Exception):
                waiting.extend(() if _is_model_or_trainer(obj) else _parts(name, obj))


def _is_in_a_shared_mapping(address: int) -> bool:
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, permissions = line.split()[:2]
        first, last = (int(bound, 16) for bound in span.split("-"))
        if first <= address < last:
            return permissions.endswith("s")
    return False


def _checksum_of_memory(array: Any) -> object:
    """Return a checksum of the memory that the array spans.

    A copy would be far larger for sliding windows. Returns None for memory that workers share, such
    as a mapped file.
    """
    if isinstance(array, torch.Tensor):
        if array.device.type != "cpu" or array.layout != torch.strided or array.is_shared():
            return None
        address, size = array.data_ptr(), array.element_size()
        strides = [size * stride for stride in array.stride()]
    else:
        address, size, strides = array.ctypes.data, array.itemsize, array.strides
    if not (address and all(array.shape)):
        return 0
    reaches = [stride * (length - 1) for stride, length in zip(strides, array.shape)]
    address += sum(reach for reach in reaches if reach < 0)
    size += sum(map(abs, reaches))
    if size > MAX_QUICK_BYTES and _is_in_a_shared_mapping(address):
        return None
    return zlib.crc32((ctypes.c_char * size).from_address(address))


class _Checksum(pickle.Pickler):
    """Computes a checksum of everything that an object holds, without copying it."""

    def __init__(self) -> None:
        super().__init__(self, pickle.HIGHEST_PROTOCOL)
        self.value = 0

    def write(self, content: Any) -> None:
        self.value = zlib.crc32(content, self.value)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) or is_array(obj):
            return repr, (_checksum_of_memory(obj),)
        return NotImplemented


def _checksum_of_items(container: Any) -> object:
    if len(container) > MAX_ITEMS:
        # Items that cannot be pickled, such as an open file, are compared by identity below.
        with contextlib.suppress(Exception):
            (checksum := _Checksum()).dump(container)
            return checksum.value
    return hash(tuple(map(id, container.values() if isinstance(container, dict) else container)))


def _fingerprint(obj: Any) -> object:
    """Return a small value that changes whenever `obj` does."""
    numpy = sys.modules.get("numpy")
    if isinstance(obj, (dict, *_SEQUENCES)):
        return len(obj), _checksum_of_items(obj)
    if isinstance(obj, torch.Tensor) or is_array(obj):
        return _checksum_of_memory(obj)
    if type(obj) is random.Random:
        return hash(obj.getstate())
    if isinstance(obj, torch.Generator):
        return _checksum_of_memory(obj.get_state())
    if numpy and isinstance(obj, numpy.random.Generator):
        return repr(obj.bit_generator.state)
    if numpy and isinstance(obj, numpy.random.RandomState):
        return repr(obj.get_state())
    return obj.cache_info().currsize if type(obj) is _CACHED else None


def _identity_and_fingerprint(obj: Any) -> object:
    if type(obj) in _SCALARS:
        return repr(obj) if isinstance(obj, float) else obj  # NaN is not equal to itself
    with contextlib.suppress(Exception):  # an object that cannot be read is compared by identity
        return id(obj), _fingerprint(obj)
    return id(obj)


def state_of(loader: DataLoader[Any]) -> dict[str, object]:
    """Return a fingerprint of each object in the loader's data set and collator, by name."""
    return {name: _identity_and_fingerprint(obj) for name, obj in _walk(loader)}


def first_change(before: dict[str, object], after: dict[str, object]) -> str | None:
    """Return the name of the first object that differs between two results of `state_of`."""
    return next((name for name in after if name not in before or before[name] != after[name]), None)


def _quick_fingerprint(obj: Any) -> object:
    if issubclass(type(obj), torch.Tensor):
        return torch_compat.count_writes(obj)
    if is_array(obj):
        is_small = obj.nbytes <= MAX_QUICK_BYTES and obj.flags.forc
        return _checksum_of_memory(obj) if is_small else None
    parts = obj if type(obj) in (dict, list) else getattr(obj, "__dict__", ())
    values = parts.values() if isinstance(parts, dict) else parts
    return len(parts), [
        value if type(value) in (bool, int, str) else id(value)
        for value in itertools.islice(values, 4 * MAX_ITEMS)
    ]


def watch(loader: DataLoader[Any], holders: list[Any] | None = None) -> Callable[[], str | None]:
    """Return a function that names an object of the data set that has changed since this call.

    To be quick, it sees less than `state_of`. Pass the same `holders` list to each call to avoid
    searching for the objects again.
    """
    holders = [] if holders is None else holders
    if not holders:
        holders += itertools.islice(holders_of(loader), MAX_WATCHED)
    seen = []
    for name, obj in holders:
        with contextlib.suppress(Exception):  # an object that cannot be inspected is not watched
            if not _is_model_or_trainer(obj):
                seen.append((name, obj, _quick_fingerprint(obj)))
    return lambda: next((name for name, obj, was in seen if _quick_fingerprint(obj) != was), None)


def _is_open(obj: Any) -> bool:
    if type(obj) in (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper):
        return not obj.closed and obj.readable() and obj is not sys.stdin
    # A database connection has these methods, whichever driver made it.
    is_database = all(hasattr(type(obj), method) for method in ("cursor", "commit"))
    return is_database or (issubclass(type(obj), socket.socket) and obj.fileno() >= 0)


def open_handle(loader: DataLoader[Any]) -> str | None:
    """Return the name of an open file, socket or database connection in the data set, if any."""
    return next((name for name, obj in _walk(loader) if _is_open(obj)), None)


def holders_of(loader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and the object for each non-scalar part of the data set and the collator."""
    return ((name, obj) for name, obj in _walk(loader) if type(obj) not in _SCALARS)
