"""A data set's own state, which loader workers copy, and so neither share nor keep."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import dis
import functools
import io
import itertools
import logging
import math
import multiprocessing
import pickle
import random
import socket
import sys
import time
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset

from perfadvisor.integration import integrations_in_use
from perfadvisor.worker import torch_compat

#: The walk is breadth first, and ends after this many objects. Of a longer list or dict it follows
#: the first items, and the rest is summed up as a whole.
MOST_OBJECTS, MOST_ITEMS = 20_000, 16
#: A smaller numpy array is read again for each batch.
MOST_GLANCED_BYTES = 2**20
#: Those that are looked at again for each batch.
MOST_WATCHED = 200
#: The first sample may open a file or build an index once, which each worker can do for itself.
TRIED_SAMPLES = 4
TRIAL_SECONDS = 120
#: For reading the samples' sizes. One that was not read may be this many times as long.
SIZING_SECONDS, MOST_SIZED, UNSEEN_GROWTH = 1.0, 100_000, 2.0
_SCALARS: tuple[type, ...] = (bool, int, float, str, bytes, type(None))
_SEQUENCES = (list, tuple, set, collections.deque)
_UNREADABLE = "reading a sample in another process crashed or hung"
_CACHED = type(functools.cache(len))
_OPAQUE = (types.ModuleType, type, logging.Logger, logging.Handler, torch.optim.Optimizer)


def global_names(code: types.CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*(global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def is_array(thing: Any) -> bool:
    """Of numpy's, which unlike a tensor does not count the writes to it."""
    numpy = sys.modules.get("numpy")
    return bool(numpy) and isinstance(thing, numpy.ndarray)  # type: ignore[union-attr]


def _is_the_users(function: Any) -> bool:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return code is None or "-packages/" not in code.co_filename


def _globals_used(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    if _is_the_users(function):  # a library's caches are its own affair
        names = global_names(function.__code__) & function.__globals__.keys()
        yield from ((name, function.__globals__[name]) for name in sorted(names))


def _is_of_the_training(thing: Any) -> bool:
    """A collator may refer to the model or the trainer, which change all the time."""
    if issubclass(type(thing), torch.nn.Module):
        return any(weight.requires_grad for weight in thing.parameters())
    is_own_trainer = type(thing).__name__.endswith("Trainer")
    return is_own_trainer or any(each.is_trainer(thing) for each in integrations_in_use())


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
        if type(thing) in _SCALARS:
            yield name, thing
        elif id(thing) not in seen and not issubclass(type(thing), _OPAQUE):
            seen[id(thing)] = thing
            yield name, thing
            with contextlib.suppress(Exception):  # the user's objects may do anything
                waiting.extend(() if _is_of_the_training(thing) else _parts(name, thing))


def _is_in_a_shared_mapping(address: int) -> bool:
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, rights = line.split()[:2]
        first, last = (int(each, 16) for each in span.split("-"))
        if first <= address < last:
            return rights.endswith("s")
    return False


def _contents(array: Any) -> object:
    """Of the memory that it spans, since sliding windows would be far larger as a copy.

    None for one that workers share, such as a mapped file.
    """
    if isinstance(array, torch.Tensor):
        if array.device.type != "cpu" or array.layout != torch.strided or array.is_shared():
            return None
        address, size = array.data_ptr(), array.element_size()
        strides = [size * each for each in array.stride()]
    else:
        address, size, strides = array.ctypes.data, array.itemsize, array.strides
    if not (address and all(array.shape)):
        return 0
    reaches = [stride * (length - 1) for stride, length in zip(strides, array.shape)]
    address += sum(each for each in reaches if each < 0)
    size += sum(map(abs, reaches))
    if size > MOST_GLANCED_BYTES and _is_in_a_shared_mapping(address):
        return None
    return zlib.crc32((ctypes.c_char * size).from_address(address))


class _Checksum(pickle.Pickler):
    """Of all that an object holds, with no copy of it."""

    def __init__(self) -> None:
        super().__init__(self, pickle.HIGHEST_PROTOCOL)
        self.value = 0

    def write(self, content: Any) -> None:
        self.value = zlib.crc32(content, self.value)

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor) or is_array(thing):
            return repr, (_contents(thing),)
        return NotImplemented


def _of_all_items(container: Any) -> object:
    if len(container) > MOST_ITEMS:
        with contextlib.suppress(Exception):  # such as an open file among them
            (checksum := _Checksum()).dump(container)
            return checksum.value
    return hash(tuple(map(id, container.values() if isinstance(container, dict) else container)))


def _mark(thing: Any) -> object:
    """Something small that changes when `thing` does."""
    numpy = sys.modules.get("numpy")
    if isinstance(thing, (dict, *_SEQUENCES)):
        return len(thing), _of_all_items(thing)
    if isinstance(thing, torch.Tensor) or is_array(thing):
        return _contents(thing)
    if type(thing) is random.Random:
        return hash(thing.getstate())
    if isinstance(thing, torch.Generator):
        return _contents(thing.get_state())
    if numpy and isinstance(thing, numpy.random.Generator):
        return repr(thing.bit_generator.state)
    if numpy and isinstance(thing, numpy.random.RandomState):
        return repr(thing.get_state())
    return thing.cache_info().currsize if type(thing) is _CACHED else None


def _identity_and_mark(thing: Any) -> object:
    if type(thing) in _SCALARS:
        return repr(thing) if isinstance(thing, float) else thing  # NaN is not itself
    with contextlib.suppress(Exception):
        return id(thing), _mark(thing)
    return id(thing)


