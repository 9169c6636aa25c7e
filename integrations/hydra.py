"""The integration for Hydra, which lets the command line set every key of a script's config."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from perfadvisor import FrameworkRun, Integration, Option, hookimpl, is_instance


def _config(frames: Sequence[FrameType]) -> Any:
    """Return the config that Hydra passed to the script's main function, or None."""
    for inner, outer in zip(frames, frames[1:]):
        if outer.f_globals.get("__name__") == "hydra.core.utils":
            for value in inner.f_locals.values():
                if is_instance(value, "DictConfig", "omegaconf"):
                    return value
    return None


def _options(config: dict[Any, Any], path: str) -> Iterator[Option]:
    # Hydra passes this section's keys to the `_target_` class, and `+` adds a new key.
    if path and "_target_" in config:
        yield Option(f"+{path}", "open", str(config["_target_"]).rpartition(".")[2])
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _options(value, f"{path}{key}.")
        else:
            yield Option(f"{path}{key}", "key", str(key))


class Hydra(Integration):
    name, title = "hydra", "Hydra"
    packages = ("hydra",)

    def find_run(self, frames: Sequence[FrameType]) -> FrameworkRun | None:
        return None if _config(frames) is None else FrameworkRun()

    def command_options(self, frames: Sequence[FrameType]) -> Iterator[Option]:
        if (config := _config(frames)) is not None:
            yield from _options(sys.modules["omegaconf"].OmegaConf.to_container(config), "")


@hookimpl
def perfadvisor_integration() -> Integration:
    return Hydra()
