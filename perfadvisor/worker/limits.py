"""Measures a step's FLOPs and the device's matrix multiplication rate, which bounds its speed."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator

import torch

from perfadvisor.hooks import Training

_MATRIX_SIZES = {"cpu": (512, 1024, 2048), "cuda": (4096, 8192, 16384)}
_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_REPEATS = 5
#: Larger sizes are skipped after one this slow: a CPU that emulates 16 bits would need minutes.
_SLOW_SECONDS = 0.15


def count_flops() -> Generator[None, None, int]:
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        yield
    return int(counter.get_total_flops())


def _best_seconds(square: torch.Tensor, synchronize: Callable[[], None]) -> float:
    product = torch.empty_like(square)
    times: list[float] = []
    while len(times) < _REPEATS and sum(times[1:]) < 2 * _SLOW_SECONDS:
        synchronize()
        began = time.perf_counter()
        torch.mm(square, square.T, out=product)
        synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def matmul_rate(training: Training, precision: str, synchronize: Callable[[], None]) -> float:
    """Return the best FLOP/s over several matrix sizes.

    This changes global settings, so it must be a worker's last job.
    """
    device, rate = training.device, 0.0
    torch.set_num_threads(training.cores)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    for size in _MATRIX_SIZES[device.type]:
        try:
            square = torch.randn(size, size, device=device, dtype=_TYPES.get(precision))
            with torch.autocast(device.type, enabled=False):
                seconds = _best_seconds(square, synchronize)
        except torch.cuda.OutOfMemoryError:
            break
        rate = max(rate, 2 * size**3 / seconds)
        if seconds > _SLOW_SECONDS:
            break
    return rate
