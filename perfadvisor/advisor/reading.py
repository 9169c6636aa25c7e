"""Finds the traces in the given files and folders, and reads them one at a time."""

import contextlib
import gzip
import itertools
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from perfadvisor.advisor.kineto import NotATrace, read_kineto, too_large
from perfadvisor.advisor.nsight import read_nsight, read_report
from perfadvisor.advisor.timeline import MAX_BYTES, Timeline
from perfadvisor.errors import BadInput

SUFFIXES = (".json", ".json.gz", ".sqlite", ".nsys-rep")
#: The search for traces goes this many folders down, with at most this many files on each level.
MAX_DEPTH, MAX_ENTRIES = 4, 20_000
MAX_NAMED = 20
_GZIP, _SQLITE = b"\x1f\x8b", b"SQLite format 3"
#: A gzip file ends with its unpacked size. If that implies a higher ratio, the file is cut off.
_MAX_DEFLATE_RATIO = 1032


def _refuse_if_it_unpacks_too_far(path: Path) -> None:
    """Measure a gzip file by unpacking it, which is far quicker than parsing it.

    The size at the end of the file is not enough, since it is stored modulo 4 GiB.
    """
    # Damage is ignored here, because `read_kineto` meets it next and reports it.
    with contextlib.suppress(EOFError, gzip.BadGzipFile, zlib.error), gzip.open(path) as file:
        while file.read(2**20):
            if file.tell() > MAX_BYTES:
                raise too_large(path, "unpacks to")


def _read_file(path: Path) -> Iterator[Timeline]:
    size = path.stat().st_size
    if not path.is_file():
        raise BadInput(f"{path} is not a regular file. Save the trace, and give its name.")
    if size > MAX_BYTES:
        raise too_large(path, "is")
    with path.open("rb") as file:
        start = file.read(len(_SQLITE))
        if start.startswith(_GZIP) and size > 4:
            file.seek(-4, os.SEEK_END)
            if MAX_BYTES < int.from_bytes(file.read(), "little") < _MAX_DEFLATE_RATIO * size:
                raise too_large(path, "is cut off, or unpacks to")
            if _MAX_DEFLATE_RATIO * size > MAX_BYTES:
                _refuse_if_it_unpacks_too_far(path)
    if start == _SQLITE:
        yield from read_nsight(path, path.name)
    elif size and path.suffix.lower() in (".nsys-rep", ".qdrep"):
        yield from read_report(path)
    else:
        yield read_kineto(path, start.startswith(_GZIP))


def _read_all(files: list[Path], warn: Callable[[str], None]) -> Iterator[Timeline]:
    for file in files:
        if file.suffix == ".nsys-rep" and file.with_suffix(".sqlite") in files:
            continue  # its export is read instead
        try:
            yield from _read_file(file)
        except NotATrace:
            warn(f"{file.name} is not a trace, so it was skipped.")


def _read_folder(folder: Path, warn: Callable[[str], None]) -> Iterator[Timeline]:
    """Read the nearest level of the folder that has traces.

    Subfolders are searched because TensorBoard keeps each run's traces in a folder of its own.
    """
    level = [folder]
    has_traces = False
    unread: list[str] = []
    for _ in range(MAX_DEPTH + 1):
        inside = (path for parent in level for path in parent.iterdir() if path.name[0] != ".")
        entries = sorted(itertools.islice(inside, MAX_ENTRIES + 1))
        if len(entries) > MAX_ENTRIES:
            raise BadInput(f"{folder} has over {MAX_ENTRIES:,} files. Give the traces' own folder.")
        level = [path for path in entries if path.is_dir()]
        files = [p for p in entries if p.name.lower().endswith(SUFFIXES) and not p.is_dir()]
        for timeline in _read_all(files, warn):
            has_traces = True
            yield timeline
        handled = {*files, *([] if has_traces else level)}
        unread += (str(path.relative_to(folder)) for path in entries if path not in handled)
        if has_traces and unread:
            more = f" and {len(unread) - MAX_NAMED:,} more" if len(unread) > MAX_NAMED else ""
            warn(
                f"Not read: {', '.join(unread[:MAX_NAMED])}{more}. In a folder, only the nearest "
                f"files that end in {', '.join(SUFFIXES)} are read."
            )
        if has_traces:
            return
    raise BadInput(
        f"{folder} has no trace in it, or up to {MAX_DEPTH} folders down. "
        f"Traces end in {', '.join(SUFFIXES)}."
    )


def read_timelines(paths: Sequence[Path], warn: Callable[[str], None]) -> Iterator[Timeline]:
    for path in dict.fromkeys(paths):
        try:
            yield from _read_folder(path, warn) if path.is_dir() else _read_file(path)
        except OSError as error:
            raise BadInput(f"cannot read {error.filename or path}: {error.strerror}.") from None
