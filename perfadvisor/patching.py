"""Replaces a library's functions, also in the modules that have imported them by name."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import MethodType, ModuleType
from typing import Any


def holders_of(name: str, function: Any) -> Iterator[tuple[ModuleType, Any]]:
    """Each module that has it under this name, and the object that it is bound to there."""
    for module in list(sys.modules.values()):
        # Not getattr, which wakes a lazy module.
        own = vars(module).get(name) if issubclass(type(module), ModuleType) else None
        if own is function or (type(own).__name__ == "method" and own.__func__ is function):  # type: ignore[union-attr]
            yield module, None if own is function else own.__self__  # type: ignore[union-attr]


class _NotSent(str):
    """Stands for what a server would have answered: a repository, a commit, or a future of one."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> _NotSent:
        return self


def _forcing(function: Any, forced: Mapping[str, Any] | None) -> Callable[..., Any]:
    @functools.wraps(function)
    def harmless(*args: Any, **kwargs: Any) -> Any:
        if forced is None:
            names = [kwargs.get("repo_id"), *args, "not-sent"]
            return _NotSent(next(each for each in names if isinstance(each, str)))
        given = inspect.signature(function).bind_partial(*args, **kwargs)
        given.arguments.update(forced)
        return function(*given.args, **given.kwargs)

    return harmless


def turn_off(library: Any, calls: Mapping[str, Mapping[str, Any] | None]) -> None:
    """For each "function" or "Class.method": the arguments to force on it, or None to skip it."""
    for path, forced in calls.items():
        *classes, name = path.split(".")
        with contextlib.suppress(AttributeError):  # another release of it
            owner = functools.reduce(getattr, classes, library)
            setattr(owner, name, ours := _forcing(original := getattr(owner, name), forced))
            for module, bound_to in holders_of(name, original):
                setattr(module, name, ours if bound_to is None else MethodType(ours, bound_to))
