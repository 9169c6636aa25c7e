"""Detects source files that change during a measurement: modules, configs and plugin files."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from perfadvisor.errors import Failure
from perfadvisor.files import is_our_output
from perfadvisor.results.places import shown_path


class SourceChanged(Failure):
    def __init__(self, file: str) -> None:
        super().__init__(
            f"{file} was changed while it was being measured, so nothing is recommended. "
            "Run the command again."
        )


def _checksum(file: str) -> str:
    """Return "" for a file that cannot be read, so that deleting one counts as a change."""
    with contextlib.suppress(OSError), Path(file).open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
    return ""


def files_named_in(command: str) -> list[str]:
    """Return the shell scripts and @argument files in a command, which no import would reveal."""
    matches = re.findall(r"(?:@|^\./)([^\s'\"]+)|([^\s'\"]+\.(?:sh|bash|slurm))\b", command)
    return [str(Path("".join(groups)).absolute()) for groups in matches]


class Sources:
    """The checksums of the files that a measurement depends on."""

    def __init__(self) -> None:
        self._began = time.time()
        self.checksums: dict[str, str] = {}

    def add(self, files: Iterable[str]) -> None:
        """Track files that a worker has already run.

        Raises `SourceChanged` if one was modified since this command began, because the worker may
        have run the older version.
        """
        for file in filter(os.path.isfile, files):
            if is_our_output(Path(file)):
                continue
            self.checksums[shown_path(file)] = _checksum(file)
            if self._began < Path(file).stat().st_mtime <= time.time():
                raise SourceChanged(shown_path(file))

    def require_unchanged(self) -> None:
        for file, checksum in self.checksums.items():
            if _checksum(file) != checksum:
                raise SourceChanged(file)
