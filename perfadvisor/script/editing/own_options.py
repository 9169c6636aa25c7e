"""The script's own way to turn an optimization on: a flag, or a key of its config."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from perfadvisor.protocol import Option
from perfadvisor.results.cards import spelling

_GIVEN_KEY = re.compile(r"((?:--?|\+*)([A-Za-z][\w.-]*))=")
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

    def put_into(self, command: Sequence[str]) -> list[str]:
        """In the place of the last value that it has there."""
        spellings = {self.option.word, *self.option.aliases}
        for place, word in reversed(list(enumerate(command))):
            name, joined, _ = word.partition("=")
            if name in spellings and place:
                count = 2 if self.option.kind == "value" and not joined else 1
                return [*command[:place], *self.words, *command[place + count :]]
        return [*command, *self.words]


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


def _settings(pair: str, options: Sequence[Option]) -> Iterator[Setting]:
    name, _, values = pair.partition("=")
    for option in (each for each in options if each.kind != "open"):
        allowed = ["true", "false"] if option.kind == "switch" else option.choices
        fitting = [value for value in values.split("|") if value in allowed or not allowed]
        if fitting and _plain(name) in (_plain(option.name), _plain(option.word)):
            yield Setting(option, fitting[0])


def settings_for(wanted: str, options: Sequence[Option]) -> list[Setting]:
    """`wanted` is one of a card's `own_options`. Empty if the script lacks its first."""
    found = [next(_settings(pair, options), None) for pair in wanted.split()]
    return list(filter(None, found)) if found and found[0] else []


def added_keys(owner: str, values: dict[str, str], options: Sequence[Option]) -> list[Setting]:
    """For a part of a Hydra config that is passed whole to the class `owner`."""
    parts = [each.word for each in options if each.kind == "open" and each.name == owner]
    return [
        Setting(Option(f"+{part}{name}", "key", name), value)
        for part in parts[:1]
        for name, value in values.items()
    ]
