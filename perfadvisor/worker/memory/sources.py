"""Feeds a ledger: from a GPU allocator's own history, or by watching a CPU's operators."""

from __future__ import annotations

import functools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from perfadvisor.worker import torch_compat
from perfadvisor.worker.devices.host import AllocatorEvent, Device
from perfadvisor.worker.memory.ledger import Ledger
from perfadvisor.worker.process import is_user_file
from perfadvisor.worker.profiling.lines import is_followed
from perfadvisor.worker.profiling.messages import Frame

#: Smaller tensors are not followed. They are many, and their sum seldom matters.
MIN_BYTES = 2**12
#: A script that prepares its data with more operators than this is not slowed down any further.
_MAX_START_UP_OPERATORS = 100_000


@functools.cache
def _frame(file: str, line: int, function: str) -> Frame:
    return Frame(file, line, function, is_user_file(file))


def running_line(error: BaseException | None = None) -> Frame | None:
    """Return the innermost running line that is not torch's, Python's or perfadvisor's.

    An `error` that has unwound the stack still tells which line that was.
    """
    for left, line in reversed(list(traceback.walk_tb(error.__traceback__))) if error else ():
        if is_followed(left.f_code.co_filename):
            return _frame(left.f_code.co_filename, line, left.f_code.co_name)
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_followed(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and _frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def _storage(tensor: Tensor) -> Any:
    values = torch_compat.stored_values(tensor)
    is_plain = type(values) in (Tensor, torch.nn.Parameter) and values.layout == torch.strided
    return values.untyped_storage() if is_plain else None


class OperatorSource(torch_compat.DispatchMode):
    """Notes the storage of each operator's result on the CPU, until that storage is freed."""

    def __init__(self, ledger: Ledger, on_growth: Callable[[], None]) -> None:
        super().__init__()
        self._ledger, self._on_growth = ledger, on_growth
        self._is_on, self._operators = False, 0
        self._references: dict[int, Any] = {}
        #: This is called with an operator's error, while its inputs are still alive.
        self.on_error: Callable[[Exception], None] = lambda error: None
        os.register_at_fork(after_in_child=self.pause)

    def resume(self) -> None:
        if not self._is_on:
            self._is_on = True
            self.__enter__()

    def pause(self) -> None:
        """Stop noting new tensors. Those that are known are still followed until they are freed."""
        # Inside a mode of the script's own, this one cannot be taken off the stack.
        if self._is_on and torch_compat.innermost_dispatch_mode() is self:
            self._is_on = False
            self.__exit__(None, None, None)

    def update(self) -> None:
        self._ledger.settle()

    def keys_of(self, tensors: Iterable[Tensor]) -> list[int]:
        """Return the ledger's keys of these tensors, and add those that it has not seen."""
        return [key for tensor in tensors if (key := self._note(tensor, is_new=False))]

    def _note(self, tensor: Tensor, is_new: bool = True) -> int | None:
        if not tensor.is_cpu or (storage := _storage(tensor)) is None:
            return None
        key = id(storage)
        if key not in self._references and (size := storage.nbytes()) >= MIN_BYTES:
            self._references[key] = weakref.ref(storage, functools.partial(self._forget, key))
            description = f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"
            self._ledger.allocate(key, size, running_line() if is_new else None, description)
            if not is_new:
                self._ledger.label([key], "other")
            self._on_growth()
        return key

    def _forget(self, key: int, _: object) -> None:
        del self._references[key]
        self._ledger.free_soon(key)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(torch_compat.is_distributed_type, types)):
            return NotImplemented  # DTensor then dispatches again, on this rank's local shards
        try:
            result = op(*args, **kwargs or {})
        except Exception as error:
            self.on_error(error)
            raise
        self._operators += not self._ledger.phase
        if self._ledger.phase or self._operators < _MAX_START_UP_OPERATORS:
            for output in result if type(result) in (tuple, list) else (result,):
                if isinstance(output, Tensor):
                    self._note(output, is_new=not op.is_view or op is torch_compat.WRAP_ARRAY)
        return result


class HistorySource:
    """Reads the allocator's history, which also shows workspaces and compiled code's buffers."""

    def __init__(self, ledger: Ledger, device: Device, current: list[AllocatorEvent]) -> None:
        self._ledger, self._device = ledger, device
        self._replay(current)

    def _replay(self, events: list[AllocatorEvent]) -> None:
        for address, size, stack in events:
            self._ledger.free_soon(address)
            if size:
                lines = (_frame(*line) for line in stack if is_followed(line[0]))
                self._ledger.allocate(address, size, next(lines, None))
        self._ledger.settle()

    def resume(self) -> None:
        """Do nothing: the history costs too little to be paused."""

    pause = resume

    def update(self) -> None:
        self._replay(self._device.take_history())

    def keys_of(self, tensors: Iterable[Tensor]) -> list[int]:
        return [storage.data_ptr() for storage in map(_storage, tensors) if storage is not None]
