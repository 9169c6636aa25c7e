"""The coordinator's view of an optimization."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from perfadvisor.hooks import Edit, HostName, Optimization
from perfadvisor.protocol import PluginSpec


def spelling(name: str) -> str:
    """Normalize a name, so that case and separators do not matter."""
    return re.sub(r"[-_.\s]", "", name).lower()


#: How an `Edit` is shown to a user who will make it by hand, for each value of `Edit.at`.
_RECIPES = {
    "forward": "with {code}: output = model(inputs)",
    "loader": "DataLoader(..., {code})",
    "optimizer": "{name}(..., {code})",
    "zero_grad": "optimizer.zero_grad({code})",
    "copy": "batch.to(device, {code})",
    "keyword": "{name}(..., {code})",
}


def _as_recipe(edit: Edit) -> str:
    code = edit.code.replace("{model}", "model").replace('"{device}"', "device.type")
    name = edit.name or ("Optimizer" if edit.at == "optimizer" else "")
    form = "{code}" if edit.at == "keyword" and not name else _RECIPES.get(edit.at, "{code}")
    return form.format(code=code.replace("{choice}", "N"), name=name)


@dataclass
class PluginInfo(Optimization):
    """A plugin's metadata, plus where the plugin came from and why it could not load, if so."""

    summary: str = ""
    #: A module's name, or a file's absolute path.
    location: str = ""
    source: str = ""
    is_built_in: bool = False
    error: str | None = None
    traceback: str = ""
    unavailable: str | None = None
    choice: str | None = None
    #: The arguments and variables that `--try` and `--try-env` add to the script's command.
    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)

    def changed(self, **fields: Any) -> "PluginInfo":
        return replace(self, **fields)

    @property
    def recipe(self) -> str:
        """The code that a user would write by hand to get the same effect."""
        return self.edit or "; ".join(dict.fromkeys(map(_as_recipe, self.patch)))

    @property
    def is_tried(self) -> bool:
        """Whether it comes from `--try` or `--try-env`."""
        return bool(self.arguments or self.variables)

    @property
    def is_file(self) -> bool:
        return self.location.startswith("/")

    @property
    def label(self) -> str:
        return self.name if self.choice is None else f"{self.name}={self.choice}"

    @property
    def spec(self) -> PluginSpec:
        return PluginSpec(self.location, self.choice, dict(self.settings))

    def within(self, host: HostName) -> "PluginInfo":
        """Return the plugin without its requirements, if they do not apply in this host."""
        return self if host in self.requires_in else self.changed(requires=())

    def unnamed(self) -> "PluginInfo":
        """Return the form in which the plugin is tried when the user has not named it."""
        if self.unless_named != "no_edit":
            return self
        return self.changed(edit=self.recipe, patch=(), own_options=(), framework_options={})

    def choosing(self, choice: str | None) -> "PluginInfo":
        return self.changed(choice=choice)

    def filled(self, code: str) -> str:
        """Fill the plugin's settings and choice into the placeholders of `code`."""
        for name, value in {**self.settings, "choice": self.choice or ""}.items():
            code = code.replace(f"{{{name}}}", str(value))
        return code

    def answers_to(self, name: str) -> bool:
        if self.is_tried:  # the name holds arguments, and `spelling` would confuse 0.1 with 01
            return name == self.name
        return spelling(name) in map(spelling, [self.name, *self.aliases])

    def is_among(self, names: Sequence[str]) -> bool:
        return any(map(self.answers_to, names))

    def conflicts_with(self, other: "PluginInfo") -> bool:
        return other.is_among(self.conflicts) or self.is_among(other.conflicts)


#: Validates the types of a plugin's metadata, which arrives as JSON.
read_plugin_info = TypeAdapter(PluginInfo).validate_python


def tried(stack: Sequence[PluginInfo]) -> tuple[list[str], dict[str, str]]:
    """Return the arguments and the environment variables that the stack adds to the script."""
    variables = {name: value for plugin in stack for name, value in plugin.variables.items()}
    return [word for plugin in stack for word in plugin.arguments], variables


def with_tried(command: Sequence[str], stack: Sequence[PluginInfo]) -> list[str]:
    arguments, variables = tried(stack)
    settings = [f"{name}={value}" for name, value in variables.items()]
    return [*(["env", *settings] if settings else []), *command, *arguments]


def changing_batches(stack: Sequence[PluginInfo]) -> list[PluginInfo]:
    return [plugin for plugin in stack if plugin.changes == "batches"]


def stack_label(stack: Sequence[PluginInfo]) -> str:
    return "+".join(plugin.label for plugin in stack) or "baseline"


def describe_stack(stack: Sequence[PluginInfo]) -> dict[str, Any]:
    """Return the stack's entries for a result's `settings`."""
    settings = {plugin.name: dict(plugin.settings) for plugin in stack if plugin.settings}
    return {"optimizations": [plugin.label for plugin in stack], "plugins": settings}
