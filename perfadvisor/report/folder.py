"""Saves every command's result and logs, even if no output file was requested."""

import contextlib
import os
import re
import secrets
import sys
import time
from pathlib import Path
from typing import Self

from perfadvisor.errors import BadInput
from perfadvisor.files import state_folder, write_atomically
from perfadvisor.masking import masked
from perfadvisor.report.outputs import Outputs, invocation
from perfadvisor.results.base import Result


class ResultFolder:
    """The folder for one command's result and logs. It is locked while the command runs."""

    def __init__(self, path: Path, outputs: Outputs | None = None) -> None:
        import fcntl  # This is imported late, so that reading results works on any system.

        self.path = path
        self.result_file = path / "result.json"
        self._outputs = outputs or Outputs()
        self._latest: Result | None = None
        self._lock = os.open(path, os.O_RDONLY)
        self.is_locked = True
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise
        except OSError:  # Some cluster file systems have no locks.
            self.is_locked = False

    @classmethod
    def create(cls, kind: str, outputs: Outputs) -> Self:
        outputs.require_writable()
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{kind}-{secrets.token_hex(2)}"
        path = state_folder() / name
        try:
            path.mkdir(0o700, parents=True)
            path.parent.chmod(0o700)  # This also protects results saved by earlier releases.
        except OSError as error:
            raise BadInput(
                f"cannot save results in {path.parent}: {error.strerror}. "
                "Set XDG_STATE_HOME to a writable folder."
            ) from None
        return cls(path, outputs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()  # This succeeds only if nothing was saved.
        os.close(self._lock)
        if self._latest:  # Pages are written last, since drawing would disturb a measurement.
            self._outputs.write_pages(self._latest)

    def save(self, result: Result) -> None:
        result.invocation = result.invocation or invocation()
        write_atomically(self.result_file, result.to_json(), is_private=True)
        self._latest = result
        self._outputs.write_json(result)

    def print_location(self) -> None:
        if self.result_file.exists():
            print(f"Saved to {self.result_file}", file=sys.stderr)

    def save_log(self, name: str, output: str) -> str:
        number = len(list(self.path.glob("*.log"))) + 1
        path = self.path / f"{number}-{re.sub(r'[^A-Za-z0-9_]+', '_', masked(name))}.log"
        write_atomically(path, masked(output), is_private=True)
        return str(path)
