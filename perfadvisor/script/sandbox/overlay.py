"""Makes every mount read-only, and lays a throw-away layer over the user's folders.

The script writes and deletes as usual, and sees its own changes, and nothing is kept.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from . import copying, system
from .plan import IN_MEMORY_FILE, IN_MEMORY_VARIABLE, SandboxPlan

#: These stay read-only: no script saves there, and a layer would only slow its imports.
_SYSTEM = {"bin", "boot", "dev", "etc", "proc", "sbin", "snap", "sys", "usr"}
_DEEPEST_LAYER, _MOST_CHILDREN = 5, 200
_SHARED_MEMORY = Path("/dev/shm")
#: `volatile` spares the disk a sync at the end. Only root may have `redirect_dir`.
_OPTIONS = [
    first + second
    for first in (",redirect_dir=on", ",userxattr", "")
    for second in (",volatile", "")
]


def _child_folders(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return [Path(e.path) for e in os.scandir(folder) if e.is_dir(follow_symlinks=False)]
    return []


class Layers:
    def __init__(self, project: Path, plan: SandboxPlan, own: Path, unprivileged: bool) -> None:
        self._project, self._plan, self._own = project, plan, own
        self._unprivileged, self._scratch = unprivileged, Path(plan.scratch)
        self._mounts = system.mounts()
        #: A layer would hide the mounts below these.
        self._holding = {parent for point in self._mounts for parent in point.parents}
        self._numbers = itertools.count()
        self._covered: set[Path] = set()
        self._opened = contextlib.ExitStack()

    def _coverable(self, folder: Path, depth: int) -> Iterator[Path]:
        if self._mounts.get(folder) == "autofs":  # looking inside would mount all of it
            return
        if folder not in self._holding:
            yield folder
            return
        for child in _child_folders(folder)[:_MOST_CHILDREN] if depth > 0 else ():
            is_top = len(child.parts) == 2
            if not (is_top and (child.name in _SYSTEM or child.name.startswith("lib"))):
                yield from self._coverable(child, depth - 1)

    def _open(self, path: Path) -> Path:
        """A name for it that later mounts do not hide."""
        opened = os.open(path, os.O_PATH)
        self._opened.callback(os.close, opened)
        return Path(f"/proc/self/fd/{opened}")

    def _lower_layers(self) -> dict[Path, Path]:
        project, home = self._project, Path.home().resolve()
        folders = {*self._coverable(Path("/"), _DEEPEST_LAYER - 1), _SHARED_MEMORY}
        for special in (home, project):
            # Without root, a layer cannot reach a folder through parents that others own.
            if self._unprivileged or not folders & {special, *special.parents}:
                depth = 32 if special == project else _DEEPEST_LAYER - len(home.parts)
                folders.update(self._coverable(special, depth))
        below = (point for point in self._mounts if project in point.parents)
        lowers = {}
        for folder in sorted({*folders, project, *below}):
            with contextlib.suppress(OSError):
                if self._mounts.get(folder) != "autofs":
                    lowers[folder] = self._open(folder)
        return lowers

    def _cover(self, folder: Path, lower: Path) -> OSError | None:
        """Returns why it could not."""
        lowers, refusal = str(lower), None
        if self._unprivileged and self._project in (folder, *folder.parents):
            inside = self._stand_ins / folder.relative_to(self._project)
            lowers = f"{self._open(inside)}:{lower}" if inside.is_dir() else lowers
        for place in [self._in_memory] if folder == _SHARED_MEMORY else self._places:
            layer = place / str(next(self._numbers))
            for name in ("upper", "work"):
                (layer / name).mkdir(parents=True)
            (layer / "upper").chmod(lower.stat().st_mode | 0o700)
            options = f"lowerdir={lowers},upperdir={layer}/upper,workdir={layer}/work"
            for extra in _OPTIONS:
                try:
                    system.mount("overlay", folder, options + extra)
                except OSError as error:
                    refusal = error
                    continue
                self._covered.add(folder)
                self._place_of[folder] = place
                return None
        return refusal

    def _prepare_places(self) -> None:
        """Where layers go: on the disk of the scratch space, if that can hold one."""
        places = {}
        for name, size in (("layers", 0), ("memory", self._plan.memory_bytes), ("shared", "50%")):
            (self._own / name).mkdir()
            if size:
                system.mount("tmpfs", self._own / name, f"size={size}")
            places[name] = self._open(self._own / name)
        holder = next(p for p in (self._own, *self._own.parents) if p in self._mounts)
        on_disk = [] if self._mounts[holder] == "tmpfs" else [places["layers"]]
        self._places, self._in_memory = [*on_disk, places["memory"]], places["shared"]
        self._place_of: dict[Path, Path] = {}
        self._own_folder = self._open(self._own)

    def _mount_shadow_directory(self, whole: int) -> None:
        """For a project with a mount below it, which only root may lay a layer over.

        Its top is made anew, of copies and links. Its folders then get a layer each.
        """
        front, behind = self._own_folder / "front", self._own / "project"
        (self._own_folder / "project").mkdir()
        copying.make_shadow_directory(self._project, front, behind, self._holding, self._lowers)
        system.bind(front, self._project)
        self._covered.add(self._project)
        self._to_attach.append((whole, behind))

    def lay(self) -> None:
        project = self._project
        self._lowers = self._lower_layers()
        if self._unprivileged:  # now, while it still shows what we may write to
            automounted = [point for point, kind in self._mounts.items() if kind == "autofs"]
            self._stand_ins = self._open(copying.placeholders(project, self._scratch, automounted))
        first = system.clone(self._scratch)
        self._to_attach = [(system.clone(self._scratch), self._scratch)]
        system.set_read_only("/", True)
        with contextlib.suppress(OSError):
            system.set_read_only("/proc", False)
        whole = system.clone(project, whole=True) if project in self._holding else None
        system.attach(first, self._scratch)
        self._prepare_places()
        refusal = None
        for folder, lower in self._lowers.items():
            is_below = project in folder.parents
            has_one = self._covered & set(folder.parents) and folder not in self._mounts
            if not lower.is_dir():  # a file that is mounted by itself
                with contextlib.suppress(OSError):
                    system.bind(lower, folder)
            elif folder == project and (self._unprivileged or not has_one):
                refusal = None if project == Path("/") else self._cover(folder, lower)
                if refusal and whole is not None:
                    self._mount_shadow_directory(whole)
                    refusal = None
            elif not has_one or (
                self._unprivileged and (project not in self._place_of or not is_below)
            ):
                self._cover(folder, lower)
        if refusal and not self._covered & set(project.parents):
            raise OSError(refusal.errno, f"{refusal.strerror}, for", str(project))
        self._finish()

    def _finish(self) -> None:
        project = self._project
        if _SHARED_MEMORY not in self._covered:
            system.mount("tmpfs", _SHARED_MEMORY, None)
        holder = next((p for p in (project, *project.parents) if p in self._place_of), None)
        if holder and self._place_of[holder] == self._places[-1]:
            (self._own_folder / IN_MEMORY_FILE).touch()
            os.environ[IN_MEMORY_VARIABLE] = str(project)
        for cloned, path in self._to_attach:
            system.attach(cloned, path)
        self._opened.close()
        os.chdir(project)

    def refuse_writes_to_later_mounts(self) -> None:
        """An automounter's arrive as it makes them, which is writable. Nothing is mounted after."""
        if "autofs" in self._mounts.values():
            with contextlib.suppress(OSError):  # an older kernel
                system.write_only_in([*self._covered, self._scratch])
