"""NVTX ranges, in the default domain so that `--nvtx-capture=PROFILE` finds them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

# With a profiler attached, nvtx caches every name forever, at about 400 bytes each.
_STEPS_BETWEEN_CACHE_CLEARS = 1000


def _nothing(*_: Any) -> None:
    return None


def _backend() -> tuple[Callable[[str], Any], Callable[[], Any], Callable[[], Any]]:
    """Return the functions that push a range, pop a range, and clear the cache of names."""
    try:
        import nvtx
    except ImportError:  # a script's own environment may have only torch
        if torch.version.cuda is None:
            return _nothing, _nothing, _nothing
        return torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop, _nothing
    register = getattr(getattr(nvtx, "Domain", None), "get_registered_string", None)
    return nvtx.push_range, nvtx.pop_range, getattr(register, "cache_clear", _nothing)


class Ranges:
    """The nested ranges: `stack NAME` > `PROFILE` > `epoch N` > `iteration N` > the phases."""

    def __init__(self, synchronize: Callable[[], None] | None = None) -> None:
        self._push, self._pop, self._forget_names = _backend()
        #: If set, this is called at both ends of each range, so that the range covers its kernels.
        self.synchronize = synchronize
        self._epoch: int | None = None
        self.steps = 0

    def push(self, name: str) -> None:
        if self.synchronize:
            self.synchronize()
        self._push(name)

    def pop(self) -> None:
        if self.synchronize:
            self.synchronize()
        self._pop()

    def push_iteration(self, epoch: int, iteration: int) -> None:
        if epoch != self._epoch:
            self._leave_epoch()
            self.push(f"epoch {epoch}")
            self._epoch = epoch
        self.steps += 1
        if self.steps % _STEPS_BETWEEN_CACHE_CLEARS == 0:
            self._forget_names()
        self.push(f"iteration {iteration}")

    def _leave_epoch(self) -> None:
        if self._epoch is not None:
            self.pop()
            self._epoch = None

    @contextlib.contextmanager
    def shown_to_profiler(self) -> Iterator[None]:
        """Also report each range to torch's profiler, which does not see NVTX."""
        self._leave_epoch()
        push, pop = self._push, self._pop
        opened: list[Any] = []

        def push_both(name: str) -> None:
            push(name)
            opened.append(torch.profiler.record_function(name).__enter__())

        def pop_both() -> None:
            opened.pop().__exit__(None, None, None)
            pop()

        self._push, self._pop = push_both, pop_both
        try:
            yield
            self._leave_epoch()
        finally:
            self._push, self._pop = push, pop

    @contextlib.contextmanager
    def around_steps(self, name: str) -> Iterator[None]:
        """Open a range around whole steps. The epoch's range is cut at both ends to fit inside."""
        self._leave_epoch()
        self.push(name)
        yield
        self._leave_epoch()
        self.pop()


@contextlib.contextmanager
def operator_ranges(synchronize: Callable[[], None]) -> Iterator[None]:
    """Have torch emit an NVTX range around each operator."""
    # emit_nvtx synchronises CUDA at both ends, which raises where there is no GPU.
    emitter = torch.autograd.profiler.emit_nvtx()
    synchronize()
    with mock.patch.object(torch.cuda, "synchronize"):
        emitter.__enter__()
    yield
    synchronize()
    with mock.patch.object(torch.cuda, "synchronize"):
        emitter.__exit__(None, None, None)
