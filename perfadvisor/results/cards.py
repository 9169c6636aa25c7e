"""The coordinator's view of an optimization."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from perfadvisor.hooks import Changes, Edit, Goal, HostName, UnlessNamed
from perfadvisor.protocol import PluginSpec


def spelling(name: str) -> str:
    return re.sub(r"[-_.\s]", "", name).lower()


class Card(BaseModel):
    """A plugin's `Optimization`, with where it came from, or why it could not be read."""

    name: str = Field(pattern=r"^[^,=\x00-\x1f]+$", max_length=100)
    summary: str = ""
    aliases: list[str] = []
    after: list[str] = []
    requires: list[str] = []
    conflicts: list[str] = []
    changes: Changes = "rounding"
    hurts: str = ""
    edit: str = ""
    order: int = 1000
    default_for: list[HostName] = ["workload", "script"]
    slow_start: bool = False
    patch: list[Edit] = []
    framework_options: dict[str, str] = {}
    remedies: dict[str, str] = {}
    saves: dict[str, float] = {}
    goal: Goal = "speed"
    settings: dict[str, bool | int | float | str] = {}
    computes_in: Literal["bf16", "fp16"] | None = None
    own_options: list[str] = []
    requires_in: list[HostName] = ["workload", "script"]
    unless_named: UnlessNamed = "try"

    location: str = ""
    source: str = ""
    is_built_in: bool = False
    error: str | None = None
    traceback: str = ""
    unavailable: str | None = None
    choice: str | None = None
    #: Of `--try` and `--try-env`: what the script's command is given.
    arguments: list[str] = []
    variables: dict[str, str] = {}

    @property
    def is_tried(self) -> bool:
        return bool(self.arguments or self.variables)

    @property
    def is_file(self) -> bool:
        return self.location.startswith("/")

    @property
    def label(self) -> str:
        return self.name if self.choice is None else f"{self.name}={self.choice}"

    @property
    def spec(self) -> PluginSpec:
        return PluginSpec(self.location, self.choice, self.settings)

    def within(self, host: HostName) -> "Card":
        return self if host in self.requires_in else self.model_copy(update={"requires": []})

    def unnamed(self) -> "Card":
        """As it is tried if the user has not named it."""
        no_edit: dict[str, object] = {"patch": [], "own_options": [], "framework_options": {}}
        return self.model_copy(update=no_edit) if self.unless_named == "no_edit" else self

    def choosing(self, choice: str | None) -> "Card":
        return self.model_copy(update={"choice": choice})

    def filled(self, code: str) -> str:
        for name, value in {**self.settings, "choice": self.choice or ""}.items():
            code = code.replace(f"{{{name}}}", str(value))
        return code

    def answers_to(self, name: str) -> bool:
        if self.is_tried:  # where 0.1 is not 01
            return name == self.name
        return spelling(name) in map(spelling, [self.name, *self.aliases])

    def is_among(self, names: Sequence[str]) -> bool:
        return any(map(self.answers_to, names))

    def conflicts_with(self, other: "Card") -> bool:
        return other.is_among(self.conflicts) or self.is_among(other.conflicts)


def tried(stack: Sequence[Card]) -> tuple[list[str], dict[str, str]]:
    """The arguments and the variables that its cards give the script."""
    variables = {name: value for card in stack for name, value in card.variables.items()}
    return [word for card in stack for word in card.arguments], variables


def with_tried(command: Sequence[str], stack: Sequence[Card]) -> list[str]:
    arguments, variables = tried(stack)
    settings = [f"{name}={value}" for name, value in variables.items()]
    return [*(["env", *settings] if settings else []), *command, *arguments]


def changing_batches(stack: Sequence[Card]) -> list[Card]:
    return [card for card in stack if card.changes == "batches"]


def stack_label(stack: Sequence[Card]) -> str:
    return "+".join(card.label for card in stack) or "baseline"


def describe_stack(stack: Sequence[Card]) -> dict[str, Any]:
    """For a result's settings."""
    own = {card.name: card.settings for card in stack if card.settings}
    return {"optimizations": [card.label for card in stack], "plugins": own}
