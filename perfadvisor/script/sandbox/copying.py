"""Copies the project, or parts of it, where an overlay cannot protect it."""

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

#: A larger file, or a data set with more files, is linked instead of copied.
LINK_BYTES, MAX_FILES = 16 * 2**20, 5000
MAX_COPY_BYTES, _MAX_PLACEHOLDER_BYTES = 2 * 2**30, 2**29
_MAX_SCANNED_ENTRIES = 200_000
#: Matches code, checkpoints and logs. A folder that holds them is not a data set.
_CODE_OR_OUTPUT = re.compile(r"\.(py|pth?|ckpt|safetensors|bin|tar|log|out)$|tfevents")


def _is_tool_folder(folder: Path, scratch: Path) -> bool:
    """Whether the folder is a git directory, our scratch space or a virtual environment."""
    return folder.name == ".git" or folder == scratch or os.path.lexists(folder / "pyvenv.cfg")


def _is_a_data_set(folder: Path) -> bool:
    """Whether it has very many files, with no code, checkpoint or log among the shallowest."""
    queue, count = collections.deque([str(folder)]), 0
    while queue and count <= MAX_FILES:
        with contextlib.suppress(OSError), os.scandir(queue.popleft()) as entries:
            for entry in itertools.islice(entries, MAX_FILES + 1):
                count += 1
                if _CODE_OR_OUTPUT.search(entry.name):
                    return False
                if entry.is_dir(follow_symlinks=False):
                    queue.append(entry.path)
    return count > MAX_FILES


def _copy_repository(source: Path, target: Path) -> None:
    """Make a separate `.git`, which reads the real one's objects but never adds to them."""
    git_dir = source
    if source.is_file():  # in a worktree or a submodule, .git is a file that names the folder
        git_dir = source.parent / source.read_text().removeprefix("gitdir:").strip()
    pointer = git_dir / "commondir"
    common = git_dir / pointer.read_text().strip() if pointer.exists() else git_dir
    left_out = {"objects", "lfs", "annex", "modules", "worktrees", "commondir", "gitdir", "hooks"}
    target.mkdir()
    for entry in (e for folder in (common, git_dir) if folder.is_dir() for e in folder.iterdir()):
        if entry.is_dir() and entry.name not in left_out:
            shutil.copytree(entry, target / entry.name, dirs_exist_ok=True)
        elif entry.is_file() and entry.name not in left_out:
            content = entry.read_bytes()
            if entry.name.startswith("config"):  # its `worktree` may name the real folder
                content = re.sub(rb"(?m)^\s*worktree\s*=.*$", b"", content)
            (target / entry.name).write_bytes(content)
    (target / "objects/info").mkdir(parents=True)
    (target / "objects/info/alternates").write_bytes(bytes((common / "objects").resolve()))


def copy_project(project: Path, root: Path, scratch: Path, link_large: bool) -> None:
    """Copy the project to the same path under `root`. Link its neighbours, so that `../x` works."""

    def mirror(path: Path) -> Path:
        return root / path.relative_to("/")

    mirror(project).mkdir(parents=True)
    for parent in project.parents:
        # A parent may not be listable, as /home often is not. Its entries then get no links.
        with contextlib.suppress(OSError):
            for neighbour in parent.iterdir():
                if neighbour.name == ".git":
                    _copy_repository(neighbour, mirror(neighbour))
                elif not project.is_relative_to(neighbour):
                    mirror(neighbour).symlink_to(neighbour)
    pending, copied_bytes = [project], 0
    while pending:
        for entry in pending.pop().iterdir():
            target = mirror(entry)
            if entry.name == ".git":
                _copy_repository(entry, target)
            elif entry.is_symlink():
                real = entry.resolve()
                target.symlink_to(mirror(real) if real.is_relative_to(project) else real)
            elif entry.is_dir() and not (_is_tool_folder(entry, scratch) or _is_a_data_set(entry)):
                target.mkdir()
                pending.append(entry)
            elif not entry.is_file() or (link_large and entry.stat().st_size > LINK_BYTES):
                target.symlink_to(entry)
            elif (copied_bytes := copied_bytes + entry.stat().st_size) > MAX_COPY_BYTES:
                raise OSError(0, f"{project} has over 2 GiB to copy; start from a smaller folder")
            else:
                shutil.copy2(entry, target)


