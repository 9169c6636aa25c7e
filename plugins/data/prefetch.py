"""Load the next batch, and copy it to the GPU, during this one's backward pass.

That pass runs little Python and draws no random numbers. So a thread has the interpreter to itself,
draws what the script would have drawn next, and never runs beside the script's own code.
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

_CHECKPOINTS = "a checkpoint sets the CPU's random numbers back during the backward pass"


@dataclass
class _Reader:
    #: That of the latest batch, and whether one is being taken now.
    iterator: Callable[[], Any] = lambda: None
    is_taking: bool = False
    batches: int = 0
    stream: Any = None
    why_not: str | None = None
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
        hurts="it holds one more batch, and needs a spare core or a loader that waits for a disk",
        edit="fetch the next batch in a thread; on a GPU, copy it with non_blocking=True on a "
        "torch.cuda.Stream of its own",
        saves={"data": 0.5},
        order=57,
        default_for=("script",),
    )


def _of(training: Training) -> _Reader:
    return _readers.setdefault(training, _Reader())


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    def note() -> Any:
        if not all(loader.num_workers for loader in training.loaders):
            _of(training).why_not = _CHECKPOINTS
        return contextlib.nullcontext()

    put_back = toolkit.around_checkpoints(note, bypass=False)
    try:
        yield
    finally:
        put_back()
    if name := next(filter(None, map(open_handle, training.loaders)), None):
        _of(training).why_not = f"{name} is open, and may belong to the script's own thread"


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script":
        return "the built-in workload reads ahead in its loader's workers"
    if training.models and not training.loaders:
        return "the script uses no DataLoader"
    has_workers = training.loaders and all(loader.num_workers for loader in training.loaders)
    if has_workers and training.device.type == "cpu":
        return "the loader's workers read ahead already, and on a CPU nothing is copied"
    return _of(training).why_not


def _note_iterator(iterator: Any) -> None:
    for reader in _readers.values():
        if reader.is_taking:
            reader.iterator = weakref.ref(iterator)


def copied_ahead(
    tensor: Tensor, ahead: list[Tensor], writes: int, method: str, *args: Any, **kwargs: Any
) -> Any:
    """In place of a batch's `.to` and `.cuda`. The copy is given out once, as each would be."""
    # An empty tensor shows where the script wants it.
    place = getattr(tensor.new_empty([0] * tensor.dim()), method)(*args, **kwargs).device
    is_ready = ahead and place == ahead[0].device and toolkit.count_writes(tensor) == writes
    return getattr(ahead.pop() if is_ready else tensor, method)(*args, **kwargs)


def _read(
    read: Callable[[], Any], reader: _Reader, device: torch.device
) -> tuple[Any, list[Tensor]]:
    if device.type != "cuda":
        return read(), []
    torch.cuda.set_device(device)
    batch, copies = read(), []
    reader.stream = reader.stream or torch.cuda.Stream(device)
    with torch.cuda.stream(reader.stream):
        for each in toolkit.tree_leaves(dict(batch) if hasattr(batch, "keys") else batch):
            if type(each) is Tensor and each.is_cpu and each.layout == torch.strided:
                copies.append(each.pin_memory().to(device, non_blocking=True))
                # Through an alias: a reference to itself would keep it until a collection.
                known = each.detach(), copies[-1:], toolkit.count_writes(each)
                vars(each).update({m: partial(copied_ahead, *known, m) for m in ("to", "cuda")})
    return batch, copies


def _take(future: Any, reader: _Reader) -> Any:
    batch, copies = future.result()
    if copies:
        torch.cuda.current_stream().wait_stream(reader.stream)
    for each in copies:  # or the copying stream could use its memory again too soon
        each.record_stream(torch.cuda.current_stream())
    reader.batches += 1
    return batch


@contextlib.contextmanager
def _taking(training: Training, reader: _Reader) -> Iterator[None]:
    if name := reader.changed():
        training.step_aside("prefetch", f"the script changed {name} after a batch was read ahead")
    reader.is_taking, reader.changed = True, lambda: None
    try:
        yield
    finally:
        reader.is_taking = False


@contextlib.contextmanager
def _reading_ahead(training: Training, reader: _Reader, iterator: Any, read: Any) -> Iterator[None]:
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(_read, read, reader, training.device)
        yield
    toolkit.give_next(iterator, partial(_take, future, reader))
    if training.is_real_run and future.exception() is None:  # not at an epoch's end
        # What is watched batch by batch leaves out large arrays.
        if not reader.holders and (line := line_that_changes(training.loaders[-1], True, True)):
            training.step_aside("prefetch", f"{line} changes the data set within an epoch")
        reader.changed = watch(training.loaders[-1], reader.holders)


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> Any:
    reader = _of(training)
    if training.host != "script" or reader.why_not or "prefetch" in training.stepped_aside:
        return None
    if name == "data":
        toolkit.allow_reading_ahead(_note_iterator)
        return _taking(training, reader)
    iterator = reader.iterator() if name == "backward" else None
    if iterator is not None and (read := toolkit.next_batch_of(iterator)):
        return _reading_ahead(training, reader, iterator, read)
    return None


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], object]:
    def forget() -> None:
        _readers[training] = _Reader(why_not=_of(training).why_not, stream=_of(training).stream)

    return forget


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(_of(training).batches)
