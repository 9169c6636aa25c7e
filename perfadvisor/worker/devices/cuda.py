"""The device interface for a CUDA GPU."""

from __future__ import annotations

import functools
from typing import Any

import torch

from perfadvisor.protocol import Gpu
from perfadvisor.worker import torch_compat
from perfadvisor.worker.devices.host import AllocatorEvent, Device


def _stack(entry: dict[str, Any]) -> list[tuple[str, int, str]]:
    return [(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())]


def _has_own_allocator() -> bool:
    """Whether torch's own allocator is in use. cudaMallocAsync gives no snapshots."""
    return torch.cuda.get_allocator_backend() == "native"


class CudaDevice(Device):
    """A GPU. Its work is queued, and its memory is what torch's allocator has handed out."""

    is_gpu = True

    @functools.cached_property
    def _index(self) -> int:
        return torch.cuda.current_device() if self.place.index is None else self.place.index

    def synchronize(self) -> None:
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(self.place)

    def record_event(self) -> Any:
        if torch.cuda.is_current_stream_capturing():  # a CUDA graph would swallow the event
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.place))
        return event

    def seconds_between(self, first: Any, second: Any) -> float:
        return float(first.elapsed_time(second)) / 1000

    def capability(self) -> tuple[int, int]:
        return torch.cuda.get_device_capability(self.place)

    def has_bf16(self) -> bool:
        return bool(torch.version.hip) or self.capability() >= (8, 0)

    def describe(self) -> Gpu:
        return Gpu(
            name=torch.cuda.get_device_name(self.place),
            uuid=torch_compat.gpu_uuid(self.place),
            cudnn=torch.backends.cudnn.version(),
            free_bytes=torch.cuda.mem_get_info(self._index)[0],
            reserved_bytes=self.peak_reserved_bytes(),
        )

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.place)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.place)

    def peak_reserved_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self.place)

    def free_bytes(self, ranks: int = 1) -> int:
        unused = torch.cuda.memory_reserved(self.place) - self.used_bytes()
        return torch.cuda.mem_get_info(self._index)[0] + unused + self.held_by_partner

    def reset_peak(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.place)

    def pooled_bytes(self) -> int:
        segments = torch.cuda.memory_snapshot() if _has_own_allocator() else []
        return sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in segments
            if segment["device"] == self._index and any(segment["segment_pool_id"])
        )

    def start_history(self) -> list[AllocatorEvent] | None:
        if not _has_own_allocator():
            return None
        events = []
        for segment in torch_compat.take_memory_snapshot()["segments"]:
            address = segment["address"]
            for block in segment["blocks"] if segment["device"] == self._index else ():
                if block["state"] == "active_allocated":
                    events.append((address, block["size"], _stack(block)))
                address += block["size"]
        return events

    def take_history(self) -> list[AllocatorEvent]:
        entries = torch_compat.take_memory_snapshot()["device_traces"][self._index]
        return [
            (entry["addr"], entry["size"], _stack(entry))
            if entry["action"] == "alloc"
            else (entry["addr"], 0, [])
            for entry in entries
            if entry["action"] in ("alloc", "free_requested")
        ]
