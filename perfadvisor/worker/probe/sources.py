"""Lists the user's files that determine a training: its modules, and the configs that it reads."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from perfadvisor.worker.probe.import_hooks import CONFIG_SUFFIXES, READ_VARIABLE, module_file
from perfadvisor.worker.process import is_user_file, own_folder

#: A larger file is taken to be data, not a config.
_MAX_CONFIG_BYTES = 2**20


def sources(copied_under: str) -> list[str]:
    """Return the files' original paths, even if the script runs in a copy of its folder."""
    named = [word for word in sys.argv if word.endswith((".py", ".ipynb"))]
    files = {*map(module_file, list(sys.modules)), *named, *getattr(sys, READ_VARIABLE, ())}
    paths = []
    for file in map(os.path.abspath, filter(os.path.isfile, files)):
        is_code = file.endswith((".py", ".ipynb"))
        is_config = file.endswith(CONFIG_SUFFIXES) and Path(file).stat().st_size < _MAX_CONFIG_BYTES
        real = file.removeprefix(copied_under)
        is_staged = Path(real).is_relative_to(own_folder().parent)
        if (is_code or is_config) and is_user_file(file) and not is_staged:
            paths.append(real)
    return sorted(paths)
