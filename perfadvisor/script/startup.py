"""Staged as `sitecustomize`, so that it runs in every Python process that the command starts.

That reaches each rank under torchrun and mp.spawn, which running the script ourselves would not.
It imports nothing of perfadvisor until the script imports torch or a library that needs a guard. It
is written for Python 3.6, so that it can refuse an old one.
"""

import collections
import contextlib
import importlib.machinery
import importlib.util
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import Any

if __name__ == "sitecustomize":
    hooks = importlib.import_module("perfadvisor_import_hooks")

OLDEST = {"Python": (3, 9), "torch": (2, 4)}
#: The files that it leaves in the worker's folder. The last holds the refusal.
SAW_PYTHON, SAW_TORCH, TOO_OLD = "saw-python", "saw-torch", "too-old"
GUARDED = "numpy h5py lmdb wandb mlflow neptune neptune_scale comet_ml swanlab trackio"
#: Names the packages that the integrations guard, beside those.
GUARDED_VARIABLE = "PERFADVISOR_GUARDED"
_MOST_CONFIGS = 20


def why_too_old(name: str, version: str) -> str:
    """Empty if it is new enough."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST[name]:
        return ""
    needed = "Python {}.{} and torch {}.{}".format(*OLDEST["Python"], *OLDEST["torch"])
    return (
        f"the script's environment has {name} {version}, and perfadvisor needs at least {needed} "
        f"there. Upgrade its {name}"
    )


def _mark(name: str, text: str = "") -> None:
    with contextlib.suppress(OSError):
        Path(os.environ["PERFADVISOR_WORKER"], name).write_text(text)


def _require(name: str, version: str) -> None:
    refusal = why_too_old(name, version)
    if refusal:
        _mark(TOO_OLD, refusal)
        os._exit(2)


def _before_torch() -> None:
    # Not sooner: a wrapper such as `conda run` may have an old Python of its own.
    _require("Python", platform.python_version())
    _mark(SAW_TORCH)


def _after_torch(torch: Any) -> None:
    _require("torch", torch.__version__)
    importlib.import_module("perfadvisor.worker.probe.attach").attach()


def _guard(library: Any) -> None:
    """A script may send something, or open a large file, before it imports torch or without it."""
    if sys.version_info >= OLDEST["Python"]:
        harmless = importlib.import_module("perfadvisor.worker.probe.side_effect_guards")
        harmless.install()
        harmless.guard(library)


def _keep_terminal_size() -> None:
    """Its output goes to a log. Its input is a terminal of the user's size, with nobody at it."""
    ask, is_terminal = os.get_terminal_size, os.isatty
    os.get_terminal_size = lambda fd=1: ask(fd if is_terminal(fd) or not is_terminal(0) else 0)  # type: ignore[assignment]
    os.isatty = lambda fd: fd != 0 and is_terminal(fd)  # type: ignore[assignment]
    sys.stdin.isatty = lambda: False  # type: ignore[method-assign]


class _Notes:
    """Finds nothing either: it notes the imports, for a template that is following them.

    The first line has the command, its folder and its cores. Each other has a module, its file,
    and the changed variables. Given a folder, every process under a launcher has a file in it.
    """

    def __init__(self, path: str) -> None:
        self._path, self._pid = path, os.getpid()
        if Path(path).is_dir():
            self._path = f"{path}/{time.monotonic():020.6f}"
        else:
            del os.environ["PERFADVISOR_NOTE_IMPORTS"]
        self._sought = ""
        self._noted = self._variables = dict(os.environ)
        words = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[1:-1]
        self._write([[sys.executable, *words], str(Path.cwd()), sorted(os.sched_getaffinity(0))])
        self._write(["os", os.__file__, self._variables])

    def _write(self, note: Any) -> None:
        with contextlib.suppress(OSError), Path(self._path).open("ab", buffering=0) as notes:
            notes.write(ascii(note).encode() + b"\n")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        # Only now does it show whether the last one was imported, or just looked for.
        file, now, before = hooks.module_file(self._sought), self._variables, self._noted
        if file and os.getpid() == self._pid:
            keys = () if now is before else {*now, *before}
            changes = {key: now.get(key) for key in keys if now.get(key) != before.get(key)}
            self._write([self._sought, file, changes])
            self._noted = now
        self._sought = name
        if "." not in name:
            self._variables = dict(os.environ)


def _note_configs() -> None:
    """From the very start, since a script may read its config before it imports torch."""
    read = set()  # type: set[str]
    counts = collections.Counter()  # type: collections.Counter[Path]
    setattr(sys, hooks.READ_VARIABLE, read)

    def note(event: str, arguments: Any) -> None:
        if event != "open" or not str(arguments[0]).endswith(hooks.CONFIG_SUFFIXES):
            return
        path = Path(str(arguments[0])).absolute()
        # A folder with more of them is a data set.
        if not (arguments[2] & (os.O_WRONLY | os.O_RDWR)) and counts[path.parent] < _MOST_CONFIGS:
            counts[path.parent] += str(path) not in read
            read.add(str(path))

    sys.addaudithook(note)


def _become_fork_server(arguments: str) -> None:
    """Returns only in a fork that has its own protection, and Python goes on to run the script."""
    try:
        importlib.import_module("perfadvisor.script.preloading").serve(arguments, _run_shadowed)
        _mark(SAW_PYTHON)
        _mark(SAW_TORCH)
        importlib.import_module("perfadvisor.worker.probe.attach").attach()
    except BaseException:
        # Python would report the error, and then run the script unprotected.
        try:
            sys.__excepthook__(*sys.exc_info())  # type: ignore[arg-type]
        finally:
            os._exit(1)


def _run_shadowed() -> None:
    here = Path(__file__).parent
    elsewhere = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _fork_server = os.environ.pop("PERFADVISOR_FORK_SERVER", "")
    if _fork_server or "PERFADVISOR_WORKER" in os.environ:
        # Last, so that the script's own pluggy and plugin packages win.
        sys.path.append(str(Path(__file__).parent.with_name("last")))
    if "PERFADVISOR_TERMINAL" in os.environ and sys.stdin:
        _keep_terminal_size()
    if not _fork_server and "PERFADVISOR_WORKER" in os.environ:
        _mark(SAW_PYTHON)
        for _name in (GUARDED + " " + os.environ.get(GUARDED_VARIABLE, "")).split():
            hooks.AfterImport(_name, _guard)
        hooks.AfterImport("torch", _after_torch, _before_torch)
        if "PERFADVISOR_NOTE_IMPORTS" in os.environ:
            sys.meta_path.insert(0, _Notes(os.environ["PERFADVISOR_NOTE_IMPORTS"]))
        if "PERFADVISOR_NOTE_CONFIGS" in os.environ and sys.version_info >= OLDEST["Python"]:
            _note_configs()
    _become_fork_server(_fork_server) if _fork_server else _run_shadowed()
