"""Keeps a measured script from doing what its sandbox cannot stop, or would pay dearly for."""

from __future__ import annotations

import contextlib
import errno
import functools
import inspect
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any

from perfadvisor.protocol import INSTRUCTIONS_FILE
from perfadvisor.worker import process
from perfadvisor.worker.probe.importing import holders_of
from perfadvisor.worker.probe.startup import AfterImport

#: A larger file is not copied for the sake of being mapped.
MOST_MAPPED_BYTES = 2**24
_HUB_WRITES = re.compile(
    "(create|delete|upload|preupload|update|move|copy|duplicate|sync|batch|super|permanently|add"
    "|merge|comment)_"
)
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


class _NotSent(str):
    """Stands for what the Hub would have answered: a repository, a commit, or a future of one."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> _NotSent:
        return self


def _forcing(function: Any, forced: dict[str, Any] | None) -> Callable[..., Any]:
    @functools.wraps(function)
    def harmless(*args: Any, **kwargs: Any) -> Any:
        if forced is None:
            names = [kwargs.get("repo_id"), *args, "not-sent"]
            return _NotSent(next(each for each in names if isinstance(each, str)))
        given = inspect.signature(function).bind_partial(*args, **kwargs)
        given.arguments.update(forced)
        return function(*given.args, **given.kwargs)

    return harmless


def _turn_off(calls: dict[str, dict[str, Any] | None], library: Any) -> None:
    for path, forced in calls.items():
        *classes, name = path.split(".")
        with contextlib.suppress(AttributeError):  # another release of it
            owner = functools.reduce(getattr, classes, library)
            setattr(owner, name, ours := _forcing(original := getattr(owner, name), forced))
            for module, bound_to in holders_of(name, original):
                setattr(module, name, ours if bound_to is None else MethodType(ours, bound_to))


def _stop_uploads(api: Any) -> None:
    _turn_off({f"HfApi.{name}": None for name in filter(_HUB_WRITES.match, vars(api.HfApi))}, api)


def _size_of_users(path: Any) -> int:
    """Of a file that this run has not written, and so would have to copy."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        about = Path(os.fsdecode(path)).stat()
        began = (process.own_folder() / INSTRUCTIONS_FILE).stat().st_mtime
        return about.st_size if about.st_mtime < began else 0
    return 0


def _map_privately(numpy: Any) -> None:
    """numpy maps a file for writing unless it is told otherwise, and most scripts only read."""
    make = numpy.memmap.__new__

    def mapped(kind: Any, filename: Any, dtype: Any = "u1", *args: Any, **more: Any) -> Any:
        if args or "mode" in more or _size_of_users(filename) <= MOST_MAPPED_BYTES:
            return make(kind, filename, dtype, *args, **more)
        try:
            return make(kind, filename, dtype, "c", **more)
        except OSError:  # it is larger than the memory, which a private mapping may not be
            return make(kind, filename, dtype, "r", **more)
        except ValueError:  # it is to grow
            return make(kind, filename, dtype, **more)

    numpy.memmap.__new__ = staticmethod(mapped)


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


_GUARDS: dict[str, Callable[[Any], None]] = {
    **{name: functools.partial(_turn_off, calls) for name, calls in _FORCED.items()},
    "huggingface_hub.hf_api": _stop_uploads,
    "numpy": _map_privately,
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
        for name in _GUARDS:
            AfterImport(name, guard)


def guard(library: Any) -> None:
    """One that is still importing numpy or torch is only half made, and comes here again."""
    if _write_limit() and library.__name__ in _GUARDS:
        with contextlib.suppress(AttributeError):
            _GUARDS[library.__name__](library)
