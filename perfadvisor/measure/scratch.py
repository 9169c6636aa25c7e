"""A command's temporary folder and child processes, none of which outlive it."""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

_KEEPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")))


class Kept:
    """A process tree under a keeper."""

    def __init__(self, keeper: subprocess.Popen[bytes]) -> None:
        self._keeper = keeper
        self.pid = keeper.pid

    def exit_code(self, wait_seconds: float = 0) -> int | None:
        """The command's exit code, negative for a signal, or None while it runs."""
        try:
            code = self._keeper.wait(wait_seconds)
        except subprocess.TimeoutExpired:
            return None
        return 128 - code if 128 < code < 160 else code

    def kill(self) -> None:
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()
        self._keeper.wait()


class Scratch:
    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="perfadvisor-"))
        # Every keeper holds this pipe too, so the folder goes only after its last writer.
        read_end, self._in_use = os.pipe()
        self._remover = subprocess.Popen(
            [*_KEEPER, "remove", str(self.folder)], stdin=read_end, start_new_session=True
        )
        os.close(read_end)
        self._numbers = itertools.count()
        self._trees: list[Kept] = []
        return self

    def __exit__(self, *_: object) -> None:
        for tree in self._trees:
            tree.kill()
        os.close(self._in_use)
        self._remover.wait()

    def new_folder(self) -> Path:
        folder = self.folder / str(next(self._numbers))
        folder.mkdir()
        return folder

    def start(
        self, command: Sequence[str], variables: Mapping[str, str], output: IO[bytes] | int
    ) -> Kept:
        keeper = subprocess.Popen(
            [*_KEEPER, "run", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=variables,
            pass_fds=[self._in_use],
            start_new_session=True,
        )
        self._trees.append(Kept(keeper))
        return self._trees[-1]
