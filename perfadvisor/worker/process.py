"""Process-level helpers for a worker: its instructions, children, cores, memory and exit."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import multiprocessing
import os
import re
import resource
import shutil
import signal
import socket
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from perfadvisor.protocol import (
    FOLDER_VARIABLE,
    INSTRUCTIONS_FILE,
    STACKS_FILE,
    STACKS_SIGNAL,
    Instructions,
    decode,
)

#: This repeats `sandbox/plan.py`, because neither module can import the other.
IN_MEMORY_VARIABLE = "PERFADVISOR_WRITES_TO_MEMORY"
_PR_SET_PDEATHSIG = 1
#: Maps each glibc variable to its option number for `mallopt`, and its value in bytes.
PINNED_ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**31 - 1),
    "MALLOC_TOP_PAD_": (-2, 2**26),
    "MALLOC_MMAP_THRESHOLD_": (-3, 2**25),
}
_PACKAGE = Path(__file__).resolve().parents[1]
#: The folders of perfadvisor's own code, both in a checkout and when installed.
OUR_FOLDERS = (
    f"{_PACKAGE}/",
    *(f"{_PACKAGE.with_name(name)}/" for name in ("plugins", "integrations")),
    *(f"{_PACKAGE}_{name}/" for name in ("plugins", "integrations")),
)
_LIBRARY_FOLDERS = (f"{sysconfig.get_path('stdlib')}/", *OUR_FOLDERS)
#: Matches the file names that IPython gives to cells, which are not real files.
_CELL = re.compile(r"/ipykernel_\d+/|ipython-input-")


def own_folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


def read_instructions() -> Instructions:
    return decode((own_folder() / INSTRUCTIONS_FILE).read_bytes(), Instructions)


def pin_allocator() -> None:
    """Fix glibc's malloc thresholds, to make timings repeatable.

    Without this, identical processes take 250 to 3,300 page faults a step, and differ by 18%.
    """
    set_option = getattr(ctypes.CDLL(None), "mallopt", None)
    for name, (option, value) in PINNED_ALLOCATOR.items():
        if set_option and set_option(option, value):
            os.environ[name] = str(value)  # for the processes that this one starts


def profiler_attached() -> bool:
    return "NVTX_INJECTION64_PATH" in os.environ


def die_with_parent(*_: object) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def show_stacks_when_asked() -> None:
    """Dump the stack on `STACKS_SIGNAL`, so that a hang can be traced to its line."""
    file = os.open(own_folder() / STACKS_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(STACKS_SIGNAL, file, all_threads=False)


def free_port(address: str = "") -> int:
    with socket.socket() as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])


def signal_children(number: signal.Signals) -> None:
    for child in multiprocessing.active_children():
        with contextlib.suppress(ProcessLookupError):
            if child.pid:
                os.kill(child.pid, number)


def move_to_core(number: int) -> None:
    """Move this thread to the core with that index among its allowed ones, without pinning it."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[number % len(cores)]])
    os.sched_setaffinity(0, cores)


def _proc_bytes(file: str, field: bytes) -> int:
    match = re.search(field + rb":\s*(\d+) kB", Path("/proc", file).read_bytes())
    return int(match[1]) * 1024 if match else 0


def has_signal(pid: int, mask: bytes, number: int) -> bool:
    """Whether a signal is in a mask of /proc/PID/status, such as `SigCgt` for caught signals."""
    bits = Path(f"/proc/{pid}/status").read_bytes().partition(mask + b":")[2].split()[0]
    return bool(int(bits, 16) >> (number - 1) & 1)


@functools.cache
def machine_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


@functools.cache
def library_bytes() -> int:
    """Return the resident size of mapped files, as of the first call.

    A fork server calls this before it forks, because its forks do not inherit the pages that its
    imports touched.
    """
    return _proc_bytes("self/status", b"RssFile")


def peak_resident_bytes() -> int:
    # getrusage would be wrong here, since it inherits the peak of the parent process.
    return _proc_bytes("self/status", b"VmHWM") + untouched_library_bytes()


def untouched_library_bytes() -> int:
    """Return what a cold start has resident of its libraries, and a forked worker has not."""
    return max(0, library_bytes() - _proc_bytes("self/status", b"RssFile"))


def resident_bytes() -> int:
    return _proc_bytes("self/status", b"VmRSS")


def bytes_below_ulimit() -> int:
    """Return how much more this process may allocate under `ulimit -d` and `ulimit -v`."""
    limits = {b"VmData": resource.RLIMIT_DATA, b"VmSize": resource.RLIMIT_AS}
    soft = {field: resource.getrlimit(kind)[0] for field, kind in limits.items()}
    room = (size - _proc_bytes("self/status", field) for field, size in soft.items() if size >= 0)
    return min(room, default=2**62)


def loader_worker_bytes() -> int:
    """Return the memory that this process's children have beyond what they share with it."""
    held = 0
    for child in multiprocessing.active_children():
        with contextlib.suppress(OSError):  # the child may have just exited
            held += _proc_bytes(f"{child.pid}/smaps_rollup", b"Private_Dirty")
    return held


def indirect_memory_bytes() -> int:
    """Return the memory of this process's loader workers, plus the files it wrote to memory."""
    held = loader_worker_bytes()
    with contextlib.suppress(KeyError, OSError):  # the variable is unset if writes go to disk
        held += shutil.disk_usage(os.environ[IN_MEMORY_VARIABLE]).used
    return held


def local_ranks(ranks: int) -> int:
    """Return how many of the run's ranks are on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", ranks))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for folder in control_groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # Only one cgroup version's files exist. A quota of "max" or -1 means no limit.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                cores = min(cores, quota // period) if quota > 0 else cores
    return max(1, cores)


def free_host_bytes() -> int:
    free = _proc_bytes("meminfo", b"MemAvailable")
    # A container or a Slurm job has its own limit, at any level of its control group.
    for folder in control_groups("memory"):
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            # Only one cgroup version's files exist, and a limit of "max" means none.
            with contextlib.suppress(OSError, ValueError, KeyError):
                lines = (folder / "memory.stat").read_text().splitlines()
                taken = int(dict(map(str.split, lines))[used])
                free = min(free, int((folder / limit).read_text()) - taken)
    return free


def control_groups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """Yield the folders of this process's control group and its ancestors, in cgroup v1 or v2."""
    with contextlib.suppress(OSError):  # without control groups there are no limits to find
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for level in (Path(group), *Path(group).parents):
                    yield root / "sys/fs/cgroup" / controllers / level.relative_to("/")


@functools.cache
def is_user_file(filename: str) -> bool:
    """Return whether a file is the user's own code, not Python's, a library's or perfadvisor's."""
    return bool(_CELL.search(filename)) or not (
        not filename
        or filename.startswith("<")
        or "-packages/" in filename + os.path.realpath(filename)
        or not Path(filename).exists()  # generated code, or a compiled extension's source
        or filename.startswith(_LIBRARY_FOLDERS)
        or os.path.realpath(filename).startswith(_LIBRARY_FOLDERS)
    )


def leave(gently: bool = True) -> NoReturn:
    """End this process now.

    With `gently`, exit handlers run if a profiler is attached, since it saves its last events
    there.
    """
    if gently and profiler_attached():
        sys.exit(0)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # the script may have closed or replaced the stream
            stream.flush()
    os._exit(0)
