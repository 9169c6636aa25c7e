"""Makes the script's own interpreter a template, before it runs the script's first line.

It imports the libraries that the script did, and none of the user's modules. Each fork then runs
the whole script as Python would have, and finds those imports done.
"""

import contextlib
import importlib
import json
import os
import sys
import threading
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from perfadvisor.process.template import fork_on_request, importing
from perfadvisor.protocol import FOLDER_VARIABLE, NOTING_VARIABLE, Imports, decode
from perfadvisor.script.sandbox import Overlays
from perfadvisor.worker.process import module_file, own_folder

_OF_ONE_WORKER = (FOLDER_VARIABLE, NOTING_VARIABLE, "TMPDIR", "MLFLOW_TRACKING_URI")


def _import_as_the_script_did(imports: Imports) -> None:
    for name, _, changes in imports.libraries:
        # A library may read a variable only once, as torch does OMP_NUM_THREADS.
        for key, value in changes.items():
            if value is None:
                os.environ.pop(key, None)
            elif key not in _OF_ONE_WORKER:
                os.environ[key] = value
        with contextlib.suppress(Exception):  # some can be imported only by their own library
            importlib.import_module(name)


def _compile_own_modules(imports: Imports) -> None:
    """What a fork compiles is thrown away with its layer, so each would do it again."""
    compiled, compile_source = {}, SourceFileLoader.source_to_code
    for name, file in (each for each in imports.own if each[1].endswith(".py")):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            loader = SourceFileLoader(name, file)
            compiled[file, loader.get_data(file)] = loader.get_code(name)

    def source_to_code(loader: Any, data: Any, path: Any, *args: Any, **options: Any) -> Any:
        known = compiled.get((path, data)) if isinstance(data, bytes) else None
        return known or compile_source(loader, data, path, *args, **options)

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign,assignment]


def _require_faithful(imports: Imports) -> None:
    others = [name for name, file, _ in imports.libraries if module_file(name) not in (None, file)]
    for name in (*others, *filter(module_file, dict(imports.own))):
        sys.exit(f"the script finds another module named {name}")
    if threading.active_count() > 1:
        sys.exit("an import started a thread, which a fork would lack")


def serve(arguments: str) -> None:
    """Returns in each fork."""
    file, requests = json.loads(arguments)
    imports, folder = decode(Path(file).read_bytes(), Imports), Path(file).parent
    overlays = Overlays()
    with contextlib.suppress(FileNotFoundError):  # from an earlier template
        (folder / "layers").rmdir()
    overlays.cover_afresh(folder.parent, folder)
    with importing():
        _import_as_the_script_did(imports)
        _compile_own_modules(imports)
    _require_faithful(imports)
    fork_on_request(requests)
    overlays.hand_to_script(own_folder())
