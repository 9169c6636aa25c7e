"""Keeps a measured script from doing what its sandbox cannot stop, or would pay dearly for."""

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

from perfadvisor.integration import integrations
from perfadvisor.patching import turn_off
from perfadvisor.protocol import INSTRUCTIONS_FILE, READ_ONLY_MAP_FILE
from perfadvisor.worker import process
from perfadvisor.worker.probe.import_hooks import AfterImport

#: A larger file is not copied in every start, only because numpy maps it for writing by default.
MOST_COPIED_BYTES = 2**30
#: Variables turn these off, but an argument in the script wins over those. None: it is not called.
_FORCED: dict[str, dict[str, dict[str, Any] | None]] = {
    "wandb": {"init": {"mode": "disabled"}, "login": None},
    "mlflow": {"set_tracking_uri": None, "MlflowClient.__init__": {"tracking_uri": None}},
    "neptune": {"Run.__init__": {"mode": "offline"}},
    "neptune_scale": {"Run.__init__": {"mode": "offline"}},
    "comet_ml": {"start": {"online": False}},
    "swanlab": {"init": {"mode": "disabled"}},
    "trackio": {"init": {"space_id": None, "dataset_id": None}, "sync": None, "freeze": None},
}


def _size_of_users(path: Any) -> int:
    """Of a file that this run has not written, and so would have to copy."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        about = Path(os.fsdecode(path)).stat()
        began = (process.own_folder() / INSTRUCTIONS_FILE).stat().st_mtime
        return about.st_size if about.st_mtime < began else 0
    return 0


def _map_large_files_read_only(numpy: Any) -> None:
    """Most scripts only read them. One that writes then fails, and is told why."""
    make = numpy.memmap.__new__

    def mapped(kind: Any, filename: Any, dtype: Any = "u1", *args: Any, **more: Any) -> Any:
        size, most = _size_of_users(filename), min(MOST_COPIED_BYTES, _write_limit() or 0)
        if args or "mode" in more or size <= most:
            return make(kind, filename, dtype, *args, **more)
        (process.own_folder() / READ_ONLY_MAP_FILE).write_text(
            f"{os.fsdecode(filename)!r} was mapped read-only, since each start would have to copy "
            f'its {size / 2**30:.1f} GiB. To write to it, give np.memmap mode="r+", and a '
            "--write-limit above that"
        )
        try:
            return make(kind, filename, dtype, "r", **more)
        except ValueError:  # it is to grow
            return make(kind, filename, dtype, **more)

    numpy.memmap.__new__ = staticmethod(mapped)


def _moving_folders(rename: Callable[..., None]) -> Callable[..., None]:
    """Without root, an overlay cannot rename a folder that was there before it."""

    @functools.wraps(rename)
    def renaming(src: Any, dst: Any, **options: Any) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
            if error.errno != errno.EXDEV or options or not source.is_dir():
                raise
            if source.parent.stat().st_dev != target.parent.stat().st_dev:
                raise
            if target.exists():
                target.rmdir()  # only an empty one may be replaced
            shutil.copytree(source, target, symlinks=True)
            shutil.rmtree(source)

    return renaming


def _refuse_if_large(path: Any) -> None:
    if (size := _size_of_users(path)) > (_write_limit() or size):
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
    def opening(file: Any, name: Any, mode: str = "r", *args: Any, **more: Any) -> None:
        if mode in ("r+", "a"):
            _refuse_if_large(name)
        usual(file, name, mode, *args, **more)

    usual, h5py.File.__init__ = h5py.File.__init__, opening


def _guard_lmdb(lmdb: Any) -> None:
    def opening(path: Any, *args: Any, **more: Any) -> Any:
        if not more.get("readonly") and len(args) < 3:
            is_folder = more.get("subdir", True)
            _refuse_if_large(Path(os.fsdecode(path), "data.mdb") if is_folder else path)
        return usual(path, *args, **more)

    usual, lmdb.open = lmdb.open, opening


@functools.cache
def _guards() -> dict[str, Callable[[Any], None]]:
    return {
        **{name: functools.partial(turn_off, calls=calls) for name, calls in _FORCED.items()},
        **{name: guard for each in integrations() for name, guard in each.guards.items()},
        "numpy": _map_large_files_read_only,
        "h5py": _guard_hdf5,
        "lmdb": _guard_lmdb,
    }


@functools.cache
def _write_limit() -> int | None:
    """None in a real run, which is left as it is."""
    try:
        instructions = process.read_instructions()
    except OSError:
        return None  # a process that outlived the command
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
            os.rename, os.replace = map(_moving_folders, (os.rename, os.replace))
        for name in _guards():
            AfterImport(name, guard)


def guard(library: Any) -> None:
    """One that is still importing numpy or torch is only half made, and comes here again."""
    if _write_limit() and library.__name__ in _guards():
        with contextlib.suppress(AttributeError):
            _guards()[library.__name__](library)
