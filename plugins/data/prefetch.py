"""Load the next batch, and copy it to the GPU, during the current batch's backward pass.

That pass runs little Python and uses no random numbers. So a background thread has the interpreter
to itself, gets the random numbers that the script would have got next, and never runs at the same
time as the script's own code.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from perfadvisor import Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit.datasets import open_handle, watch

from .dataset_writes import line_that_changes

_CHECKPOINTING_REASON = (
    "gradient checkpointing resets the CPU's random state during the backward pass"
)


@dataclass
class _Reader:
    #: A weak reference to the loader iterator that gave the latest batch.
    iterator: Callable[[], Any] = lambda: None
    #: Whether the script is fetching a batch right now.
    is_fetching: bool = False
    batches: int = 0
    stream: Any = None
    why_not: str | None = None
    #: Returns the name of what has changed in the data set since the last read, or None.
    changed: Callable[[], str | None] = lambda: None
    holders: list[tuple[str, Any]] = field(default_factory=list)


_readers: weakref.WeakKeyDictionary[Training, _Reader] = weakref.WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="prefetch",
        summary="load and copy the next batch while this one runs",
        aliases=("prefetcher", "read_ahead"),
        after=("workers", "pin_memory", "batch_augment"),
        changes="nothing",
        hurts="It holds one more batch in memory. It gains only with a spare core, or with a "
        "loader that waits for a disk.",
        edit="fetch the next batch in a thread; on a GPU, copy it with non_blocking=True on a "
        "torch.cuda.Stream of its own",
        saves={"data": 0.5},
        order=57,
        default_for=("script",),
    )


def _reader_of(training: Training) -> _Reader:
    return _readers.setdefault(training, _Reader())


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    def on_checkpoint() -> Any:
        if not all(loader.num_workers for loader in training.loaders):
            _reader_of(training).why_not = _CHECKPOINTING_REASON
        return contextlib.nullcontext()

    restore = toolkit.around_checkpoints(on_checkpoint, bypass=False)
    try:
        yield
    finally:
        restore()
    if name := next(filter(None, map(open_handle, training.loaders)), None):
        reader = _reader_of(training)
        reader.why_not = f"{name} is open, and may not be safe to use from another thread"


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in workload reads ahead in its loader's workers"
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    has_workers = training.loaders and all(loader.num_workers for loader in training.loaders)
    if has_workers and training.device.type == "cpu":
        return "the loader's workers read ahead already, and on a CPU nothing is copied"
    return _reader_of(training).why_not


def _note_iterator(iterator: Any) -> None:
    for reader in _readers.values():
        if reader.is_fetching:
            reader.iterator = weakref.ref(iterator)


def _identity(tensor: Tensor) -> object:
    """Return a value that changes if the script writes to the tensor, reshapes or replaces it."""
    return toolkit.count_writes(tensor), tensor.data_ptr(), tensor.shape, tensor.requires_grad


def _use_copy(
    ahead: list[Tensor], identity: object, tensor: Tensor, copy: Any, *args: Any, **kwargs: Any
) -> Any:
    """Handle `.to` or `.cuda` for a batch's tensor, with the prefetched copy if that still fits.

    The copy is used only once, because each call would normally make a new one.
    """
    # The same call on an empty tensor shows which device the script asks for.
    device = copy(tensor.new_empty([0] * tensor.dim()), *args, **kwargs).device
    is_ready = ahead and device == ahead[0].device and _identity(tensor) == identity
    return copy(ahead.pop() if is_ready else tensor, *args, **kwargs)


def _read(
    read: Callable[[], Any], reader: _Reader, device: torch.device
) -> tuple[Any, list[Tensor]]:
    """Read a batch in the background thread. Return it with its tensors' copies on the GPU."""
    if device.type != "cuda":
        return read(), []
    torch.cuda.set_device(device)
    batch, copies = read(), []
    reader.stream = reader.stream or torch.cuda.Stream(device)
    with torch.cuda.stream(reader.stream):
        for leaf in toolkit.tree_leaves(dict(batch) if hasattr(batch, "keys") else batch):
            if type(leaf) is Tensor and leaf.is_cpu and leaf.layout == torch.strided:
                copies.append(leaf.pin_memory().to(device, non_blocking=True))
                toolkit.on_copy(leaf, partial(_use_copy, copies[-1:], _identity(leaf)))
    return batch, copies


def _take(future: Any, reader: _Reader) -> Any:
    batch, copies = future.result()
    if copies:
        torch.cuda.current_stream(copies[0].device).wait_stream(reader.stream)
    # Without this, the copying stream could reuse the memory too soon.
    for copy in copies:
        copy.record_stream(torch.cuda.current_stream(copy.device))
    reader.batches += 1
    return batch


@contextlib.contextmanager
def _fetching(training: Training, reader: _Reader) -> Iterator[None]:
    if name := reader.changed():
        training.step_aside("prefetch", f"the script changed {name} after a batch was read ahead")
    reader.is_fetching, reader.changed = True, lambda: None
    try:
        yield
    finally:
        reader.is_fetching = False


@contextlib.contextmanager
def _reading_ahead(training: Training, reader: _Reader, iterator: Any, read: Any) -> Iterator[None]:
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(_read, read, reader, training.device)
        yield
    toolkit.set_next_batch(iterator, partial(_take, future, reader))
    if training.is_real_run and future.exception() is None:  # at an epoch's end, the read raises
        # The check after each batch skips large arrays, so the source is searched for writes to
        # them.
        loader = training.loaders[-1]
        if not reader.holders and (
            line := line_that_changes(loader, within_an_epoch=True, only_arrays=True)
        ):
            training.step_aside("prefetch", f"{line} changes the data set within an epoch")
        reader.changed = watch(loader, reader.holders)


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> Any:
    reader = _reader_of(training)
    if training.host != "script" or reader.why_not or "prefetch" in training.stepped_aside:
        return None
    if name == "data":
        toolkit.allow_reading_ahead(_note_iterator)
        return _fetching(training, reader)
    iterator = reader.iterator() if name == "backward" else None
    if iterator is not None and (read := toolkit.next_batch_reader(iterator)):
        return _reading_ahead(training, reader, iterator, read)
    return None


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], object]:
    def forget() -> None:
        _readers[training] = _Reader(
            why_not=_reader_of(training).why_not, stream=_reader_of(training).stream
        )

    return forget


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(_reader_of(training).batches)
