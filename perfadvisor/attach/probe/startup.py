"""Staged as `sitecustomize`, so that it runs in every Python process that the command starts.

That reaches each rank under torchrun and mp.spawn, which running the script ourselves would not.
It imports nothing of perfadvisor until the script imports torch.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any


def _mark(name: str) -> None:
    with contextlib.suppress(OSError):
        Path(os.environ["PERFADVISOR_WORKER"], name).touch()


class _AfterTorch:
    """Finds nothing itself: it adds a step to the end of torch's own import."""

    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        import_torch = spec.loader.exec_module

        def import_and_attach(module: Any) -> None:
            _mark("saw-torch")
            import_torch(module)
            sys.meta_path.remove(self)
            importlib.import_module("perfadvisor.attach.probe.attach").attach()

        spec.loader.exec_module = import_and_attach
        return spec


def _run_shadowed_sitecustomize(here: Path) -> None:
    elsewhere = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    if "PERFADVISOR_WORKER" in os.environ:
        _mark("saw-python")
        # Last, so that the script's own pluggy and plugin packages win.
        sys.path.append(str(Path(__file__).parent.with_name("last")))
        sys.meta_path.insert(0, _AfterTorch())
    _run_shadowed_sitecustomize(Path(__file__).parent)
