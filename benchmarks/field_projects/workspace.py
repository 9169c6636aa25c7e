"""Runs a command to its end in a fresh copy of a checkout, with cold caches."""

import contextlib
import os
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from field_projects.projects import HERE, Project

from perfadvisor.process.scratch import ProcessTree, Scratch

_OFFLINE = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MPLBACKEND": "Agg",
    "WANDB_MODE": "disabled",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
}
_CACHES = (
    "HF_DATASETS_CACHE",
    "HF_METRICS_CACHE",
    "HF_MODULES_CACHE",
    "IPYTHONDIR",
    "TMPDIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "XDG_STATE_HOME",
)


@dataclass(frozen=True)
class Run:
    seconds: float
    #: Empty if it ran to its end.
    failure: str


class Workspace:
    """Every copy has the same path, so an absolute path in what was handed over stays right."""

    def __init__(self, project: Project, checkouts: Path, scratch: Scratch, limit: float) -> None:
        self._project, self._scratch, self._limit = project, scratch, limit
        self._checkouts, self._checkout = checkouts, checkouts / project.name
        self._copy = scratch.new_folder() / project.name
        self._caches = scratch.new_folder()
        #: Where commands run.
        self.folder = self._copy / project.subfolder

    def another(self) -> "Workspace":
        return Workspace(self._project, self._checkouts, self._scratch, self._limit)

    def renew(self) -> None:
        for folder in (self._copy, self._caches):
            if folder.exists():
                shutil.rmtree(folder)
        patterns = (".git", "**/__pycache__", *self._project.leftovers)
        left_out = {path for pattern in patterns for path in self._checkout.glob(pattern)}
        shutil.copytree(
            self._checkout,
            self._copy,
            ignore=lambda parent, names: [name for name in names if Path(parent, name) in left_out],
            ignore_dangling_symlinks=True,
        )
        for name in self._project.naming_checkout:
            file = self._copy / name
            file.write_text(file.read_text().replace(str(self._checkout), str(self._copy)))
        for number in range(len(_CACHES)):
            (self._caches / str(number)).mkdir(parents=True)

    def _variables(self) -> dict[str, str]:
        programs = self._checkouts / "venv" / "bin"
        programs = programs if programs.is_dir() else Path(sys.executable).parent
        variables = {"YOLO_CONFIG_DIR": str(self._checkouts / ".yolo"), **os.environ, **_OFFLINE}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        variables["PATH"] = f"{programs}{os.pathsep}{variables.get('PATH', os.defpath)}"
        # Short names, since loader workers put sockets in TMPDIR.
        return variables | {name: str(self._caches / str(n)) for n, name in enumerate(_CACHES)}

    def with_notebook_runner(self, command: Sequence[str]) -> list[str]:
        """The command with its notebook, if it has one, given to `run_notebook.py`."""
        at = next((n for n, word in enumerate(command) if word.endswith(".ipynb")), None)
        if at is None:
            return list(command)
        before = list(command[:at])
        if not before or before[-1] == "--":
            before.append("python")
        original = self._checkout / self._project.subfolder / self._project.command[0]
        cells = map(str, self._project.failing_cells)
        return [*before, str(HERE / "run_notebook.py"), command[at], str(original), *cells]

    def start(self, command: Sequence[str], log: Path) -> "Running":
        with log.open("wb", buffering=0) as output:
            output.write(f"$ {shlex.join(command)}\n".encode())
            began = time.monotonic()
            in_folder = ["env", "-C", str(self.folder), *command]
            tree = self._scratch.start(in_folder, self._variables(), output)
        return Running(tree, self._limit, time.monotonic() - began)

    def run(self, command: Sequence[str], log: Path) -> Run:
        run = self.start(command, log).go_on(self._limit)
        assert run is not None
        return run


@dataclass
class Running:
    """A command whose clock runs only while it does."""

    tree: ProcessTree
    limit: float
    seconds: float
    _paused: list[psutil.Process] = field(default_factory=list)

    def pause(self) -> None:
        keeper = psutil.Process(self.tree.pid)
        while new := [p for p in keeper.children(recursive=True) if p not in self._paused]:
            self._paused += new
            for process in new:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()

    def go_on(self, seconds: float) -> Run | None:
        """None if it has not ended after that long, and is paused."""
        began = time.monotonic()
        while self._paused:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._paused.pop().resume()
        code = self.tree.exit_code(seconds)
        self.seconds += time.monotonic() - began
        if code is None and self.seconds < self.limit:
            with contextlib.suppress(psutil.NoSuchProcess):  # it has just ended
                self.pause()
            return None
        self.tree.kill()
        if code is None:
            return Run(self.seconds, f"was stopped after {self.limit:g} s")
        return Run(self.seconds, f"ended with code {code}" if code else "")
