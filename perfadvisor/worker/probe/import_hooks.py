"""Follows a script's imports. Both the probe and `script/startup.py` use it.

The start-up file runs before perfadvisor may be imported, so it gets a copy of this one under the
name `perfadvisor_import_hooks`. Both are written for Python 3.6.
"""

import contextlib
import importlib.util
import sys
from typing import Any

#: The attribute of `sys` that has the configs which the script has read.
READ_VARIABLE = "perfadvisor_read"
CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".gin")


class AfterImport:
    """Finds nothing itself: it adds a step to the end of one module's import."""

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

        def run_and_go_on(module: Any) -> None:
            is_ours = module.__name__ == name  # an archive has one loader for all its modules
            if is_ours and self._first:
                self._first()
            run_module(module)
            if is_ours and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._then(module)

        spec.loader.exec_module = run_and_go_on
        return spec


def module_file(name: str) -> str:
    """Of an imported module, or empty. Not by `getattr`, which wakes a lazy one."""
    with contextlib.suppress(KeyError, AttributeError):
        return str(object.__getattribute__(sys.modules[name], "__dict__")["__file__"] or "")
    return ""
