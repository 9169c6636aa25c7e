"""Staged as `sitecustomize`, so that it runs in every Python process that the command starts.

That reaches each rank under torchrun and mp.spawn, which running the script ourselves would not.
It imports nothing of perfadvisor until the script imports torch, and is written for Python 3.6, so
that it can refuse an old one.
"""

import contextlib
import importlib.machinery
import importlib.util
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

OLDEST = {"Python": (3, 9), "torch": (2, 4)}
#: The files that it leaves in the worker's folder. The last holds the refusal.
SAW_PYTHON, SAW_TORCH, TOO_OLD = "saw-python", "saw-torch", "too-old"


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


class _AfterTorch:
    """Finds nothing itself: it adds a step to the end of torch's own import."""

    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._searching:
            return None
        # Not sooner: a wrapper such as `conda run` may have an old Python of its own.
        _require("Python", platform.python_version())
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        import_torch = spec.loader.exec_module

        def import_and_attach(module: Any) -> None:
            _mark(SAW_TORCH)
            import_torch(module)
            sys.meta_path.remove(self)
            _require("torch", module.__version__)
            importlib.import_module("perfadvisor.worker.probe.attach").attach()

        spec.loader.exec_module = import_and_attach
        return spec


class _Notes:
    """Finds nothing either: it notes each import, and how the variables had changed by then."""

    def __init__(self) -> None:
        self.perfadvisor_notes: Any = []
        self._variables: Any = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        before, changed = self._variables, {}
        if "." not in name:
            now = self._variables = dict(os.environ)
            changed = {
                key: now.get(key) for key in {*now, *before} if now.get(key) != before.get(key)
            }
        self.perfadvisor_notes.append((name, changed))


def _become_template(arguments: str) -> None:
    """Returns only in a fork that has its own protection, and Python goes on to run the script."""
    try:
        importlib.import_module("perfadvisor.script.template").serve(arguments)
        _mark(SAW_PYTHON)
        _mark(SAW_TORCH)
        importlib.import_module("perfadvisor.worker.probe.attach").attach()
    except BaseException:
        # Python would report the error, and then run the script unprotected.
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _run_shadowed_sitecustomize(here: Path) -> None:
    elsewhere = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _template = os.environ.pop("PERFADVISOR_TEMPLATE", "")
    if _template or "PERFADVISOR_WORKER" in os.environ:
        # Last, so that the script's own pluggy and plugin packages win.
        sys.path.append(str(Path(__file__).parent.with_name("last")))
    if not _template and "PERFADVISOR_WORKER" in os.environ:
        _mark(SAW_PYTHON)
        sys.meta_path.insert(0, _AfterTorch())
        if os.environ.pop("PERFADVISOR_NOTE_IMPORTS", ""):
            sys.meta_path.insert(0, _Notes())
    try:
        _run_shadowed_sitecustomize(Path(__file__).parent)
    finally:
        if _template:
            _become_template(_template)
