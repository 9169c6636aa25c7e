"""Is staged as `sitecustomize`, so that it runs in every Python process that the command starts.

That reaches each rank under torchrun and mp.spawn, which running the script ourselves would not.
This file imports nothing from perfadvisor until the script imports torch or a library that needs a
guard. It is valid Python 3.6, so that it can refuse an old Python with a clear message.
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
#: These marker files are left in the worker's folder. `TOO_OLD` holds the error message.
SAW_PYTHON, SAW_TORCH, TOO_OLD = "saw-python", "saw-torch", "too-old"
GUARDED = "numpy h5py lmdb wandb mlflow neptune neptune_scale comet_ml swanlab trackio"
#: This variable lists the further packages that the integrations guard.
GUARDED_VARIABLE = "PERFADVISOR_GUARDED"
_MAX_CONFIGS_PER_FOLDER = 20


def why_too_old(name: str, version: str) -> str:
    """Return the error message for a version that is too old, or "" if it is new enough."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST[name]:
        return ""
    needed = "Python {}.{} and torch {}.{}".format(*OLDEST["Python"], *OLDEST["torch"])
    return (
        f"the script's environment has {name} {version}, and perfadvisor needs at least {needed} "
        f"there. Upgrade its {name}"
    )


def _mark(name: str, text: str = "") -> None:
    # A marker only explains why a run failed, so a failure to write one must not break the script.
    with contextlib.suppress(OSError):
        Path(os.environ["PERFADVISOR_WORKER"], name).write_text(text)


def _require(name: str, version: str) -> None:
    refusal = why_too_old(name, version)
    if refusal:
        _mark(TOO_OLD, refusal)
        os._exit(2)


def _before_torch() -> None:
    # This is not checked sooner, since a wrapper such as `conda run` may use an old Python itself.
    _require("Python", platform.python_version())
    _mark(SAW_TORCH)
    hooks.postpone_full_collections()  # until the first backward pass or fork


def _after_torch(torch: Any) -> None:
    _require("torch", torch.__version__)
    importlib.import_module("perfadvisor.worker.probe.attach").attach()


def _guard(library: Any) -> None:
    """Install the side-effect guards as soon as a guarded library is imported.

    This cannot wait for torch: a script may send data or open a large file before it imports torch,
    or in a process that never does.
    """
    if sys.version_info >= OLDEST["Python"]:
        guards = importlib.import_module("perfadvisor.worker.probe.side_effect_guards")
        guards.install()
        guards.guard(library)


def _keep_terminal_size() -> None:
    """Let the script see the size of the user's terminal, although its output goes to a log.

    Its standard input is a pseudo-terminal of that size. Nobody types there, so `isatty` denies
    that it is a terminal.
    """
    get_size, is_terminal = os.get_terminal_size, os.isatty
    os.get_terminal_size = lambda fd=1: get_size(fd if is_terminal(fd) or not is_terminal(0) else 0)  # type: ignore[assignment]
    os.isatty = lambda fd: fd != 0 and is_terminal(fd)  # type: ignore[assignment]
    sys.stdin.isatty = lambda: False  # type: ignore[method-assign]


class _ImportRecorder:
    """An import finder that finds nothing, but records each import for the fork server to repeat.

    The first line of the notes has the command, its working directory and its cores. Every other
    line has a module, its file, and the environment variables that changed. If `path` is a folder,
    each process under a launcher writes its own file there.
    """

    def __init__(self, path: str) -> None:
        self._path, self._pid = path, os.getpid()
        if Path(path).is_dir():
            self._path = f"{path}/{time.monotonic():020.6f}"
        else:
            del os.environ["PERFADVISOR_NOTE_IMPORTS"]
        self._last_module = ""
        self._recorded_variables = self._variables = dict(os.environ)
        words = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[1:-1]
        self._write([[sys.executable, *words], str(Path.cwd()), sorted(os.sched_getaffinity(0))])
        self._write(["os", os.__file__, self._variables])

    def _write(self, note: Any) -> None:
        # A module that is not recorded is not preloaded, and each fork imports it as usual.
        with contextlib.suppress(OSError), Path(self._path).open("ab", buffering=0) as notes:
            notes.write(ascii(note).encode() + b"\n")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        # Only at the next lookup is it known whether the previous module was really imported.
        file = hooks.module_file(self._last_module)
        now, before = self._variables, self._recorded_variables
        if file and os.getpid() == self._pid:
            keys = () if now is before else {*now, *before}
            changes = {key: now.get(key) for key in keys if now.get(key) != before.get(key)}
            self._write([self._last_module, file, changes])
            self._recorded_variables = now
        self._last_module = name
        if "." not in name:
            self._variables = dict(os.environ)


def _note_configs() -> None:
    """Record the config files that the script opens, which it may do before it imports torch."""
    opened = set()  # type: set[str]
    counts = collections.Counter()  # type: collections.Counter[Path]
    setattr(sys, hooks.READ_VARIABLE, opened)

    def note(event: str, arguments: Any) -> None:
        if event != "open" or not str(arguments[0]).endswith(hooks.CONFIG_SUFFIXES):
            return
        path = Path(str(arguments[0])).absolute()
        # A folder with more files of these types holds a data set, not configs.
        if (
            not (arguments[2] & (os.O_WRONLY | os.O_RDWR))
            and counts[path.parent] < _MAX_CONFIGS_PER_FOLDER
        ):
            counts[path.parent] += str(path) not in opened
            opened.add(str(path))

    sys.addaudithook(note)


def _become_fork_server(arguments: str) -> None:
    """Serve forks. This returns only in a sandboxed fork, where Python then runs the script."""
    try:
        importlib.import_module("perfadvisor.script.preloading").serve(
            arguments, _run_hidden_sitecustomize
        )
        _mark(SAW_PYTHON)
        _mark(SAW_TORCH)
        importlib.import_module("perfadvisor.worker.probe.attach").attach()
    except BaseException:
        # If the error propagated, Python would report it and then run the script unprotected.
        try:
            sys.__excepthook__(*sys.exc_info())  # type: ignore[arg-type]
        finally:
            os._exit(1)


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, which this file hides."""
    here = Path(__file__).parent
    elsewhere = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _fork_server = os.environ.pop("PERFADVISOR_FORK_SERVER", "")
    if _fork_server or "PERFADVISOR_WORKER" in os.environ:
        # This goes last on the path, so that the script's own pluggy and plugin packages win.
        sys.path.append(str(Path(__file__).parent.with_name("last")))
    if "PERFADVISOR_TERMINAL" in os.environ and sys.stdin:
        _keep_terminal_size()
    if not _fork_server and "PERFADVISOR_WORKER" in os.environ:
        _mark(SAW_PYTHON)
        for _name in (GUARDED + " " + os.environ.get(GUARDED_VARIABLE, "")).split():
            hooks.AfterImport(_name, _guard)
        hooks.AfterImport("torch", _after_torch, _before_torch)
        if "PERFADVISOR_NOTE_IMPORTS" in os.environ:
            sys.meta_path.insert(0, _ImportRecorder(os.environ["PERFADVISOR_NOTE_IMPORTS"]))
        if "PERFADVISOR_NOTE_CONFIGS" in os.environ and sys.version_info >= OLDEST["Python"]:
            _note_configs()
    if _fork_server:
        _become_fork_server(_fork_server)
    else:
        _run_hidden_sitecustomize()
