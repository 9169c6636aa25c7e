"""Makes two processes use the same random numbers, for the numerics check and for resuming."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import random
import re
import sys
import zlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor
from torch.utils.data import RandomSampler

from perfadvisor.worker import torch_compat

_DROPOUTS = [name for name in vars(functional) if re.fullmatch(r"\w*dropout(\dd)?", name)]


def _seed_host(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


def seed_everything(seed: int) -> None:
    _seed_host(seed)
    torch.manual_seed(seed)


def generator_states(device: torch.device) -> list[list[int]]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [state.tolist() for state in (torch.get_rng_state(), *on_gpu)]


def seed_step(seed: int, rank: int, step: int, device: torch.device) -> None:
    mixed = zlib.crc32(f"{seed} {rank} {step}".encode())
    _seed_host(mixed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(mixed)


def host_random_state() -> object:
    """Return a value that changes when Python, numpy or torch uses random numbers on the CPU."""
    numpy = sys.modules.get("numpy")
    _, key, *position = numpy.random.get_state() if numpy else (None, None)
    state = torch.get_rng_state()
    in_torch = ctypes.string_at(state.data_ptr(), state.numel())
    return random.getstate(), in_torch, key is not None and key.tobytes(), position


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Restore the CPU's random number generators afterwards: Python's, numpy's and torch's."""
    numpy = sys.modules.get("numpy")
    states = random.getstate(), torch.get_rng_state(), numpy and numpy.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        torch.set_rng_state(states[1])
        if numpy:
            numpy.random.set_state(states[2])


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with keeping_random_state():
        _seed_host(seed)
        yield


@contextlib.contextmanager
def torch_seeded(seed: int, device: torch.device) -> Iterator[None]:
    on_gpu = [torch.cuda.default_generators[device.index or 0]] if device.type == "cuda" else []
    states = {generator: generator.get_state() for generator in (torch.default_generator, *on_gpu)}
    for generator in states:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


def seed_fresh_generators() -> None:
    """Give a seed to numpy generators that are created without one, so that runs repeat."""
    numpy = sys.modules.get("numpy")
    if numpy:
        make, seeds = numpy.random.default_rng, itertools.count()
        numpy.random.default_rng = lambda seed=None: make(next(seeds) if seed is None else seed)


# This has torch's own signature, so that TorchScript can still compile its callers.
def _keep_all(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    # Copy where real dropout does, since the model may go on to change the result in place.
    return input.clone() if training and p > 0 and not inplace else input


def switch_dropout_off() -> None:
    """Disable dropout, whose masks depend on memory format and compiling even with one seed."""
    replacements: dict[str, Any] = dict.fromkeys(_DROPOUTS, _keep_all)
    replacements["scaled_dot_product_attention"] = torch_compat.attention_without_dropout
    real = {name: getattr(functional, name) for name in replacements}
    # In a forked worker, libraries have already imported these functions by name.
    for module_name, module in list(sys.modules.items()):
        is_library = type(module) is ModuleType and module_name.partition(".")[0] != "torch"
        if module is not functional and not is_library:
            continue
        for name in replacements:
            if vars(module).get(name) is real[name]:
                setattr(module, name, replacements[name])


def seed_loaders(variant: int = 0) -> None:
    """Tie shuffling and augmentation to the data, not to the worker that happens to load it."""
    fetch_indices = torch_compat.IndexFetcher.fetch
    open_stream = torch_compat.StreamFetcher.__init__
    fetch_next = torch_compat.StreamFetcher.fetch

    @functools.wraps(fetch_indices)
    def fetch_indices_seeded(fetcher: Any, indices: Any) -> Any:
        with _seeded(zlib.crc32(repr(indices).encode(), variant)):
            return fetch_indices(fetcher, indices)

    # All workers of a stream get the same seeds, so an unsharded stream shows as repeated samples.
    @functools.wraps(open_stream)
    def open_stream_seeded(fetcher: Any, *args: Any, **kwargs: Any) -> None:
        fetcher.fetches = 0
        with _seeded(0):
            open_stream(fetcher, *args, **kwargs)

    @functools.wraps(fetch_next)
    def fetch_next_seeded(fetcher: Any, indices: Any) -> Any:
        fetcher.fetches += 1
        with _seeded(fetcher.fetches):
            return fetch_next(fetcher, indices)

    for owner, replacement in (
        (torch_compat.IndexFetcher, fetch_indices_seeded),
        (torch_compat.StreamFetcher, open_stream_seeded),
        (torch_compat.StreamFetcher, fetch_next_seeded),
    ):
        setattr(owner, replacement.__name__, replacement)
    seed_shuffles()


def seed_shuffles() -> None:
    shuffle = RandomSampler.__iter__

    @functools.wraps(shuffle)
    def shuffle_seeded(sampler: Any) -> Iterator[int]:
        sampler.shuffles = getattr(sampler, "shuffles", 0) + 1
        order = shuffle(sampler)
        with _seeded(sampler.shuffles):  # the first index seeds the sampler's own generator
            first = list(itertools.islice(order, 1))
        yield from itertools.chain(first, order)

    RandomSampler.__iter__ = shuffle_seeded  # type: ignore[method-assign,assignment]