def state_of(loader: DataLoader[Any]) -> dict[str, object]:
    return {name: _identity_and_mark(thing) for name, thing in _walk(loader)}


def first_change(before: dict[str, object], after: dict[str, object]) -> str | None:
    return next((name for name in after if name not in before or before[name] != after[name]), None)


def _glance(thing: Any) -> object:
    if issubclass(type(thing), torch.Tensor):
        return torch_compat.count_writes(thing)
    if is_array(thing):
        is_small = thing.nbytes <= MOST_GLANCED_BYTES and thing.flags.forc
        return _contents(thing) if is_small else None
    parts = thing if type(thing) in (dict, list) else getattr(thing, "__dict__", ())
    values = parts.values() if isinstance(parts, dict) else parts
    return len(parts), [
        each if type(each) in (bool, int, str) else id(each)
        for each in itertools.islice(values, 4 * MOST_ITEMS)
    ]


def watch(loader: DataLoader[Any], holders: list[Any] | None = None) -> Callable[[], str | None]:
    """A function that names what has changed since. To be quick, it sees less than `state_of`.

    `holders` keeps the objects that were found, from one call to the next.
    """
    holders = [] if holders is None else holders
    if not holders:
        holders += itertools.islice(holders_of(loader), MOST_WATCHED)
    seen = []
    for name, thing in holders:
        with contextlib.suppress(Exception):
            if not _is_of_the_training(thing):
                seen.append((name, thing, _glance(thing)))
    return lambda: next((name for name, thing, was in seen if _glance(thing) != was), None)


def _is_open(thing: Any) -> bool:
    if type(thing) in (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper):
        return not thing.closed and thing.readable() and thing is not sys.stdin
    # A database's connection has these, whichever driver made it.
    is_database = all(hasattr(type(thing), method) for method in ("cursor", "commit"))
    return is_database or (issubclass(type(thing), socket.socket) and thing.fileno() >= 0)


def open_handle(loader: DataLoader[Any]) -> str | None:
    return next((name for name, thing in _walk(loader) if _is_open(thing)), None)


def holders_of(loader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    """The objects that its data set and collator are made of, with their names."""
    return ((name, thing) for name, thing in _walk(loader) if type(thing) not in _SCALARS)


def _read_samples(loader: DataLoader[Any], answer: Any) -> None:
    def read(index: int) -> None:
        sample = loader.dataset[index]
        loader.collate_fn([sample] if loader.batch_sampler else sample)

    harm = None
    try:
        torch.set_num_threads(1)
        length = len(loader.dataset)  # type: ignore[arg-type]
        first, *others = range(0, length, max(1, length // TRIED_SAMPLES))
        read(first)
        before = state_of(loader)
        for index in others:
            read(index)
        if name := first_change(before, state_of(loader)):
            harm = f"reading a sample changes {name}, which workers would throw away in every epoch"
    except Exception as error:  # any other may come from our choice of samples
        harm = "the data set uses the GPU, which workers cannot" if "CUDA" in str(error) else None
    answer.send(harm)


def _in_a_fork(read: Callable[..., None], loader: DataLoader[Any], if_it_fails: Any) -> Any:
    """So that the script's own data set and random numbers stay as they are."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    trial = context.Process(target=read, args=(loader, theirs), daemon=True)
    with ours, theirs:
        trial.start()
        theirs.close()
        try:
            return ours.recv() if ours.poll(TRIAL_SECONDS) else if_it_fails
        except EOFError:
            return if_it_fails
        finally:
            trial.kill()
            trial.join()


def _size(sample: Any) -> int:
    if isinstance(sample, Mapping):
        sample = list(sample.values())
    if isinstance(sample, (list, tuple)):
        return sum(map(_size, sample))
    return len(sample) if isinstance(sample, str) else math.prod(getattr(sample, "shape", ()))


def _read_sizes(loader: DataLoader[Any], answer: Any) -> None:
    torch.set_num_threads(1)
    length, until = len(loader.dataset), time.monotonic() + SIZING_SECONDS  # type: ignore[arg-type]
    sizes: list[int] = []
    with contextlib.suppress(Exception):
        for index in random.sample(range(length), min(length, MOST_SIZED)):
            sizes.append(_size(loader.dataset[index]))
            if time.monotonic() > until:
                break
    batch = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1)
    widths = [max(sizes[n : n + batch]) for n in range(0, len(sizes) - batch + 1, batch)]
    growth = max(sizes) / max(1, min(widths)) if widths else UNSEEN_GROWTH
    answer.send(growth * UNSEEN_GROWTH if growth > 1 and len(sizes) < length else growth)


def most_growth(loader: DataLoader[Any]) -> float:
    """How many times as long as its shortest batch its longest one may be."""
    if isinstance(loader.dataset, IterableDataset) or open_handle(loader):
        return UNSEEN_GROWTH
    return float(_in_a_fork(_read_sizes, loader, UNSEEN_GROWTH))


def why_workers_would_harm(loader: DataLoader[Any]) -> str | None:
    """For a loader that has none, before its first batch."""
    if loader.worker_init_fn and _is_the_users(loader.worker_init_fn):
        return None  # the script has prepared for them
    if name := open_handle(loader):
        return f"{name} is open, and workers would read it at once; open it in __getitem__"
    is_stream = isinstance(loader.dataset, IterableDataset)
    return None if is_stream else cast("str | None", _in_a_fork(_read_samples, loader, _UNREADABLE))
