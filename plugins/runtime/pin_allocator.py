"""Make glibc keep the memory that a step frees, so that the next step has fewer page faults."""

from __future__ import annotations

import ctypes
import os
import platform

from perfadvisor import Optimization, hookimpl

#: For each of glibc's environment variables: the matching `mallopt` option, and its value in bytes.
_OPTIONS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**31 - 1),
    "MALLOC_TOP_PAD_": (-2, 2**26),
    "MALLOC_MMAP_THRESHOLD_": (-3, 2**25),
}
_accepted: list[bool] = []


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="pin_allocator",
        summary="keep freed host memory for the next step, which saves page faults",
        changes="nothing",
        hurts="The process holds on to its peak amount of host memory until it exits.",
        edit="export " + " ".join(f"{name}={value}" for name, (_, value) in _OPTIONS.items()),
        saves={"forward": 0.1, "backward": 0.1, "optimizer": 0.1, "page_faults": 0.9},
        order=3,
        default_for=(),
    )


@hookimpl
def perfadvisor_unavailable() -> str | None:
    return None if platform.libc_ver()[0] == "glibc" else "it needs glibc's allocator"


@hookimpl
def perfadvisor_setup() -> None:
    if not perfadvisor_unavailable():
        _accepted[:] = [bool(ctypes.CDLL(None).mallopt(*option)) for option in _OPTIONS.values()]


@hookimpl
def perfadvisor_in_effect() -> bool:
    return "MALLOC_TRIM_THRESHOLD_" in os.environ or (bool(_accepted) and all(_accepted))
