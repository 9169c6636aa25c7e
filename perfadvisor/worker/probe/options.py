"""Finds the options of the script's own command line, in its argument parsers."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

from perfadvisor.protocol import Option

_MAX_OPTIONS = 2000


def _options_of(parser: argparse.ArgumentParser) -> Iterator[Option]:
    for action in parser._actions:
        if words := sorted(action.option_strings, key=lambda w: (w.startswith("--no"), -len(w))):
            choices = list(map(str, action.choices or ()))[:_MAX_OPTIONS]
            if action.nargs != 0:
                yield Option(words[0], "value", action.dest, choices, words[1:])
            elif action.const is not False:
                yield Option(words[0], "switch", action.dest)


class Options:
    def __init__(self) -> None:
        # A script may parse its arguments before it imports torch, and so before the probe exists.
        existing = (
            obj for obj in gc.get_objects() if issubclass(type(obj), argparse.ArgumentParser)
        )
        self._parsers = list(existing)
        parse = argparse.ArgumentParser.parse_known_args

        @functools.wraps(parse)
        def note_and_parse(parser: Any, *args: Any, **kwargs: Any) -> Any:
            self._parsers.append(parser)
            return parse(parser, *args, **kwargs)

        argparse.ArgumentParser.parse_known_args = note_and_parse  # type: ignore[method-assign,assignment]

    def report(self, framework_options: list[Option]) -> list[Option]:
        """Return the options of the script's parsers, together with those of its frameworks."""
        options: list[Option] = []
        with contextlib.suppress(Exception):  # the options only improve the advice
            options += (option for parser in self._parsers[-20:] for option in _options_of(parser))
        options += framework_options
        return list({option.word: option for option in options}.values())[:_MAX_OPTIONS]
