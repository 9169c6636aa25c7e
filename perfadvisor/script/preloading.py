"""Turns the script's own interpreter into a fork server, before the script's first line runs.

The server follows the notes from the script's first run, and imports the same libraries but none of
the user's modules. Each fork then runs the whole script as usual, with those imports already done.
"""

import ast
import contextlib
import importlib
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from perfadvisor.process.fork_server import fork_on_request, importing
from perfadvisor.protocol import ARGUMENTS_VARIABLE, FOLDER_VARIABLE, IMPORT_LOG_VARIABLE
from perfadvisor.script.sandbox.plan import IN_MEMORY_VARIABLE, SandboxPlan
from perfadvisor.script.sandbox.running import Overlays
from perfadvisor.worker.probe.import_hooks import module_file
from perfadvisor.worker.process import is_user_file, own_folder

#: These variables differ for each worker, so the fork server does not copy them from the notes.
_PER_WORKER_VARIABLES = (
    FOLDER_VARIABLE,
    IMPORT_LOG_VARIABLE,
    "TMPDIR",
    "MLFLOW_TRACKING_URI",
    IN_MEMORY_VARIABLE,
)
END_OF_NOTES = b"None\n"


def _follow(path: Path) -> Iterator[Any]:
    """Yield the notes as they are written, like `tail -f`, until `END_OF_NOTES`."""
    line = b""
    with path.open("rb") as notes:
        notes.readline()
        while (line := line + notes.readline()) != END_OF_NOTES:
            if line.endswith(b"\n"):
                yield ast.literal_eval(line.decode())
                line = b""
            else:
                time.sleep(0.02)


def _set_variable(key: str, value: Any) -> None:
    os.environ.pop(key, None)
    if value is not None:
        os.environ[key] = value


def _import_as_the_script_does(notes: Path) -> dict[str, str]:
    """Import the script's libraries in its order. Return the file of every module that it uses."""
    files: dict[str, str] = {}
    before_the_script: dict[str, Any] = {}
    for name, file, changes in _follow(notes):
        # A library may read a variable only once, as torch does OMP_NUM_THREADS.
        for key in changes.keys() - _PER_WORKER_VARIABLES:
            # The first note holds the variables that the interpreter started with, which stay set.
            if files and os.environ.get(key) != changes[key]:
                before_the_script.setdefault(key, os.environ.get(key))
            _set_variable(key, changes[key])
        files[name] = file
        if not is_user_file(file) and not is_user_file(files.get(name.split(".")[0], file)):
            with contextlib.suppress(
                Exception
            ):  # some modules work only if their library imports them
                importlib.import_module(name)
    for key, value in before_the_script.items():  # each fork's script sets them again
        _set_variable(key, value)
    return files


def _compile_user_modules(files: dict[str, str]) -> None:
    """Compile the user's modules once, since each fork's bytecode is discarded with its overlay."""
    compiled, compile_source = {}, SourceFileLoader.source_to_code
    for name, file in files.items():
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # each fork then compiles it
            if is_user_file(file) and file.endswith(".py"):
                loader = SourceFileLoader(name, file)
                compiled[file, loader.get_data(file)] = loader.get_code(name)

    def source_to_code(loader: Any, data: Any, path: Any, *args: Any, **options: Any) -> Any:
        known = compiled.get((path, data)) if isinstance(data, bytes) else None
        return known or compile_source(loader, data, path, *args, **options)

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign,assignment]


def _require_same_as_fresh_start(files: dict[str, str]) -> None:
    """Exit if a fork would not behave like a fresh start of the script."""
    for name, file in files.items():
        # A library may swap a submodule for another of its files, so only its package is compared.
        is_submodule = "." in name and name.partition(".")[0] in files
        loaded = module_file(name)
        if loaded and (is_user_file(file) or (loaded != file and not is_submodule)):
            sys.exit(f"the script finds another module named {name}")
    if threading.active_count() > 1:
        sys.exit("an import started a thread, which a fork would not inherit")


def serve(arguments: str, run_own_sitecustomize: Callable[[], None]) -> None:
    """Preload the script's libraries, and fork on request. This returns only in the forks."""
    file, plan, requests = json.loads(arguments)
    server_folder = Path(tempfile.mkdtemp(dir=Path(file).parent))
    overlays = Overlays()
    overlays.mount_new_layers(SandboxPlan(*json.loads(plan)), server_folder)
    run_own_sitecustomize()
    with importing():
        files = _import_as_the_script_does(Path(file))
        _compile_user_modules(files)
    _require_same_as_fresh_start(files)
    fork_on_request(requests)
    overlays.confine_script(own_folder())
    if changed := os.environ.pop(ARGUMENTS_VARIABLE, None):
        count, words = json.loads(changed)
        sys.argv[len(sys.argv) - count :] = words
