"""Keeps a measured script from doing what its sandbox cannot stop, or would pay dearly for."""

from __future__ import annotations

import contextlib
import errno
import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any

from perfadvisor.worker.probe.importing import holders_of
from perfadvisor.worker.probe.startup import AfterImport

#: A larger file is not copied for the sake of being mapped.
MOST_MAPPED_BYTES = 2**24
_HUB_WRITES = """create_repo create_commit create_branch create_tag upload_file upload_folder
    upload_large_folder preupload_lfs_files delete_repo delete_file delete_files delete_folder
    delete_branch delete_tag super_squash_history update_repo_settings move_repo"""
#: Variables turn these off, but an argument in the script wins over those. None: it is not called.
_FORCED: dict[str, dict[str, dict[str, Any] | None]] = {
    "wandb": {"init": {"mode": "disabled"}, "login": None},
    "mlflow": {"set_tracking_uri": None, "MlflowClient.__init__": {"tracking_uri": None}},
    "neptune": {"Run.__init__": {"mode": "offline"}},
    "neptune_scale": {"Run.__init__": {"mode": "offline"}},
    "comet_ml": {"start": {"online": False}},
    "swanlab": {"init": {"mode": "disabled"}},
    "huggingface_hub.hf_api": {f"HfApi.{name}": None for name in _HUB_WRITES.split()},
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


def _size(path: Any) -> int:
    with contextlib.suppress(OSError, TypeError, ValueError):
        return Path(os.fsdecode(path)).stat().st_size
    return 0


def _map_privately(numpy: Any) -> None:
    """numpy maps a file for writing unless it is told otherwise, and most scripts only read."""
    make = numpy.memmap.__new__

    def mapped(
        kind: Any, filename: Any, dtype: Any = "u1", mode: str = "r+", *args: Any, **more: Any
    ) -> Any:
        if mode not in ("r+", "readwrite") or _size(filename) <= MOST_MAPPED_BYTES:
            return make(kind, filename, dtype, mode, *args, **more)
        try:
            return make(kind, filename, dtype, "c", *args, **more)
        except OSError:  # it is larger than the memory, which a private mapping may not be
            return make(kind, filename, dtype, "r", *args, **more)

    numpy.memmap.__new__ = staticmethod(mapped)


def _refuse_large_copies(limit: int) -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open":
            return
        path, _, flags = arguments
        is_in_place = flags & (os.O_WRONLY | os.O_RDWR) and not flags & (os.O_TRUNC | os.O_EXCL)
        if is_in_place and (size := _size(path)) > limit:
            raise OSError(
                errno.EFBIG,
                f"{os.fsdecode(path)} is opened for writing, so a measuring run would have to copy "
                f"its {size / 2**30:.1f} GiB. Open it read-only, or raise --write-limit",
            )

    sys.addaudithook(audit)


def _keep_terminal_size() -> None:
    """Its output goes to a log, but its input is a terminal of the user's size."""
    ask = os.get_terminal_size
    os.get_terminal_size = lambda fd=1, /: ask(fd if os.isatty(fd) or not os.isatty(0) else 0)  # type: ignore[assignment]


def install(write_limit: int) -> None:
    for name, calls in _FORCED.items():
        AfterImport(name, functools.partial(_turn_off, calls))
    AfterImport("numpy", _map_privately)
    _refuse_large_copies(write_limit)
    _keep_terminal_size()
