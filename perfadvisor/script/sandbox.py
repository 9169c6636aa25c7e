"""Runs a command so that it cannot change the user's files. Standard library only; no root.

    sandbox.py PLAN.json COMMAND...

`overlay`: every mount becomes read-only, and the user's folders get a throw-away layer in memory
on top. The script writes and deletes as usual, and sees its own changes, and nothing is kept.
`landlock`: the script runs in a copy of its folder, and the kernel refuses writes elsewhere.
`copy`: the copy alone.
"""

import contextlib
import ctypes
import json
import os
import re
import shutil
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

# From the kernel's headers. These system calls have one number on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000
_AT_FDCWD, _AT_RECURSIVE, _READ_ONLY, _CLONE, _EMPTY_PATH = -100, 0x8000, 1, 1, 4
_PR_SET_NO_NEW_PRIVS, _CAPABILITY_VERSION = 38, 0x20080522
_LANDLOCK_WRITES = 0b111_1111_1111_0010  # all but execute and read; needs version 3, for truncate

#: These stay read-only: no script saves there, and a layer would only slow its imports.
_SYSTEM = {"bin", "boot", "dev", "etc", "proc", "sbin", "snap", "sys", "usr"}
_DEEPEST_LAYER = 5
#: In a copy under Landlock, anything larger is linked, and so is read-only.
_LINK_BYTES, _LINK_ENTRIES = 16 * 2**20, 2000
MAX_COPY_BYTES = 2 * 2**30

PLAN_FILE = "sandbox.json"

_libc = ctypes.CDLL(None, use_errno=True)


class Plan(NamedTuple):
    method: str
    scratch: str
    #: Files that the command is to find changed: for each, where its new content is.
    replacements: dict[str, str]


def _call(function: str, *arguments: Any) -> int:
    encoded = (os.fsencode(each) if isinstance(each, (str, Path)) else each for each in arguments)
    converted = [ctypes.c_long(each) if isinstance(each, int) else each for each in encoded]
    result: int = getattr(_libc, function)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _enter_own_mounts() -> bool:
    """Returns whether that needed a user namespace."""
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _CLONE_NEWNS)
        unprivileged = False
    except PermissionError:
        _call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        unprivileged = True
    _call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)
    return unprivileged


def _mount_points() -> list[Path]:
    fields = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    unescaped = (re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), field) for field in fields)
    return [Path(os.fsdecode(path)) for path in unescaped]


def _coverable(folder: Path, holding_mounts: set[Path]) -> Iterator[Path]:
    """A layer would hide the mounts below it, so such a folder is covered child by child."""
    if folder not in holding_mounts:
        yield folder
    elif len(folder.parts) < _DEEPEST_LAYER:
        with contextlib.suppress(OSError):
            for child in folder.iterdir():
                is_system = len(child.parts) == 2 and (
                    child.name in _SYSTEM or child.name.startswith("lib")
                )
                if not is_system and not child.is_symlink() and child.is_dir():
                    yield from _coverable(child, holding_mounts)


def _cover(folder: Path, lower: int, layer: Path) -> bool:
    for name in ("upper", "work"):
        (layer / name).mkdir(parents=True)
    (layer / "upper").chmod(os.fstat(lower).st_mode | 0o700)
    options = f"lowerdir=/proc/self/fd/{lower},upperdir={layer}/upper,workdir={layer}/work"
    for extra in (",redirect_dir=on", ",userxattr", ""):
        with contextlib.suppress(OSError):
            _call("mount", "overlay", folder, "overlay", 0, options + extra)
            return True
    return False


