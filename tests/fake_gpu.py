"""A simulated GPU behind the device interface, with an asynchronous queue and a memory limit.

A script that imports this trains on CPU tensors, but perfadvisor takes its device for a GPU. The
script stands for its kernels with `launch`, and for its large tensors with `Buffer`. All workers of
one command share the memory. This shows nothing of real kernels, CUPTI, NCCL or graph pools.
"""

import contextlib
import os
import sys
import time
import traceback
from pathlib import Path

import torch

from perfadvisor.protocol import FOLDER_VARIABLE, Gpu
from perfadvisor.worker import devices

GIB = 2**30
TOTAL_BYTES = 10 * GIB


class State:
    busy_until = 0.0
    used = peak = 0
    history = None
    live = {}
    #: Plugins in tests change how long a kernel takes, and how large a step's buffer is.
    time_factor = memory_factor = 1.0


def launch(seconds):
    """Queue a kernel, and return at once."""
    State.busy_until = max(State.busy_until, time.perf_counter()) + seconds * State.time_factor


def _own_file():
    folder = os.environ.get(FOLDER_VARIABLE)
    return folder and Path(folder, "gpu-bytes")


def _used_by_others():
    total = 0
    for file in _own_file().parents[1].glob("*/gpu-bytes") if _own_file() else ():
        with contextlib.suppress(OSError, ValueError):  # that worker has just ended
            total += int(file.read_text()) if file != _own_file() else 0
    return total


class Buffer:
    def __init__(self, size):
        self.size, size = 0, int(size * State.memory_factor)
        if State.used + size > State.peak:  # like torch, it keeps what it has once taken
            if State.used + size + _used_by_others() > TOTAL_BYTES:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {size / GIB:.2f} GiB"
                )
            State.peak = State.used + size
            if _own_file():
                _own_file().write_text(str(State.peak))
        self.size = size
        State.used += size
        frames = traceback.walk_stack(sys._getframe(1))
        stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
        State.live[id(self)] = id(self), size, stack
        if State.history is not None:
            State.history.append(State.live[id(self)])

    def __del__(self):
        State.used -= self.size
        if State.live.pop(id(self), None) and State.history is not None:
            State.history.append((id(self), 0, []))


class FakeGpu(devices.Device):
    is_gpu = True

    def synchronize(self):
        time.sleep(max(0.0, State.busy_until - time.perf_counter()))

    def record_event(self):
        return max(State.busy_until, time.perf_counter())

    def seconds_between(self, first, second):
        if second > time.perf_counter():
            raise RuntimeError("CUDA error: device not ready")
        return second - first

    def capability(self):
        return 7, 0

    def describe(self):
        free = TOTAL_BYTES - _used_by_others() - State.peak
        return Gpu("a simulated GPU", "GPU-simulated", None, free, State.peak)

    def used_bytes(self):
        return State.used

    def peak_bytes(self):
        return State.peak

    def peak_reserved_bytes(self):
        return State.peak

    def free_bytes(self, ranks=1):
        return TOTAL_BYTES - _used_by_others() - State.used + self.held_by_partner

    def reset_peak(self):
        State.peak = State.used

    def start_history(self):
        State.history = []
        return list(State.live.values())

    def take_history(self):
        events, State.history = State.history, []
        return events


def install(patch=None):
    (patch.setitem if patch else dict.__setitem__)(devices.CLASSES, "cpu", FakeGpu)
    devices.device_of.cache_clear()
