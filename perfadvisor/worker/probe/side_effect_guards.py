"""Guards against side effects that the sandbox cannot stop, or could stop only at a high cost.

The guards turn experiment trackers off, and keep large files from being opened for writing, which
would make the sandbox copy them.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perfadvisor.errors import Failure
from perfadvisor.integration import integrations
from perfadvisor.patching import turn_off
from perfadvisor.protocol import INSTRUCTIONS_FILE, READ_ONLY_MAP_FILE
from perfadvisor.worker import process
from perfadvisor.worker.probe.import_hooks import AfterImport

#: numpy maps files for writing by default. Above this size, a file is mapped read-only instead, so
#: that it is not copied each time the script starts.
MAX_COPIED_BYTES = 2**30
#: Environment variables turn these trackers off, but an argument in the script overrides those. So
#: each call gets these arguments forced on it, or is skipped if it has None.
_TRACKER_CALLS: dict[str, dict[str, dict[str, Any] | None]] = {
    "wandb": {"init": {"mode": "disabled"}, "login": None},
    "mlflow": {"set_tracking_uri": None, "MlflowClient.__init__": {"tracking_uri": None}},
    "neptune": {"Run.__init__": {"mode": "offline"}},
    "neptune_scale": {"Run.__init__": {"mode": "offline"}},
    "comet_ml": {"start": {"online": False}},
    "swanlab": {"init": {"mode": "disabled"}},
    "trackio": {"init": {"space_id": None, "dataset_id": None}, "sync": None, "freeze": None},
}


def _size_to_copy(path: Any) -> int:
    """Return the bytes that the sandbox would copy if this file were opened for writing.

    That is 0 if this run wrote the file, or if `path` does not name an existing file.
    """
    with contextlib.suppress(OSError, TypeError, ValueError):
        stat = Path(os.fsdecode(path)).stat()
        run_began = (process.own_folder() / INSTRUCTIONS_FILE).stat().st_mtime
        return stat.st_size if stat.st_mtime < run_began else 0
    return 0


def _map_large_files_read_only(numpy: Any) -> None:
    """Map large files read-only by default. A script that writes to one fails, and is told why."""
    new_memmap = numpy.memmap.__new__

    def mapped(kind: Any, filename: Any, dtype: Any = "u1", *args: Any, **kwargs: Any) -> Any:
        size, max_size = _size_to_copy(filename), min(MAX_COPIED_BYTES, _write_limit() or 0)
        if args or "mode" in kwargs or size <= max_size:
            return new_memmap(kind, filename, dtype, *args, **kwargs)
        (process.own_folder() / READ_ONLY_MAP_FILE).write_text(
            f"{os.fsdecode(filename)!r} was mapped read-only, since each start would have to copy "
            f'its {size / 2**30:.1f} GiB. To write to it, give np.memmap mode="r+", and a '
            "--write-limit above that size"
        )
        try:
            return new_memmap(kind, filename, dtype, "r", **kwargs)
        except ValueError:  # the file has to grow, which needs write access
            return new_memmap(kind, filename, dtype, **kwargs)

    numpy.memmap.__new__ = staticmethod(mapped)


def _with_folder_fallback(rename: Callable[..., None]) -> Callable[..., None]:
    """Wrap `rename` so that it copies a folder that it cannot move.

    Without root, an overlay file system cannot rename a folder that existed before it was mounted.
    """

    @functools.wraps(rename)
    def rename_or_copy(src: Any, dst: Any, **options: Any) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
            if error.errno != errno.EXDEV or options or not source.is_dir():
                raise
            if source.parent.stat().st_dev != target.parent.stat().st_dev:
                raise
            if target.exists():
                target.rmdir()  # as with a real rename, only an empty folder is replaced
            shutil.copytree(source, target, symlinks=True)
            shutil.rmtree(source)

    return rename_or_copy


def _refuse_if_large(path: Any) -> None:
    if (size := _size_to_copy(path)) > (_write_limit() or size):
        raise OSError(
            errno.EFBIG,
            f"{os.fsdecode(path)} is opened for writing, so a measuring run would have to copy "
            f"its {size / 2**30:.1f} GiB. Open it read-only, or raise --write-limit",
        )


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        flags = arguments[2]
        if flags & (os.O_WRONLY | os.O_RDWR) and not flags & (os.O_TRUNC | os.O_EXCL):
            _refuse_if_large(arguments[0])
    elif event == "sqlite3.connect":
        _refuse_if_large(arguments[0])


def _guard_hdf5(h5py: Any) -> None:
    def guarded_open(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode in ("r+", "a"):
            _refuse_if_large(name)
        original(file, name, mode, *args, **kwargs)

    original, h5py.File.__init__ = h5py.File.__init__, guarded_open


def _guard_lmdb(lmdb: Any) -> None:
    def guarded_open(path: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("readonly") and len(args) < 3:
            is_folder = kwargs.get("subdir", True)
            _refuse_if_large(Path(os.fsdecode(path), "data.mdb") if is_folder else path)
        return original(path, *args, **kwargs)

    original, lmdb.open = lmdb.open, guarded_open


_FILE_GUARDS: dict[str, Callable[[Any], None]] = {
    "numpy": _map_large_files_read_only,
    "h5py": _guard_hdf5,
    "lmdb": _guard_lmdb,
}


@functools.cache
def _guards() -> dict[str, Callable[[Any], None]]:
    return {
        **{
            name: functools.partial(turn_off, calls=calls) for name, calls in _TRACKER_CALLS.items()
        },
        **{
            name: guard
            for integration in integrations()
            for name, guard in integration.guards.items()
        },
        **_FILE_GUARDS,
    }


@functools.cache
def _write_limit() -> int | None:
    """Return how many bytes the script may write, or None in a real run, which has no guards."""
    try:
        instructions = process.read_instructions()
    except OSError:
        return None  # this process has outlived the perfadvisor command
    if not (instructions.address or instructions.mode.proof):
        return None
    in_memory = os.environ.get(process.IN_MEMORY_VARIABLE)
    room = shutil.disk_usage(in_memory).total if in_memory else instructions.write_limit
    return min(room, instructions.write_limit)


@functools.cache
def install() -> None:
    if _write_limit():
        sys.addaudithook(_audit)
        if os.geteuid():
            os.rename, os.replace = map(_with_folder_fallback, (os.rename, os.replace))
        for name in _guards():
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if getattr(spec, "_initializing", False):
                # The library is still importing numpy or torch, so it may be incomplete. The
                # start-up file calls `guard` again when a top-level package has been imported.
                with contextlib.suppress(Failure):
                    guard(sys.modules[name])
            else:
                AfterImport(name, guard)


def guard(library: Any) -> None:
    """Install the guard for an imported library, if it has one and this is a measuring run."""
    name = library.__name__
    if not (_write_limit() and name in _guards()):
        return
    try:
        _guards()[name](library)
    except AttributeError as error:
        # A file guard only saves a copy, and the write limit holds without it.
        if name not in _FILE_GUARDS:
            raise Failure(
                f"the side effects of {name} cannot be turned off: {error}. "
                "Upgrade or uninstall the integration that guards it."
            ) from error
