"""Copies of the project, or of parts of it, for where a layer will not do."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

#: A file of more bytes, or a data set of more files, is linked instead.
LINK_BYTES, MOST_FILES = 16 * 2**20, 5000
MAX_COPY_BYTES, _MOST_STAND_IN_BYTES = 2 * 2**30, 2**29
_MOST_LOOKED_AT = 200_000
_OF_A_RUN = re.compile(r"\.(py|pth?|ckpt|safetensors|bin|tar|log|out)$|tfevents")


def _is_a_tool(folder: Path, scratch: Path) -> bool:
    return folder.name == ".git" or folder == scratch or os.path.lexists(folder / "pyvenv.cfg")


def _is_a_data_set(folder: Path) -> bool:
    """Very many files, with no code, checkpoint or log among the nearest."""
    waiting, count = collections.deque([str(folder)]), 0
    while waiting and count <= MOST_FILES:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in itertools.islice(entries, MOST_FILES + 1):
                count += 1
                if _OF_A_RUN.search(entry.name):
                    return False
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
    return count > MOST_FILES


def _copy_repository(source: Path, target: Path) -> None:
    """A `.git` of its own, which reads the real one's objects and adds none to them."""
    own = source
    if source.is_file():  # of a worktree or a submodule
        own = source.parent / source.read_text().removeprefix("gitdir:").strip()
    pointer = own / "commondir"
    common = own / pointer.read_text().strip() if pointer.exists() else own
    left_out = {"objects", "lfs", "annex", "modules", "worktrees", "commondir", "gitdir", "hooks"}
    target.mkdir()
    for entry in (e for folder in (common, own) if folder.is_dir() for e in folder.iterdir()):
        if entry.is_dir() and entry.name not in left_out:
            shutil.copytree(entry, target / entry.name, dirs_exist_ok=True)
        elif entry.is_file() and entry.name not in left_out:
            content = entry.read_bytes()
            if entry.name.startswith("config"):  # which may name the real folder
                content = re.sub(rb"(?m)^\s*worktree\s*=.*$", b"", content)
            (target / entry.name).write_bytes(content)
    (target / "objects/info").mkdir(parents=True)
    (target / "objects/info/alternates").write_bytes(bytes((common / "objects").resolve()))


def copy_project(project: Path, root: Path, scratch: Path, link_large: bool) -> None:
    """Copy it to the same path under `root`, with links to its neighbours, so that `../x` works."""

    def mirror(path: Path) -> Path:
        return root / path.relative_to("/")

    mirror(project).mkdir(parents=True)
    for parent in project.parents:
        with contextlib.suppress(OSError):
            for neighbour in parent.iterdir():
                if neighbour.name == ".git":
                    _copy_repository(neighbour, mirror(neighbour))
                elif not project.is_relative_to(neighbour):
                    mirror(neighbour).symlink_to(neighbour)
    waiting, copied = [project], 0
    while waiting:
        for entry in waiting.pop().iterdir():
            target = mirror(entry)
            if entry.name == ".git":
                _copy_repository(entry, target)
            elif entry.is_symlink():
                real = entry.resolve()
                target.symlink_to(mirror(real) if real.is_relative_to(project) else real)
            elif entry.is_dir() and not (_is_a_tool(entry, scratch) or _is_a_data_set(entry)):
                target.mkdir()
                waiting.append(entry)
            elif not entry.is_file() or (link_large and entry.stat().st_size > LINK_BYTES):
                target.symlink_to(entry)
            elif (copied := copied + entry.stat().st_size) > MAX_COPY_BYTES:
                raise OSError(0, f"{project} has over 2 GiB to copy; start from a smaller folder")
            else:
                shutil.copy2(entry, target)


def make_shadow_directory(
    folder: Path, front: Path, behind: Path, holding: Collection[Path], mounted: Collection[Path]
) -> None:
    """Like `folder`, with room for what will be `mounted`. Links lead to where it is `behind`."""
    front.mkdir()
    for count, entry in enumerate(folder.iterdir()):
        target = front / entry.name
        if entry.is_symlink():
            target.symlink_to(entry.readlink())
        elif entry in holding and entry not in mounted:
            make_shadow_directory(entry, target, behind / entry.name, holding, mounted)
        elif entry in mounted:
            target.mkdir() if entry.is_dir() else target.touch()
        elif entry.is_file() and count < MOST_FILES and entry.stat().st_size <= LINK_BYTES:
            with contextlib.suppress(PermissionError):
                shutil.copy2(entry, target)
        else:
            target.symlink_to(behind / entry.name)


def _foreign(project: Path, scratch: Path, unseen: Collection[Path]) -> Iterator[tuple[Path, Any]]:
    """What has an owner or a group that is not ours, the nearest first."""
    waiting, room = collections.deque([project]), _MOST_LOOKED_AT
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in itertools.islice(entries, room):
                room, is_folder = room - 1, entry.is_dir(follow_symlinks=False)
                if is_folder and (Path(entry) in unseen or _is_a_tool(Path(entry), scratch)):
                    continue
                about = entry.stat(follow_symlinks=False)
                is_ours = (about.st_uid, about.st_gid) == (os.geteuid(), os.getegid())
                if not is_ours and (is_folder or stat.S_ISREG(about.st_mode)):
                    yield Path(entry), about
                if is_folder:
                    waiting.append(Path(entry))


def placeholders(project: Path, scratch: Path, unseen: Collection[Path]) -> Path:
    """A folder of our own copies, made once for a command, to go between the project and a layer.

    Without root, only our own user and group are known in the namespace, and the kernel cannot
    bring what has another into a layer. So the folders and the newest files get stand-ins.
    """
    made = scratch / "stand-ins"
    if made.exists():
        return made
    made.mkdir()
    found = sorted(_foreign(project, scratch, unseen), key=lambda e: -e[1].st_mtime)
    files = room = 0
    for path, about in found:
        target = made / path.relative_to(project)
        is_folder = stat.S_ISDIR(about.st_mode)
        fits = files < MOST_FILES and room + about.st_size <= _MOST_STAND_IN_BYTES
        if (is_folder or fits) and os.access(path, os.W_OK):
            with contextlib.suppress(OSError):
                (target if is_folder else target.parent).mkdir(parents=True, exist_ok=True)
                if not is_folder:
                    files, room = files + 1, room + about.st_size
                    shutil.copyfile(path, target)
                    os.utime(target, ns=(about.st_atime_ns, about.st_mtime_ns))
                    target.chmod(about.st_mode & 0o777 | 0o600)
    return made
