"""The script's own way to turn an optimization on: a flag, or a key of its config."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from perfadvisor.protocol import Option
from perfadvisor.results.plugin_info import spelling

_GIVEN_KEY = re.compile(r"((?:--?|\+*)([A-Za-z][\w.-]*))=")
_FLAG = re.compile(r"--?[A-Za-z]")
_FOR_EVALUATION = re.compile(r"(^|[._-])(val|valid|validation|test|eval)[._-]")


@dataclass(frozen=True)
class Setting:
    option: Option
    value: str

    @property
    def words(self) -> list[str]:
        word, kind = self.option.word, self.option.kind
        if kind == "switch":
            return [word] if self.value == "true" else []
        return [word, self.value] if kind == "value" else [f"{word}={self.value}"]

    @property
    def advice(self) -> str:
        return f"pass {' '.join(self.words)}" if self.words else f"leave out {self.option.word}"

    def _find(self, command: Sequence[str]) -> tuple[slice, str] | None:
        """The words that last set this option, and their value."""
        spellings = {self.option.word, *self.option.aliases}
        for place, word in reversed(list(enumerate(command))):
            name, joined, value = word.partition("=")
            if name not in spellings or not place:
                continue
            # An option for a boolean may also stand alone.
            has_next = place + 1 < len(command) and not _FLAG.match(command[place + 1])
            if self.option.kind == "value" and not joined and has_next:
                return slice(place, place + 2), command[place + 1]
            return slice(place, place + 1), value if joined else "true"
        return None

    def is_given_in(self, command: Sequence[str]) -> bool:
        """With any value."""
        return self._find(command) is not None

    def put_into(self, command: Sequence[str]) -> list[str]:
        """In the place of the last value that it has there."""
        words = list(command)
        place, value = self._find(command) or (slice(len(words), None), "")
        if self.value != (value.lower() if self.value in ("true", "false") else value):
            words[place] = self.words
        return words


def as_typed(code: str) -> str | None:
    """A Python literal, as on a command line. None for any other code."""
    try:
        value = ast.literal_eval(code)
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    except (SyntaxError, ValueError, TypeError):
        return None


def known_options(declared: Sequence[Option], command: Sequence[str]) -> list[Option]:
    """With those that only the command shows, for a script that reads its arguments by itself."""
    if command[1:2] == ["-c"]:  # its arguments would not reach the script
        return []
    spellings = {word for each in declared for word in (each.word, *each.aliases)}
    given = (found for word in command[1:] if (found := _GIVEN_KEY.match(word)))
    extra = [Option(m[1], "key", m[2].rpartition(".")[2]) for m in given if m[1] not in spellings]
    every = [*extra, *declared]
    return [each for each in every if not _FOR_EVALUATION.search(each.word)]


def _plain(name: str) -> str:
    return re.sub("^(use|enable)", "", spelling(name))


def _settings(name: str, values: str, options: Sequence[Option]) -> Iterator[Setting]:
    for option in (each for each in options if each.kind != "open"):
        allowed = ["true", "false"] if option.kind == "switch" else option.choices
        fitting = [value for value in values.split("|") if value in allowed or not allowed]
        if fitting and _plain(name) in (_plain(option.name), _plain(option.word)):
            yield Setting(option, fitting[0])


def settings_for(wanted: Iterable[tuple[str, str]], options: Sequence[Option]) -> list[Setting]:
    """For each name and its value, which may have other spellings after `|`.

    Empty if the script has no option for the first.
    """
    found = [next(_settings(name, values, options), None) for name, values in wanted]
    return list(filter(None, found)) if found and found[0] else []


def keys_for(
    classes: Sequence[str], names: Iterable[str], options: Sequence[Option]
) -> list[Option]:
    """The keys for these keywords, in the part of a config that is passed to one of `classes`."""
    parts = [each.word for each in options if each.kind == "open" and each.name in classes]
    # A key that the config has already is set as it is, and not added.
    known = {each.word.lstrip("+"): each for each in options if each.kind == "key"}
    return [
        known.get(f"{part.lstrip('+')}{name}", Option(f"{part}{name}", "key", name))
        for part in parts[:1]
        for name in names
    ]