def _overlay(project: Path, scratch: Path, own: Path, unprivileged: bool) -> None:
    (own / "layers").mkdir()
    holding_mounts = {parent for point in _mount_points() for parent in point.parents}
    folders = {*_coverable(Path("/"), holding_mounts), Path("/dev/shm")}
    for special in (Path.home().resolve(), project):
        # Without root, a layer cannot reach a folder through parents that others own.
        if unprivileged or not folders & {special, *special.parents}:
            folders.update(_coverable(special, holding_mounts))
    lowers = {}
    for folder in sorted(folders):
        with contextlib.suppress(OSError):
            lowers[folder] = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    writable_scratch = _call("syscall", _OPEN_TREE, _AT_FDCWD, scratch, _CLONE | os.O_CLOEXEC)

    def set_mount(path: str, flags: int, turn_on: int, turn_off: int) -> None:
        change = struct.pack("4Q", turn_on, turn_off, 0, 0)
        _call("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, flags, change, len(change))

    set_mount("/", _AT_RECURSIVE, _READ_ONLY, 0)
    with contextlib.suppress(OSError):
        set_mount("/proc", 0, 0, _READ_ONLY)
    _call("mount", "tmpfs", own / "layers", "tmpfs", 0, "size=90%")
    opened = os.open(own / "layers", os.O_PATH)
    layers = Path(f"/proc/self/fd/{opened}")
    covered = {
        f for n, (f, lower) in enumerate(lowers.items()) if _cover(f, lower, layers / str(n))
    }
    if Path("/dev/shm") not in covered:
        _call("mount", "tmpfs", "/dev/shm", "tmpfs", 0, None)
    if not covered & {project, *project.parents} and project != Path("/"):
        raise OSError(0, f"{project} cannot be given an overlay")
    _call("syscall", _MOVE_MOUNT, writable_scratch, "", _AT_FDCWD, scratch, _EMPTY_PATH)
    for descriptor in (opened, writable_scratch, *lowers.values()):
        os.close(descriptor)
    os.chdir(project)


class Overlays:
    """For a template and its forks, none of which may see what another has written."""

    def __init__(self) -> None:
        self._project = Path.cwd()
        self._unprivileged = _enter_own_mounts()
        self._uncovered = os.open("/proc/self/ns/mnt", os.O_RDONLY)

    def cover_afresh(self, scratch: Path, own: Path) -> None:
        _call("setns", self._uncovered, _CLONE_NEWNS)
        _call("unshare", _CLONE_NEWNS)
        _overlay(self._project, scratch, own, self._unprivileged)

    def hand_to_script(self, own: Path) -> None:
        """In a fork: its own layer, and none of the rights that making it took."""
        plan = Plan(*json.loads((own / PLAN_FILE).read_bytes()))
        self.cover_afresh(Path(plan.scratch), own)
        for path, source in plan.replacements.items():
            Path(path).write_bytes(Path(source).read_bytes())
        os.close(self._uncovered)
        if self._unprivileged:
            header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
            _call("capset", header, bytes(24))


def _landlock(writable: list[Path]) -> None:
    handled = struct.pack("Q", _LANDLOCK_WRITES)
    rules = _call("syscall", _LANDLOCK_CREATE, handled, len(handled), 0)
    for folder in writable:
        rule = struct.pack("=Qi", _LANDLOCK_WRITES, os.open(folder, os.O_PATH))
        _call("syscall", _LANDLOCK_ADD_RULE, rules, 1, rule, 0)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)


def _copy_project(project: Path, root: Path, scratch: Path, link_large: bool) -> None:
    """Copy it to the same path under `root`, with links to its neighbours, so that `../x` works."""
    copied = 0

    def mirror(path: Path) -> Path:
        return root / path.relative_to("/")

    def copy(folder: Path) -> None:
        nonlocal copied
        for entry in folder.iterdir():
            target = mirror(entry)
            if entry.is_symlink():
                real = entry.resolve()
                target.symlink_to(mirror(real) if real.is_relative_to(project) else real)
            elif entry.is_dir():
                is_tool = (
                    entry.name == ".git" or entry == scratch or (entry / "pyvenv.cfg").exists()
                )
                if is_tool or (link_large and len(list(entry.iterdir())) > _LINK_ENTRIES):
                    target.symlink_to(entry)
                else:
                    target.mkdir()
                    copy(entry)
            elif not entry.is_file() or (link_large and entry.stat().st_size > _LINK_BYTES):
                target.symlink_to(entry)
            elif (copied := copied + entry.stat().st_size) > MAX_COPY_BYTES:
                raise OSError(0, f"{project} has over 2 GiB to copy; start from a smaller folder")
            else:
                shutil.copy2(entry, target)

    mirror(project).mkdir(parents=True)
    for parent in project.parents:
        with contextlib.suppress(OSError):
            for neighbour in parent.iterdir():
                if not project.is_relative_to(neighbour):
                    mirror(neighbour).symlink_to(neighbour)
    copy(project)


def main(plan_file: str, command: list[str]) -> None:
    plan = Plan(*json.loads(Path(plan_file).read_bytes()))
    project, scratch, own = Path.cwd(), Path(plan.scratch), Path(plan_file).parent
    replacements = {Path(path): source for path, source in plan.replacements.items()}
    if plan.method == "overlay":
        _overlay(project, scratch, own, _enter_own_mounts())
    else:
        root = own / "copy"
        _copy_project(project, root, scratch, link_large=plan.method == "landlock")
        if plan.method == "landlock":
            _landlock([scratch, Path("/dev"), Path("/proc")])
        os.chdir(f"{root}{project}")
        inside = re.compile(rf"(?:^|(?<==)){re.escape(str(project))}(?=/|$)")
        command[1:] = [inside.sub(lambda found: f"{root}{found[0]}", word) for word in command[1:]]
        os.environ["PWD"] = f"{root}{project}"
        replacements = {Path(f"{root}{path}"): source for path, source in replacements.items()}
        if any(not path.resolve().is_relative_to(root) for path in replacements):
            raise OSError(0, "a patched file is outside the copied folder")
    for path, source in replacements.items():
        path.write_bytes(Path(source).read_bytes())
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    try:
        main(sys.argv[1], sys.argv[2:])
    except OSError as error:
        sys.exit(f"cannot protect your files: {error.strerror} {error.filename or ''}")
