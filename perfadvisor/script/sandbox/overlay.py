"""Makes every mount read-only, and mounts a throwaway overlay (a layer) on the user's folders.

The script writes and deletes as usual and sees its own changes, but none of them is kept.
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
_SYSTEM_FOLDERS = {"bin", "boot", "dev", "etc", "proc", "sbin", "snap", "sys", "usr"}
_MAX_LAYER_DEPTH, _MAX_CHILDREN = 5, 200
_SHARED_MEMORY = Path("/dev/shm")
#: These mount options are tried in order. `volatile` avoids a disk sync at the end. Only root may
#: use `redirect_dir`.
_OPTIONS = [
    first + second
    for first in (",redirect_dir=on", ",userxattr", "")
    for second in (",volatile", "")
]


def _child_folders(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):  # a folder that cannot be listed stays read-only
        return [Path(e.path) for e in os.scandir(folder) if e.is_dir(follow_symlinks=False)]
    return []


class Layers:
    """Mounts the overlays for one script, or for one fork server."""

    def __init__(
        self, project: Path, plan: SandboxPlan, worker_folder: Path, unprivileged: bool
    ) -> None:
        self._project, self._plan, self._worker_folder = project, plan, worker_folder
        self._unprivileged, self._scratch = unprivileged, Path(plan.scratch)
        self._mounts = system.mounts()
        #: These folders have a mount below them, which a layer would hide.
        self._mount_parents = {parent for point in self._mounts for parent in point.parents}
        self._numbers = itertools.count()
        self._covered: set[Path] = set()
        self._opened = contextlib.ExitStack()

    def _coverable(self, folder: Path, depth: int) -> Iterator[Path]:
        """Yield the topmost folders, down to `depth`, where a layer would hide no mount."""
        if self._mounts.get(folder) == "autofs":  # listing it would trigger all its automounts
            return
        if folder not in self._mount_parents:
            yield folder
            return
        if depth <= 0:
            return
        for child in _child_folders(folder)[:_MAX_CHILDREN]:
            is_top = len(child.parts) == 2
            if not (is_top and (child.name in _SYSTEM_FOLDERS or child.name.startswith("lib"))):
                yield from self._coverable(child, depth - 1)

    def _open(self, path: Path) -> Path:
        """Return an alias of the path that later mounts do not hide."""
        descriptor = os.open(path, os.O_PATH)
        self._opened.callback(os.close, descriptor)
        return Path(f"/proc/self/fd/{descriptor}")

    def _lower_layers(self) -> dict[Path, Path]:
        """Return each folder that is to get a layer, with an alias of its original content."""
        project, home = self._project, Path.home().resolve()
        folders = {*self._coverable(Path("/"), _MAX_LAYER_DEPTH - 1), _SHARED_MEMORY}
        for special in (home, project):
            # Without root, a layer cannot reach a folder through parents that others own.
            if self._unprivileged or not folders & {special, *special.parents}:
                depth = 32 if special == project else _MAX_LAYER_DEPTH - len(home.parts)
                folders.update(self._coverable(special, depth))
        mounts_in_project = (point for point in self._mounts if project in point.parents)
        lowers = {}
        for folder in sorted({*folders, project, *mounts_in_project}):
            with contextlib.suppress(OSError):  # a folder that cannot be opened gets no layer
                if self._mounts.get(folder) != "autofs":
                    lowers[folder] = self._open(folder)
        return lowers

    def _cover(self, folder: Path, lower: Path) -> OSError | None:
        """Mount a layer on the folder. Return None, or the error if every attempt fails."""
        lowers, refusal = str(lower), None
        if self._unprivileged and self._project in (folder, *folder.parents):
            placeholders = self._placeholders / folder.relative_to(self._project)
            lowers = f"{self._open(placeholders)}:{lower}" if placeholders.is_dir() else lowers
        for store in [self._shared_memory_store] if folder == _SHARED_MEMORY else self._stores:
            layer = store / str(next(self._numbers))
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
                self._store_of[folder] = store
                return None
        return refusal

    def _prepare_stores(self) -> None:
        """Choose where writes go: the scratch disk if it can hold a layer, or else memory."""
        stores = {}
        for name, size in (("layers", 0), ("memory", self._plan.memory_bytes), ("shared", "50%")):
            (self._worker_folder / name).mkdir()
            if size:
                system.mount("tmpfs", self._worker_folder / name, f"size={size}")
            stores[name] = self._open(self._worker_folder / name)
        mount_point = next(
            p for p in (self._worker_folder, *self._worker_folder.parents) if p in self._mounts
        )
        on_disk = [] if self._mounts[mount_point] == "tmpfs" else [stores["layers"]]
        self._stores, self._shared_memory_store = [*on_disk, stores["memory"]], stores["shared"]
        self._store_of: dict[Path, Path] = {}
        self._worker_folder_alias = self._open(self._worker_folder)

    def _mount_shadow_directory(self, project_tree: int) -> None:
        """Protect a project that has a mount below it, which only root may cover with a layer.

        The project's top level is rebuilt from copies and links. Each of its folders then gets its
        own layer.
        """
        shadow, original = self._worker_folder_alias / "shadow", self._worker_folder / "project"
        (self._worker_folder_alias / "project").mkdir()
        copying.make_shadow_directory(
            self._project, shadow, original, self._mount_parents, self._lowers
        )
        system.bind(shadow, self._project)
        self._covered.add(self._project)
        self._to_attach.append((project_tree, original))

    def mount(self) -> None:
        project = self._project
        self._lowers = self._lower_layers()
        if self._unprivileged:  # must come first: read-only mounts hide what we may write to
            automounted = [point for point, kind in self._mounts.items() if kind == "autofs"]
            self._placeholders = self._open(
                copying.placeholders(project, self._scratch, automounted)
            )
        writable_scratch = system.clone(self._scratch)
        self._to_attach = [(system.clone(self._scratch), self._scratch)]
        system.set_read_only("/", True)
        with contextlib.suppress(OSError):  # if this fails, /proc merely stays read-only
            system.set_read_only("/proc", False)
        project_tree = system.clone(project, whole=True) if project in self._mount_parents else None
        system.attach(writable_scratch, self._scratch)
        self._prepare_stores()
        refusal = None
        for folder, lower in self._lowers.items():
            is_in_project = project in folder.parents
            is_covered = self._covered & set(folder.parents) and folder not in self._mounts
            if not lower.is_dir():  # a single mounted file, which the layers above it would hide
                with contextlib.suppress(OSError):
                    system.bind(lower, folder)
            elif folder == project and (self._unprivileged or not is_covered):
                refusal = None if project == Path("/") else self._cover(folder, lower)
                if refusal and project_tree is not None:
                    self._mount_shadow_directory(project_tree)
                    refusal = None
            elif not is_covered or (
                self._unprivileged and (project not in self._store_of or not is_in_project)
            ):
                self._cover(folder, lower)
        if refusal and not self._covered & set(project.parents):
            raise OSError(refusal.errno, f"{refusal.strerror}, for", str(project))
        self._finish()

    def _finish(self) -> None:
        project = self._project
        if _SHARED_MEMORY not in self._covered:
            system.mount("tmpfs", _SHARED_MEMORY, None)
        covering = next((p for p in (project, *project.parents) if p in self._store_of), None)
        if covering and self._store_of[covering] == self._stores[-1]:
            (self._worker_folder_alias / IN_MEMORY_FILE).touch()
            os.environ[IN_MEMORY_VARIABLE] = str(project)
        for cloned, path in self._to_attach:
            system.attach(cloned, path)
        self._opened.close()
        os.chdir(project)

    def refuse_writes_to_later_mounts(self) -> None:
        """Forbid writes to mounts that an automounter adds later, since those arrive writable.

        Call this last, because Landlock also forbids any further mount.
        """
        if "autofs" in self._mounts.values():
            with contextlib.suppress(OSError):  # Landlock needs Linux 6.2
                system.write_only_in([*self._covered, self._scratch])
