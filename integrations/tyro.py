"""The integration for tyro, which makes a script's command line from the fields of a dataclass."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from perfadvisor import Integration, Option, hookimpl

_MAX_DEPTH = 3


def _is_settings(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def _options(settings: Any, prefix: str = "") -> Iterator[Option]:
    for field in dataclasses.fields(settings):
        name, value = prefix + field.name, getattr(settings, field.name, None)
        if not _is_settings(value):
            kind = "switch" if isinstance(value, bool) else "value"
            word = f"--{name.replace('_', '-')}"
            yield Option(word, kind, field.name, aliases=[f"--{name}"])  # type: ignore[arg-type]
        elif name.count(".") < _MAX_DEPTH:
            yield from _options(value, f"{name}.")


class Tyro(Integration):
    name = title = "tyro"
    packages = ("tyro",)

    def command_options(self, frames: Sequence[FrameType]) -> Iterator[Option]:
        """Guess that a dataclass in the main script holds its options. A wrong one fails to run."""
        for frame in frames:
            if frame.f_globals.get("__name__") == "__main__" and "tyro" in frame.f_globals:
                for settings in filter(_is_settings, list(frame.f_locals.values())):
                    yield from _options(settings)


@hookimpl
def perfadvisor_integration() -> Integration:
    return Tyro()
