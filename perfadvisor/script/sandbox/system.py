"""Wraps the system calls that Python's standard library lacks."""

from __future__ import annotations

import ctypes
import os
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# The values are from the kernel's headers. These calls have the same number on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
NEW_MOUNTS, NEW_NETWORK, _NEW_USER = 0x20000, 0x40000000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_AT_FDCWD, _AT_RECURSIVE, _READ_ONLY, _CLONE, _EMPTY_PATH = -100, 0x8000, 1, 1, 4
_PR_SET_NO_NEW_PRIVS, _CAPABILITY_VERSION = 38, 0x20080522
#: Every access right except execute and read. The right to truncate needs Landlock version 3.
_LANDLOCK_WRITES = 0b111_1111_1111_0010
_libc = ctypes.CDLL(None, use_errno=True)


def call(what: str, function: str, *arguments: Any) -> int:
    """Call a libc function, and raise `OSError` if it fails. `what` names the operation there."""
    encoded = (
        os.fsencode(value) if isinstance(value, (str, Path)) else value for value in arguments
    )
    converted = [ctypes.c_long(value) if isinstance(value, int) else value for value in encoded]
    result: int = getattr(_libc, function)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what} was refused: {os.strerror(ctypes.get_errno())}")
    return result


def enter_own_mounts() -> bool:
    """Enter a new mount namespace. Return whether that needed a user namespace."""
    user, group = os.geteuid(), os.getegid()
    try:
        call("a mount namespace", "unshare", NEW_MOUNTS)
        unprivileged = False
    except PermissionError:
        call("a user namespace", "unshare", NEW_MOUNTS | _NEW_USER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        unprivileged = True
    # Mounts are slave, not private, so that later automounts appear here too.
    call("a mount", "mount", None, "/", None, _MS_REC | _MS_SLAVE, None)
    return unprivileged


def drop_capabilities() -> None:
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    call("dropping privileges", "capset", header, bytes(24))


def set_no_new_privileges() -> None:
    call("dropping privileges", "prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def mounts() -> dict[Path, str]:
    """Return each mount point with its file system type."""
    types = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        path = re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), line.split()[4])
        types[Path(os.fsdecode(path))] = line.partition(b" - ")[2].split()[0].decode()
    return types


def mount(kind: str, target: Path | str, options: str | None) -> None:
    call(f"a mount of {kind}", "mount", kind, target, kind, 0, options)


def bind(source: Path | str, target: Path | str) -> None:
    call("a bind mount", "mount", source, target, None, _MS_BIND, None)


def clone(path: Path, whole: bool = False) -> int:
    """Return a detached copy of the mount, or of its `whole` tree, as it is now."""
    flags = _CLONE | os.O_CLOEXEC | (_AT_RECURSIVE if whole else 0)
    return call("the mount calls of Linux 5.12", "syscall", _OPEN_TREE, _AT_FDCWD, path, flags)


def attach(cloned: int, path: Path) -> None:
    call("a mount", "syscall", _MOVE_MOUNT, cloned, "", _AT_FDCWD, path, _EMPTY_PATH)
    os.close(cloned)


def set_read_only(path: str, is_on: bool) -> None:
    """Make a mount read-only together with all mounts below it, or make that one mount writable."""
    change = struct.pack("4Q", _READ_ONLY * is_on, _READ_ONLY * (not is_on), 0, 0)
    arguments = _AT_FDCWD, path, _AT_RECURSIVE * is_on, change, len(change)
    call("the mount calls of Linux 5.12", "syscall", _MOUNT_SETATTR, *arguments)


def write_only_in(folders: Iterable[Path]) -> None:
    """Use Landlock to refuse writes outside these folders, /dev and /proc."""
    handled, what = struct.pack("Q", _LANDLOCK_WRITES), "Landlock (Linux 6.2)"
    rules = call(what, "syscall", _LANDLOCK_CREATE, handled, len(handled), 0)
    for folder in (*folders, Path("/dev"), Path("/proc")):
        descriptor = os.open(folder, os.O_PATH)
        rule = struct.pack("=Qi", _LANDLOCK_WRITES, descriptor)
        call(what, "syscall", _LANDLOCK_ADD_RULE, rules, 1, rule, 0)
        os.close(descriptor)
    set_no_new_privileges()
    call(what, "syscall", _LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)
