"""Ties a measurement to the files that ran: the script's modules and configs, and plugin files."""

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
    with contextlib.suppress(OSError), Path(file).open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
    return ""


def named_in(command: str) -> list[str]:
    """Its shell scripts and its files of arguments, which Python does not import."""
    found = re.findall(r"(?:@|^\./)([^\s'\"]+)|([^\s'\"]+\.(?:sh|bash|slurm))\b", command)
    return [str(Path("".join(each)).absolute()) for each in found]


class Sources:
    def __init__(self) -> None:
        self._began = time.time()
        self.checksums: dict[str, str] = {}

    def add(self, files: Iterable[str]) -> None:
        """They have already run, so one that is newer than this command may not be what ran."""
        for file in (f for f in filter(os.path.isfile, files) if not is_our_output(Path(f))):
            self.checksums[shown_path(file)] = _checksum(file)
            if self._began < Path(file).stat().st_mtime <= time.time():
                raise SourceChanged(shown_path(file))

    def require_unchanged(self) -> None:
        for file, checksum in self.checksums.items():
            if _checksum(file) != checksum:
                raise SourceChanged(file)
