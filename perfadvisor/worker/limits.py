"""How far a step is from what the device can do: its FLOPs, and the rate of matrix products."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator

import torch

from perfadvisor.hooks import Training

_SIDES = {"cpu": (512, 1024, 2048), "cuda": (4096, 8192, 16384)}
_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_REPEATS = 5
#: A CPU that emulates 16 bits would need minutes for the next size.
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
    """FLOP/s, the best of several sizes. It changes settings, so it is a worker's last job."""
    device, rate = training.device, 0.0
    torch.set_num_threads(training.cores)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    for side in _SIDES[device.type]:
        try:
            square = torch.randn(side, side, device=device, dtype=_TYPES.get(precision))
            with torch.autocast(device.type, enabled=False):
                seconds = _best_seconds(square, synchronize)
        except torch.cuda.OutOfMemoryError:
            break
        rate = max(rate, 2 * side**3 / seconds)
        if seconds > _SLOW_SECONDS:
            break
    return rate
