"""A store of serialised samples in memory that a loader's forked workers share."""

from __future__ import annotations

import io
import mmap
import multiprocessing
import pickle
from typing import Any

import torch
from torch import Tensor

_NUMBER_BYTES = 8


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], kind: Any = Tensor) -> Any:
    tensor = torch.frombuffer(data, dtype=dtype).view(shape)
    return tensor if kind is Tensor else tensor.as_subclass(kind)


class _Pickler(pickle.Pickler):
    """Writes a tensor as its plain bytes, which is several times faster than torch's own way."""

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor):
            return NotImplemented
        if not obj.is_cpu or obj.requires_grad:
            raise pickle.PicklingError("it is on a GPU, or has gradients")
        is_plain = type(obj) is Tensor or type(obj).__module__.startswith("torchvision.")
        if not is_plain or vars(obj) or obj.layout != torch.strided or not obj.numel():
            return NotImplemented
        data = bytearray(obj.numel() * obj.element_size())
        _tensor(data, obj.dtype, obj.shape).copy_(obj)
        return _tensor, (data, obj.dtype, tuple(obj.shape), type(obj))


def serialised(value: Any) -> bytes:
    """Return the value's bytes. Equal values give equal bytes."""
    pickler = _Pickler(output := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # a memo would record which parts are the same object
    pickler.dump(value)
    return output.getvalue()


class SampleStore:
    """Holds up to `capacity` bytes for `count` samples. Memory is taken only as it fills."""

    def __init__(self, count: int, capacity: int) -> None:
        self._data = mmap.mmap(-1, capacity)
        table = memoryview(mmap.mmap(-1, _NUMBER_BYTES * (2 * count + 3))).cast("q")
        self._counters, self._starts, self._ends = table[:3], table[3::2], table[4::2]
        self._lock = multiprocessing.get_context("fork").Lock()

    @property
    def used_bytes(self) -> int:
        return self._counters[0]

    @property
    def has_hits(self) -> bool:
        return bool(self._counters[1])

    @property
    def is_closed(self) -> bool:
        return bool(self._counters[2])

    @property
    def is_complete(self) -> bool:
        return not self.is_closed and all(self._ends)

    def close(self) -> None:
        """Stop every process from using the store."""
        self._counters[2] = 1

    def get(self, index: int) -> bytes | None:
        if not (end := self._ends[index]):
            return None
        self._counters[1] = 1
        return self._data[self._starts[index] : end]

    def put(self, index: int, content: bytes) -> None:
        """Store a sample, if there is room."""
        # The wait is short, since a worker may be killed while it holds the lock.
        if not self._lock.acquire(timeout=0.01):
            return
        start = self._counters[0]
        if start + len(content) <= len(self._data) and not self._ends[index]:
            end = self._counters[0] = start + len(content)
            self._data[start:end] = content
            self._starts[index], self._ends[index] = start, end  # the end makes it visible
        self._lock.release()
