"""Saving results without being asked, and reading them again."""

import contextlib
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from perfadvisor.errors import BadInput
from perfadvisor.files import require_writable, state_folder, write_atomically
from perfadvisor.report.results import (
    SCHEMA,
    LadderResult,
    Result,
    RunResult,
    SearchResult,
    TrainResult,
)

MAX_RESULT_BYTES = 100 * 2**20  # an hour of rounds is about 10 MiB
Timed = LadderResult | RunResult | TrainResult
_KINDS: dict[str, type[Timed]] = {
    "ladder": LadderResult,
    "run": RunResult,
    "train": TrainResult,
    "search": SearchResult,
}


def read_result(path: Path) -> Timed:
    advice = "Give a file that `ladder`, `run` or `train` wrote."
    try:
        with (path / "result.json" if path.is_dir() else path).open("rb") as file:
            content = file.read(MAX_RESULT_BYTES + 1)
        if len(content) > MAX_RESULT_BYTES:
            raise BadInput(f"{path} is over {MAX_RESULT_BYTES // 2**20} MiB. {advice}")
        stored = json.loads(content)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. {advice}") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply to be a result. {advice}") from None
    except ValueError as error:
        raise BadInput(f"{path} is not whole JSON ({error}). {advice}") from None
    schema = stored.get("schema") if isinstance(stored, dict) else None
    if not isinstance(schema, int) or schema < 1:
        raise BadInput(f"{path} is not a perfadvisor result: it has no schema number. {advice}")
    if schema > SCHEMA:
        raise BadInput(
            f"{path} has schema {schema}, from a newer perfadvisor; this one reads up to schema "
            f"{SCHEMA}. Upgrade perfadvisor."
        )
    kind = str(stored.get("kind"))
    if kind not in _KINDS:
        raise BadInput(f"{path} is a result of the kind {kind!r}. {advice}")
    try:
        return _KINDS[kind].model_validate(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise BadInput(f"{path} is damaged at {where}: {fault['msg']}. {advice}") from None


class Folder:
    """One command's result and logs. It is locked while the command runs."""

    def __init__(self, path: Path, copy: Path | None = None) -> None:
        import fcntl  # here, so that reading results works on any system

        self.path = path
        self.result_file = path / "result.json"
        self._copy = copy
        self._lock = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise
        except OSError:  # some cluster file systems have no locks
            pass

    @classmethod
    def create(cls, kind: str, copy: Path | None) -> Self:
        if copy:
            require_writable(copy)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{kind}-{secrets.token_hex(2)}"
        path = state_folder() / name
        try:
            path.mkdir(parents=True)
        except OSError as error:
            raise BadInput(
                f"cannot save results in {path.parent}: {error.strerror}. "
                "Set XDG_STATE_HOME to a writable folder."
            ) from None
        return cls(path, copy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()  # only if nothing was saved
        os.close(self._lock)

    def save(self, result: Result) -> None:
        content = result.to_json()
        for path in filter(None, (self.result_file, self._copy)):
            write_atomically(path, content)

    def save_log(self, name: str, output: str) -> str:
        number = len(list(self.path.glob("*.log"))) + 1
        path = self.path / f"{number}-{re.sub(r'[^A-Za-z0-9_]+', '_', name)}.log"
        write_atomically(path, output)
        return str(path)


def interrupted_ladders() -> Iterator[tuple[Path, LadderResult]]:
    """Unfinished ladders that nobody is running, the newest first."""
    files = state_folder().glob("*-ladder-*/result.json")
    for file in sorted(files, key=os.path.getmtime, reverse=True):
        try:
            with Folder(file.parent):
                result = read_result(file)
        except (BadInput, OSError):
            continue
        if isinstance(result, LadderResult) and not result.complete:
            yield file.parent, result
