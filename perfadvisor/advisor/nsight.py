"""Reads the SQLite export of an Nsight Systems report, one process at a time."""

import contextlib
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from perfadvisor.advisor.timeline import Builder, Kind, Timeline
from perfadvisor.errors import BadInput

_KERNELS, _RANGES = "CUPTI_ACTIVITY_KIND_KERNEL", "NVTX_EVENTS"
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_NAMED = "(SELECT value FROM StringIds WHERE id = {})"
# This SQL names a copy as the PyTorch profiler does. The numbers are CUPTI's.
_COPY_NAME = """'Memcpy ' || CASE copyKind WHEN 1 THEN 'HtoD' WHEN 2 THEN 'DtoH' WHEN 8 THEN 'DtoD'
    WHEN 10 THEN 'PtoP' ELSE 'other' END
    || CASE WHEN copyKind IN (1, 2) AND 0 IN (srcKind, dstKind) THEN ' (Pageable)' ELSE '' END"""
#: For each table: the kind of its events, their name, and the column that has their process.
_TABLES = {
    _KERNELS: (Kind.KERNEL, _NAMED.format("demangledName"), "globalPid"),
    _GRAPHS: (Kind.KERNEL, "'CUDA graph'", "globalPid"),
    "CUPTI_ACTIVITY_KIND_MEMCPY": (Kind.COPY, _COPY_NAME, "globalPid"),
    "CUPTI_ACTIVITY_KIND_MEMSET": (Kind.COPY, "'Memset'", "globalPid"),
    "CUPTI_ACTIVITY_KIND_RUNTIME": (Kind.CALL, _NAMED.format("nameId"), "globalTid"),
    _RANGES: (Kind.RANGE, f"coalesce(text, {_NAMED.format('textId')})", "globalTid"),
}
# emit_nvtx appends numbers to an operator's name, and a CUDA call's name ends in its version.
_SUFFIX = re.compile(r", (?:op_id|seq|sizes|stashed seq) = .*|_v\d+$", re.DOTALL)
_IS_OPERATOR = re.compile(r", (?:op_id|seq|stashed seq) = |^aten::")


def _full_table(database: sqlite3.Connection, table: str) -> str:
    """Return SQL for the table, with a stand-in for each column that this nsys version lacks."""
    present = {row[1] for row in database.execute(f"PRAGMA table_info({table})")}
    placeholders = dict.fromkeys(("text", "textId", "srcKind", "dstKind", "correlationId"), "NULL")
    if "deviceId" in present:
        placeholders["globalPid"] = "deviceId << 24"
    if "shortName" in present:
        placeholders["demangledName"] = "shortName"
    added = "".join(
        f", {value} AS {name}" for name, value in placeholders.items() if name not in present
    )
    return f"(SELECT *{added} FROM {table})"


def _read_process(
    database: sqlite3.Connection, tables: set[str], process: int, name: str
) -> Timeline:
    builder = Builder()
    for table in sorted(tables & set(_TABLES)):
        kind, naming, owner = _TABLES[table]
        rows = database.execute(
            f"""SELECT coalesce({naming}, ''), {owner}, start / 1e3, (end - start) / 1e3,
                {0 if table == _RANGES else "coalesce(correlationId, 0)"}
                FROM {_full_table(database, table)} WHERE {owner} >> 24 = ? AND end IS NOT NULL""",
            [process],
        )
        builder.add(
            (
                Kind.OPERATOR if kind == Kind.RANGE and _IS_OPERATOR.search(text) else kind,
                builder.names[text if kind == Kind.KERNEL else _SUFFIX.sub("", text)],
                builder.threads[thread],
                *(start, length, correlation),
            )
            for text, thread, start, length, correlation in rows
        )
    return builder.finish(name)


def _processes(database: sqlite3.Connection, tables: set[str]) -> list[int]:
    """Return the processes that used a GPU, in GPU order, or else those with NVTX ranges."""
    rows = [
        row
        for table in sorted(tables & {_KERNELS, _GRAPHS})
        for row in database.execute(
            f"SELECT min(deviceId), globalPid >> 24 FROM {_full_table(database, table)} GROUP BY 2"
        )
    ]
    if not rows and _RANGES in tables:
        query = f"SELECT DISTINCT 0, globalTid >> 24 FROM {_RANGES} WHERE end IS NOT NULL"
        rows = database.execute(query).fetchall()
    return list(dict.fromkeys(process for _, process in sorted(r for r in rows if None not in r)))


def read_nsight(path: Path, name: str) -> Iterator[Timeline]:
    address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            tables = {table for [table] in listed}
            if "StringIds" not in tables or not (processes := _processes(database, tables)):
                raise BadInput(
                    f"{name} has no kernels or NVTX ranges from Nsight Systems: no rows in "
                    f"{_KERNELS} or {_RANGES}. Record with nsys profile --trace=cuda,nvtx."
                )
            gpu = None
            # The GPU's name is only a label, and an export may lack its table or its row.
            with contextlib.suppress(sqlite3.OperationalError, TypeError):
                [gpu] = database.execute("SELECT name FROM TARGET_INFO_GPU").fetchone()
            for process in processes:
                timeline = _read_process(database, tables, process, name)
                timeline.gpu = gpu
                yield timeline
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise BadInput(
            f"{name} is cut off, damaged, or not an export of nsys ({error}). Export it again."
        ) from None


def read_report(path: Path) -> Iterator[Timeline]:
    """Read a .nsys-rep file. Its format is closed, so nsys must export it to SQLite first."""
    from perfadvisor.process.scratch import Scratch

    if not (nsys := shutil.which("nsys")):
        raise BadInput(
            f"reading {path} needs nsys, which is not on PATH. Install Nsight Systems, or run "
            "`nsys export --type sqlite` on a machine that has it, and give the exported file."
        )
    with Scratch() as scratch:
        export, log = scratch.folder / "export.sqlite", scratch.folder / "log"
        command = [nsys, "export", "--type=sqlite", f"--output={export}", str(path.resolve())]
        with log.open("wb") as output:
            tree = scratch.start(command, {**os.environ, "TMPDIR": str(scratch.folder)}, output)
        while (code := tree.exit_code(wait_seconds=1)) is None:
            pass
        if code or not export.exists():
            log_tail = " ".join(log.read_text(errors="replace").split())[-200:]
            raise BadInput(
                f"nsys cannot export {path} ({log_tail}). It may be cut off, or too new."
            )
        yield from read_nsight(export, path.name)
