"""Changes a library's function, also for the modules that have imported it by name."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any


def holders_of(name: str, function: Any) -> Iterator[tuple[ModuleType, Any]]:
    """Each module that has it under this name, and the object that it is bound to there."""
    for module in list(sys.modules.values()):
        # Not getattr, which wakes a lazy module.
        own = vars(module).get(name) if issubclass(type(module), ModuleType) else None
        if own is function or (type(own).__name__ == "method" and own.__func__ is function):  # type: ignore[union-attr]
            yield module, None if own is function else own.__self__  # type: ignore[union-attr]
