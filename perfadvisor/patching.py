"""Replaces a library's functions, also in the modules that have imported them by name."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import MethodType, ModuleType
from typing import Any


def holders_of(name: str, function: Any) -> Iterator[tuple[ModuleType, Any]]:
    """Yield each module that holds `function` under `name`.

    Each module is paired with the object that the function is bound to there, or with None.
    """
    for module in list(sys.modules.values()):
        # getattr would make a lazy module import its contents.
        held = vars(module).get(name) if issubclass(type(module), ModuleType) else None
        if held is function or (type(held).__name__ == "method" and held.__func__ is function):  # type: ignore[union-attr]
            yield module, None if held is function else held.__self__  # type: ignore[union-attr]


class _NotSent(str):
    """A stand-in for a server's answer, such as a repository, a commit or a future."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> _NotSent:
        return self


def _guarded(function: Any, forced: Mapping[str, Any] | None) -> Callable[..., Any]:
    """Wrap `function` so that it gets the `forced` arguments, or is skipped if that is None."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if forced is None:
            names = [kwargs.get("repo_id"), *args, "not-sent"]
            return _NotSent(next(name for name in names if isinstance(name, str)))
        bound = inspect.signature(function).bind_partial(*args, **kwargs)
        bound.arguments.update(forced)
        return function(*bound.args, **bound.kwargs)

    return guarded


def turn_off(library: Any, calls: Mapping[str, Mapping[str, Any] | None]) -> None:
    """Disable functions of `library`, or force some of their arguments.

    `calls` maps each "function" or "Class.method" to the arguments to force on it, or to None to
    skip its calls altogether. A name that the library does not have is ignored.
    """
    for path, forced in calls.items():
        *classes, name = path.split(".")
        try:
            owner = functools.reduce(getattr, classes, library)
            original = getattr(owner, name)
        except AttributeError:
            continue  # this release of the library lacks it, so no script can call it
        guarded = _guarded(original, forced)
        setattr(owner, name, guarded)
        for module, bound_to in holders_of(name, original):
            setattr(module, name, guarded if bound_to is None else MethodType(guarded, bound_to))
