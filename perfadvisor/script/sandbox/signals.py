"""Keeps a script from signalling any process that is older than it, such as the user's real run.

A seccomp filter answers "no such process" for those processes. It needs no privileges and no
namespace, and it also applies to whatever the script starts, such as `kill` and `pkill`.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import struct
from pathlib import Path

from . import system

#: For each architecture: its audit number, the number of seccomp(), and the numbers of the system
#: calls whose first argument is a pid. Those are kill, tkill, tgkill, rt_sigqueueinfo,
#: rt_tgsigqueueinfo and pidfd_open.
_MACHINES = {
    "x86_64": (0xC000003E, 317, (62, 200, 234, 129, 297, 434)),
    "aarch64": (0xC00000B7, 277, (129, 130, 131, 138, 240, 434)),
}
_LOAD, _NEGATE, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x84, 0x15, 0x35, 0x06
_CALL, _MACHINE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _NO_SUCH_PROCESS = 0x7FFF0000, 0x50000 | errno.ESRCH
#: Without `_KEEP_SPECULATION`, older kernels slow a filtered process with Spectre mitigations.
_SET_FILTER, _KEEP_SPECULATION = 1, 4
_MAX_PIDS_PER_FILTER = 2000


def _other_processes() -> list[int]:
    """Return the processes and groups that this process could signal, except its own."""
    pids: set[int] = {1}  # this also blocks -1, which means every process
    for name in (path.name for path in Path("/proc").iterdir() if path.name.isdecimal()):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(int(name), 0)
            if group := os.getpgid(int(name)):  # kernel threads have no group
                pids |= {int(name), group}
            elif Path("/proc", name, "exe").exists():  # its group is outside this container
                pids.add(int(name))
    return sorted(pids - {os.getpid(), os.getpgrp()})


def _filter(machine: int, calls: tuple[int, ...], processes: list[int]) -> bytes:
    """Return a BPF program that refuses these system calls when they target these processes."""
    allow, refuse = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NO_SUCH_PROCESS)
    code = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, machine), allow, (_LOAD, 0, 0, _CALL)]
    code += [(_IF_EQUAL, len(calls) - index, 0, call) for index, call in enumerate(calls)]
    # A negative number is a process group.
    code += [allow, (_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_AT_LEAST, 0, 1, 2**31), (_NEGATE, 0, 0, 0)]
    for process in processes:
        code += [(_IF_EQUAL, 0, 1, process), refuse]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in (*code, allow))


def block_signals_to_others() -> None:
    if os.uname().machine not in _MACHINES:
        return
    machine, seccomp, calls = _MACHINES[os.uname().machine]
    others = _other_processes()
    system.set_no_new_privileges()
    for start in range(0, len(others), _MAX_PIDS_PER_FILTER):
        code = _filter(machine, calls, others[start : start + _MAX_PIDS_PER_FILTER])
        buffer = ctypes.create_string_buffer(code)
        program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
        try:
            system.call("seccomp", "syscall", seccomp, _SET_FILTER, _KEEP_SPECULATION, program)
        except OSError:  # gVisor does not know the flag
            system.call("seccomp", "syscall", seccomp, _SET_FILTER, 0, program)
