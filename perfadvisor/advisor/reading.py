"""From the paths that were given to timelines, one after another."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from perfadvisor.advisor.kineto import NotATrace, read_kineto, too_large
from perfadvisor.advisor.nsight import read_nsight, read_report
from perfadvisor.advisor.timeline import MAX_BYTES, Timeline
from perfadvisor.errors import BadInput

SUFFIXES = (".json", ".json.gz", ".sqlite", ".nsys-rep")
_GZIP, _SQLITE = b"\x1f\x8b", b"SQLite format 3"
#: Deflate cannot do better, so a larger size in the last bytes of a file means it is cut off.
_BEST_RATIO = 1032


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
            if MAX_BYTES < int.from_bytes(file.read(), "little") < _BEST_RATIO * size:
                raise too_large(path, "is cut off, or unpacks to")
    if start == _SQLITE:
        yield from read_nsight(path, path.name)
    elif size and path.suffix in (".nsys-rep", ".qdrep"):
        yield from read_report(path)
    else:
        yield read_kineto(path, start.startswith(_GZIP))


def _read_folder(folder: Path, warn: Callable[[str], None]) -> Iterator[Timeline]:
    files = sorted(p for p in folder.iterdir() if p.name.endswith(SUFFIXES) and p.name[0] != ".")
    found = False
    for file in files:
        if file.suffix == ".nsys-rep" and file.with_suffix(".sqlite") in files:
            continue
        try:
            yield from _read_file(file)
            found = True
        except NotATrace:
            warn(f"{file.name} is not a trace, and was passed over.")
    if not found:
        raise BadInput(f"{folder} has no trace in it. Traces end in {', '.join(SUFFIXES)}.")


def read_timelines(paths: Sequence[Path], warn: Callable[[str], None]) -> Iterator[Timeline]:
    for path in dict.fromkeys(paths):
        try:
            yield from _read_folder(path, warn) if path.is_dir() else _read_file(path)
        except OSError as error:
            raise BadInput(f"cannot read {error.filename or path}: {error.strerror}.") from None
