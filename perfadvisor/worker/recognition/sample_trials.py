"""Reads some of a data set's samples in a forked process, which leaves the script untouched."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import random
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from perfadvisor.worker.recognition.datasets import (
    first_change,
    is_user_function,
    open_handle,
    state_of,
)
from perfadvisor.worker.repeatable import host_random_state
from perfadvisor.worker.settings import batch_size_of, loader_length

#: The number of samples to read in a trial. Changes by the first are ignored: it may open a file or
#: build an index once, which each worker can do for itself.
TRIED_SAMPLES = 4
TRIAL_SECONDS = 120
#: The limits on time and count for measuring the samples' sizes, and how many times as long an
#: unread sample is assumed to be.
SIZING_SECONDS, MAX_SIZED, UNSEEN_GROWTH = 1.0, 100_000, 2.0
#: If this many samples have one size, all are assumed to have it.
EQUAL_AFTER = 48
_UNREADABLE = "reading a sample in another process crashed or hung"
Answer = TypeVar("Answer")
Fallback = TypeVar("Fallback")


def in_a_fork(trial: Callable[[], Answer], on_failure: Fallback) -> Answer | Fallback:
    """Return the result of `trial()` in a forked process, or `on_failure` if it dies or hangs."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run() -> None:
        torch.set_num_threads(1)
        sender.send(trial())

    child = context.Process(target=run, daemon=True)
    with receiver, sender:
        child.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(TRIAL_SECONDS) else on_failure
        except EOFError:
            return on_failure
        finally:
            child.kill()
            child.join()


def _read_samples(loader: DataLoader[Any]) -> str | None:
    def read(index: int) -> None:
        sample = loader.dataset[index]
        loader.collate_fn([sample] if loader.batch_sampler else sample)

    problem = None
    try:
        length = len(loader.dataset)  # type: ignore[arg-type]
        first, *others = range(0, length, max(1, length // TRIED_SAMPLES))
        read(first)
        before = state_of(loader)
        for index in others:
            read(index)
        if name := first_change(before, state_of(loader)):
            problem = (
                f"reading a sample changes {name}, and workers would lose that change after "
                "every epoch"
            )
    except Exception as error:
        # Any other error may be due to our choice of samples, and says nothing about workers.
        if "CUDA" in str(error):
            problem = "the data set uses the GPU, which loader workers cannot do"
    return problem


def why_workers_would_harm(loader: DataLoader[Any]) -> str | None:
    """Return why a loader cannot safely be given workers, or None.

    Call this for a loader without workers, before its first batch.
    """
    if loader.worker_init_fn and is_user_function(loader.worker_init_fn):
        return None  # the script is written for workers
    if name := open_handle(loader):
        return f"{name} is open, and workers would all read it at once; open it in __getitem__"
    is_stream = isinstance(loader.dataset, IterableDataset)
    return None if is_stream else in_a_fork(lambda: _read_samples(loader), _UNREADABLE)


def reads_randomly(loader: DataLoader[Any]) -> bool:
    """Whether making a batch uses random numbers, as augmentation does. True if that is unknown."""

    def read() -> bool:
        before = host_random_state()
        return _read_samples(loader) is not None or before != host_random_state()

    is_stream = isinstance(loader.dataset, IterableDataset)
    return is_stream or open_handle(loader) is not None or in_a_fork(read, True)


def reads_every_sample(loader: DataLoader[Any], ranks: int) -> bool:
    """Whether these ranks together read about as many samples in an epoch as the data set has."""
    if isinstance(loader.dataset, IterableDataset):
        return False
    batch = batch_size_of(loader) or 1
    # The sampler is asked, since a rehearsal shortens the loader.
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if getattr(sampler, "replacement", False):
        return False
    samples = loader_length(sampler) or (loader_length(loader) or 0) * batch
    return samples * ranks >= 0.9 * (loader_length(loader.dataset) or math.inf)


def _size(sample: Any) -> int:
    if isinstance(sample, Mapping):
        sample = list(sample.values())
    if isinstance(sample, (list, tuple)):
        is_flat = sample and type(sample[0]) in (int, float) and type(sample[-1]) in (int, float)
        return len(sample) if is_flat else sum(map(_size, sample))
    return len(sample) if isinstance(sample, str) else math.prod(getattr(sample, "shape", ()))


def sample_sizes(loader: DataLoader[Any], seconds: float) -> tuple[dict[int, int], bool]:
    """Return the sizes of as many samples as can be read in time, and whether no larger remains."""

    def read() -> tuple[dict[int, int], bool]:
        sizes: dict[int, int] = {}
        until = time.monotonic() + seconds
        with contextlib.suppress(Exception):  # the answer then says that it is incomplete
            length = len(loader.dataset)  # type: ignore[arg-type]
            for index in random.sample(range(length), min(length, MAX_SIZED)):
                sizes[index] = _size(loader.dataset[index])
                is_late = time.monotonic() > until
                # A small data set is read to its end, which costs little more.
                has_enough = len(sizes) == EQUAL_AFTER and length > 2 * EQUAL_AFTER
                if (is_late or has_enough) and len(set(sizes.values())) == 1:
                    return sizes, True
                if is_late:
                    break
            return sizes, len(sizes) == length
        return sizes, False

    if isinstance(loader.dataset, IterableDataset) or open_handle(loader):
        return {}, False
    return in_a_fork(read, None) or ({}, False)


def max_batch_growth(loader: DataLoader[Any]) -> float:
    """Estimate how many times as long as the loader's shortest batch its longest may be."""
    by_index, is_complete = sample_sizes(loader, SIZING_SECONDS)
    sizes = list(by_index.values())
    batch = batch_size_of(loader) or 1
    widths = [max(sizes[n : n + batch]) for n in range(0, len(sizes) - batch + 1, batch)]
    growth = max(sizes) / max(1, min(widths)) if widths else 1.0
    return growth if is_complete else growth * UNSEEN_GROWTH
