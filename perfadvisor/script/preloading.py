"""Makes the script's own interpreter a template, before it runs the script's first line.

It follows the notes of the script's first run, and imports the same libraries, but none of the
user's modules. Each fork then runs the whole script as Python would have, with those imports done.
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
from perfadvisor.protocol import ARGUMENTS_VARIABLE, FOLDER_VARIABLE, NOTING_VARIABLE
from perfadvisor.script.sandbox.plan import IN_MEMORY_VARIABLE, SandboxPlan
from perfadvisor.script.sandbox.running import Overlays
from perfadvisor.worker.probe.import_hooks import module_file
from perfadvisor.worker.process import is_user_file, own_folder

_OF_ONE_WORKER = (
    FOLDER_VARIABLE,
    NOTING_VARIABLE,
    "TMPDIR",
    "MLFLOW_TRACKING_URI",
    IN_MEMORY_VARIABLE,
)
END_OF_NOTES = b"None\n"


def _follow(path: Path) -> Iterator[Any]:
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
    """Returns the file of each of the script's modules, its own included."""
    files: dict[str, str] = {}
    before_the_script: dict[str, Any] = {}
    for name, file, changes in _follow(notes):
        # A library may read a variable only once, as torch does OMP_NUM_THREADS.
        for key in changes.keys() - _OF_ONE_WORKER:
            # The first note has those that the interpreter started with.
            if files and os.environ.get(key) != changes[key]:
                before_the_script.setdefault(key, os.environ.get(key))
            _set_variable(key, changes[key])
        files[name] = file
        if not is_user_file(file) and not is_user_file(files.get(name.split(".")[0], file)):
            with contextlib.suppress(Exception):  # some can be imported only by their own library
                importlib.import_module(name)
    for key, value in before_the_script.items():  # each fork's script sets them again
        _set_variable(key, value)
    return files


def _compile_own_modules(files: dict[str, str]) -> None:
    """What a fork compiles is thrown away with its layer, so each would do it again."""
    compiled, compile_source = {}, SourceFileLoader.source_to_code
    for name, file in files.items():
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if is_user_file(file) and file.endswith(".py"):
                loader = SourceFileLoader(name, file)
                compiled[file, loader.get_data(file)] = loader.get_code(name)

    def source_to_code(loader: Any, data: Any, path: Any, *args: Any, **options: Any) -> Any:
        known = compiled.get((path, data)) if isinstance(data, bytes) else None
        return known or compile_source(loader, data, path, *args, **options)

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign,assignment]


def _require_faithful(files: dict[str, str]) -> None:
    for name, file in files.items():
        # A library may put another of its files in a module's place, so its package decides.
        is_settled = "." in name and name.partition(".")[0] in files
        mine = module_file(name)
        if mine and (is_user_file(file) or (mine != file and not is_settled)):
            sys.exit(f"the script finds another module named {name}")
    if threading.active_count() > 1:
        sys.exit("an import started a thread, which a fork would lack")


def serve(arguments: str, run_own_sitecustomize: Callable[[], None]) -> None:
    """Returns in each fork."""
    file, plan, requests = json.loads(arguments)
    own = Path(tempfile.mkdtemp(dir=Path(file).parent))
    (overlays := Overlays()).mount_new_layers(SandboxPlan(*json.loads(plan)), own)
    run_own_sitecustomize()
    with importing():
        files = _import_as_the_script_does(Path(file))
        _compile_own_modules(files)
    _require_faithful(files)
    fork_on_request(requests)
    overlays.hand_to_script(own_folder())
    if changed := os.environ.pop(ARGUMENTS_VARIABLE, None):
        count, words = json.loads(changed)
        sys.argv[len(sys.argv) - count :] = words
