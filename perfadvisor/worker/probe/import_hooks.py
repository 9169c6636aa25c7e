"""Hooks into a script's imports. Both the probe and `script/startup.py` use this module.

The start-up file runs before perfadvisor may be imported, so it gets a copy of this file under the
name `perfadvisor_import_hooks`. Both files must stay valid on Python 3.6.
"""

import contextlib
import gc
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

#: The attribute of `sys` that holds the paths of the config files that the script has read.
READ_VARIABLE = "perfadvisor_read"
CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".gin")
#: Python's own third threshold for garbage collection, and ours while a script starts.
_USUAL_THRESHOLD, _STARTING_THRESHOLD = 10, 301


class AfterImport:
    """An import hook that calls `then(module)` after one module has been imported.

    If the module is in `sys.modules` already, `then` is called at once. Otherwise `first`, if
    given, is called just before the module's code runs.
    """

    def __init__(self, name: str, then: Any, first: Any = None) -> None:
        self._name, self._then, self._first = name, then, first
        self._searching = False
        if name in sys.modules:
            then(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        run_module = spec.loader.exec_module

        def run_with_callbacks(module: Any) -> None:
            is_target = module.__name__ == name  # a zip archive's modules share one loader
            if is_target and self._first:
                self._first()
            run_module(module)
            if is_target and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._then(module)

        spec.loader.exec_module = run_with_callbacks
        return spec


def module_file(name: str) -> str:
    """Return the file of an imported module, or "" if it has none.

    This avoids `getattr`, which would make a lazy module import its contents.
    """
    with contextlib.suppress(KeyError, AttributeError):
        return str(object.__getattribute__(sys.modules[name], "__dict__")["__file__"] or "")
    return ""


def _change_threshold(old: int, new: int) -> bool:
    young, middle, current = gc.get_threshold()
    if current == old:  # any other value is the script's own choice
        gc.set_threshold(young, middle, new)
    return current == old


def resume_full_collections() -> bool:
    """Return whether they had been postponed."""
    return _change_threshold(_STARTING_THRESHOLD, _USUAL_THRESHOLD)


def postpone_full_collections() -> None:
    """Make full garbage collections rare, while those of young objects go on as usual.

    Importing torch and its libraries sets off several. They take up to a second and free nothing.
    A loader worker or an environment's process never trains, so nothing would resume them there.
    """
    if b"multiprocessing" not in Path("/proc/self/cmdline").read_bytes():
        _change_threshold(_USUAL_THRESHOLD, _STARTING_THRESHOLD)
        # If the collection that is due were left to the forks, each would copy all of the heap.
        os.register_at_fork(before=lambda: resume_full_collections() and gc.collect())
