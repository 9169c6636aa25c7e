"""Finds the script's own way to turn an optimization on: a flag, or a key of its config."""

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
        """Return the position of the last words that set this option, and the value they give."""
        spellings = {self.option.word, *self.option.aliases}
        for index, word in reversed(list(enumerate(command))):
            name, joined, value = word.partition("=")
            if name not in spellings or not index:
                continue
            # A boolean option may also appear without a value.
            has_next = index + 1 < len(command) and not _FLAG.match(command[index + 1])
            if self.option.kind == "value" and not joined and has_next:
                return slice(index, index + 2), command[index + 1]
            return slice(index, index + 1), value if joined else "true"
        return None

    def is_given_in(self, command: Sequence[str]) -> bool:
        """Whether the command sets this option, to any value."""
        return self._find(command) is not None

    def put_into(self, command: Sequence[str]) -> list[str]:
        """Return the command with this setting, which replaces the option's last value if any."""
        words = list(command)
        span, value = self._find(command) or (slice(len(words), None), "")
        if self.value != (value.lower() if self.value in ("true", "false") else value):
            words[span] = self.words
        return words


def as_typed(code: str) -> str | None:
    """Return a Python literal as it is typed on a command line, or None for any other code."""
    try:
        value = ast.literal_eval(code)
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    except (SyntaxError, ValueError, TypeError):
        return None


def known_options(declared: Sequence[Option], command: Sequence[str]) -> list[Option]:
    """Return the declared options, and those that only the command shows.

    A script that parses its arguments by hand declares none. Options for evaluation are left out.
    """
    if command[1:2] == ["-c"]:  # arguments after `-c CODE` would not reach the script
        return []
    spellings = {word for option in declared for word in (option.word, *option.aliases)}
    given = (match for word in command[1:] if (match := _GIVEN_KEY.match(word)))
    extra = [Option(m[1], "key", m[2].rpartition(".")[2]) for m in given if m[1] not in spellings]
    options = [*extra, *declared]
    return [option for option in options if not _FOR_EVALUATION.search(option.word)]


def _normalized(name: str) -> str:
    return re.sub("^(use|enable)", "", spelling(name))


def _settings(name: str, values: str, options: Sequence[Option]) -> Iterator[Setting]:
    for option in (candidate for candidate in options if candidate.kind != "open"):
        allowed = ["true", "false"] if option.kind == "switch" else option.choices
        fitting = [value for value in values.split("|") if value in allowed or not allowed]
        if fitting and _normalized(name) in (_normalized(option.name), _normalized(option.word)):
            yield Setting(option, fitting[0])


def settings_for(wanted: Iterable[tuple[str, str]], options: Sequence[Option]) -> list[Setting]:
    """Return a setting for each name and value. A value may list other spellings after `|`.

    The result is empty if the script has no option for the first name.
    """
    settings = [next(_settings(name, values, options), None) for name, values in wanted]
    return list(filter(None, settings)) if settings and settings[0] else []


def keys_for(
    classes: Sequence[str], names: Iterable[str], options: Sequence[Option]
) -> list[Option]:
    """Return config keys for these keywords, in the section that is passed to one of `classes`."""
    parts = [option.word for option in options if option.kind == "open" and option.name in classes]
    # A key that the config already has is overridden, not added.
    known = {option.word.lstrip("+"): option for option in options if option.kind == "key"}
    return [
        known.get(f"{part.lstrip('+')}{name}", Option(f"{part}{name}", "key", name))
        for part in parts[:1]
        for name in names
    ]
