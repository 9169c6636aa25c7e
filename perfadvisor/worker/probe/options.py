"""Finds the options of the script's own command line, in argparse and in Hydra."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from perfadvisor.protocol import Option

_MOST = 2000


def _of_parser(parser: argparse.ArgumentParser) -> Iterator[Option]:
    for action in parser._actions:
        if words := sorted(action.option_strings, key=lambda w: (w.startswith("--no"), -len(w))):
            choices = list(map(str, action.choices or ()))[:_MOST]
            if action.nargs != 0:
                yield Option(words[0], "value", action.dest, choices, words[1:])
            elif action.const is not False:
                yield Option(words[0], "switch", action.dest)


def _of_config(config: dict[Any, Any], path: str) -> Iterator[Option]:
    if path and "_target_" in config:
        yield Option(path, "open", str(config["_target_"]).rpartition(".")[2])
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _of_config(value, f"{path}{key}.")
        else:
            yield Option(f"{path}{key}", "key", str(key))


def _of_hydra(frames: list[FrameType]) -> Iterator[Option]:
    """From the config that Hydra handed to the script's main function."""
    library = sys.modules.get("omegaconf")
    for inner, outer in zip(frames, frames[1:]) if library else ():
        if library and outer.f_globals.get("__name__") == "hydra.core.utils":
            for value in inner.f_locals.values():
                if isinstance(value, library.DictConfig):
                    yield from _of_config(library.OmegaConf.to_container(value), "")
                    return


class Options:
    def __init__(self) -> None:
        # A script may parse its arguments before it imports torch, and so before we arrive.
        found = (
            each for each in gc.get_objects() if issubclass(type(each), argparse.ArgumentParser)
        )
        self._parsers = list(found)
        parse = argparse.ArgumentParser.parse_known_args

        @functools.wraps(parse)
        def note_and_parse(parser: Any, *args: Any, **kwargs: Any) -> Any:
            self._parsers.append(parser)
            return parse(parser, *args, **kwargs)

        argparse.ArgumentParser.parse_known_args = note_and_parse  # type: ignore[method-assign,assignment]

    def report(self, frames: list[FrameType]) -> list[Option]:
        found: list[Option] = []
        with contextlib.suppress(Exception):  # they only improve the advice
            found += (each for parser in self._parsers[-20:] for each in _of_parser(parser))
            found += _of_hydra(frames)
        return list({each.word: each for each in found}.values())[:_MOST]