def make_shadow_directory(
    folder: Path,
    shadow: Path,
    original: Path,
    mount_parents: Collection[Path],
    mounted: Collection[Path],
) -> None:
    """Build `shadow` as an imitation of `folder`, from copies of small files and links to the rest.

    The links point into `original`, where the real folder will be mounted. Each path in `mounted`
    gets an empty mount point. `mount_parents` are the folders with a mount below them.
    """
    shadow.mkdir()
    for count, entry in enumerate(folder.iterdir()):
        target = shadow / entry.name
        if entry.is_symlink():
            target.symlink_to(entry.readlink())
        elif entry in mount_parents and entry not in mounted:
            make_shadow_directory(entry, target, original / entry.name, mount_parents, mounted)
        elif entry in mounted:
            target.mkdir() if entry.is_dir() else target.touch()
        elif entry.is_file() and count < MAX_FILES and entry.stat().st_size <= LINK_BYTES:
            with contextlib.suppress(PermissionError):  # the script could not read it either
                shutil.copy2(entry, target)
        else:
            target.symlink_to(original / entry.name)


def _entries_of_other_owners(
    project: Path, scratch: Path, skipped: Collection[Path]
) -> Iterator[tuple[Path, Any]]:
    """Yield each file or folder whose owner or group is not ours, and its stat, breadth first."""
    queue, entries_left = collections.deque([project]), _MAX_SCANNED_ENTRIES
    while queue:
        with contextlib.suppress(OSError), os.scandir(queue.popleft()) as entries:
            for entry in itertools.islice(entries, entries_left):
                entries_left, is_folder = entries_left - 1, entry.is_dir(follow_symlinks=False)
                if is_folder and (Path(entry) in skipped or _is_tool_folder(Path(entry), scratch)):
                    continue
                info = entry.stat(follow_symlinks=False)
                is_ours = (info.st_uid, info.st_gid) == (os.geteuid(), os.getegid())
                if not is_ours and (is_folder or stat.S_ISREG(info.st_mode)):
                    yield Path(entry), info
                if is_folder:
                    queue.append(Path(entry))


def placeholders(project: Path, scratch: Path, skipped: Collection[Path]) -> Path:
    """Return a folder of copies that we own, to be mounted between the project and its overlay.

    Without root, the namespace knows only our own user and group, and the kernel cannot copy
    anything with another owner into an overlay. So such folders, and the newest such files, get a
    placeholder. The folder is made once per command.
    """
    folder = scratch / "placeholders"
    if folder.exists():
        return folder
    folder.mkdir()
    newest_first = sorted(
        _entries_of_other_owners(project, scratch, skipped), key=lambda pair: -pair[1].st_mtime
    )
    files = total_bytes = 0
    for path, info in newest_first:
        target = folder / path.relative_to(project)
        is_folder = stat.S_ISDIR(info.st_mode)
        fits = files < MAX_FILES and total_bytes + info.st_size <= _MAX_PLACEHOLDER_BYTES
        if (is_folder or fits) and os.access(path, os.W_OK):
            # Without a placeholder, a write to this path fails, and that error gets a remedy.
            with contextlib.suppress(OSError):
                (target if is_folder else target.parent).mkdir(parents=True, exist_ok=True)
                if not is_folder:
                    files, total_bytes = files + 1, total_bytes + info.st_size
                    shutil.copyfile(path, target)
                    os.utime(target, ns=(info.st_atime_ns, info.st_mtime_ns))
                    target.chmod(info.st_mode & 0o777 | 0o600)
    return folder
