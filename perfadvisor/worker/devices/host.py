"""The device interface, as the CPU implements it."""

from __future__ import annotations

import contextlib
import ctypes
import time
from pathlib import Path
from typing import Any

import torch

from perfadvisor.protocol import Gpu
from perfadvisor.worker import process

#: An event of the allocator: an address, its size or 0 once it is freed, and the Python stack as
#: (file, line, function), innermost first.
AllocatorEvent = tuple[int, int, list[tuple[str, int, str]]]


class Device:
    """The CPU. Its work is done when a call returns, and its memory is the resident memory."""

    is_gpu = False
    #: What the other worker of a benchmark holds of a GPU. The real run would have it too.
    held_by_partner = 0

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def synchronize(self) -> None:
        """Wait until all queued work is done."""

    def record_event(self) -> Any:
        """Mark the end of the work queued so far, without waiting. None if that is impossible."""
        return time.perf_counter()

    def seconds_between(self, first: Any, second: Any) -> float:
        """Return the time between two events. The device must have been synchronised since."""
        return float(second - first)

    def capability(self) -> tuple[int, int]:
        """Return the CUDA compute capability, or (0, 0) for a CPU."""
        return 0, 0

    def has_bf16(self) -> bool:
        return True

    def describe(self) -> Gpu | None:
        return None

    def used_bytes(self) -> int:
        return process.resident_bytes() + process.untouched_library_bytes()

    def peak_bytes(self) -> int:
        """Return the most that `used_bytes` has been since `reset_peak`."""
        return process.peak_resident_bytes()

    def peak_reserved_bytes(self) -> int | None:
        """Return the most that a caching allocator has taken from the device, used or not."""
        return None

    def free_bytes(self, ranks: int = 1) -> int:
        """Return how much more one of this many ranks can allocate."""
        return min(process.free_host_bytes() // ranks, process.bytes_below_ulimit())

    def reset_peak(self) -> None:
        if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
            malloc_trim(0)
        # Some sandboxed kernels lack this file. The peak then stays an upper bound.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def pooled_bytes(self) -> int:
        """Return the memory that is not in use, but that only a CUDA graph can use."""
        return 0

    def start_history(self) -> list[AllocatorEvent] | None:
        """Start recording allocations, and return the current ones. None if it cannot record."""
        return None

    def take_history(self) -> list[AllocatorEvent]:
        """Return the events since the last call, or since `start_history`."""
        return []
