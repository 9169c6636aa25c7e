"""Builds a `Config` in layers: a named config or a file, then `--set`, then the flags."""

import difflib
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from perfadvisor.errors import BadInput, unknown
from perfadvisor.files import expanded
from perfadvisor.workload import yaml_text
from perfadvisor.workload.config import OTHER_NAMES, SWITCHES, Config, require_even_split
from perfadvisor.workload.placement import MAX_RANKS

CONFIG_VERSION = 1
#: Some settings, and the place where they were given, which error messages name.
Layer = tuple[dict[str, Any], str]


class WorkloadOptions(BaseModel):
    """The workload's flags as they were given. None means that a flag was left out."""

    config: str | None = None
    config_file: str | None = None
    set: list[str] = []
    model: str | None = None
    data: str | None = None
    batch_size: int | None = None
    workers: int | None = None
    seed: int | None = None
    gpus: int | None = None
    device: str | None = None

    def flags(self) -> list[str]:
        return [
            word
            for name, given in self.model_dump(exclude_none=True).items()
            for value in (given if isinstance(given, list) else [given])
            for word in (_flag(name), str(value))
        ]

    @property
    def files(self) -> list[Path]:
        return [expanded(name) for name in (self.config_file, self.data) if name]

    def read(self, **more_flags: Any) -> Config:
        """Return the config, after every check that does not need torch."""
        if self.gpus is not None and not 1 <= self.gpus <= MAX_RANKS:
            raise BadInput(
                f"--gpus is the number of ranks, from 1 to {MAX_RANKS}, not {self.gpus}. "
                "To run without a GPU, give --device cpu."
            )
        flags = self.model_dump(exclude={"config", "config_file", "set"}) | more_flags
        layers = [self._section(), *map(_assignment, self.set)]
        layers += [({key: value}, _flag(key)) for key, value in flags.items() if value is not None]
        config = _validate(layers)
        if config.gpus and "batch_size" in config.model_fields_set:
            require_even_split(config.batch_size, config.gpus)
        if config.nesterov and not config.momentum:
            raise BadInput("nesterov needs a momentum above 0. Set one, or nesterov=false.")
        return config

    def _section(self) -> Layer:
        if self.config_file is None:
            configs = named_configs() if self.config else {}
            return _pick(configs, self.config, "the named configs") if configs else ({}, "")
        try:
            with expanded(self.config_file).open("rb") as file:
                content = file.read(yaml_text.MAX_BYTES + 1)
        except OSError as error:
            raise BadInput(
                f"cannot read the config {self.config_file}: {error.strerror}. Check its path."
            ) from None
        stored = _document(content, self.config_file)
        if _has_sections(stored):
            return _pick(stored, self.config, self.config_file)
        if self.config:
            loose = next((k for k, v in stored.items() if not _has_sections({k: v})), "version")
            raise BadInput(
                f"{self.config_file} has the setting {loose} outside any section. "
                "Indent it under a section's name, or leave --config out."
            )
        return stored, self.config_file


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _document(content: bytes, where: str) -> dict[str, Any]:
    """Parse a config file, check its version, and return the rest of it."""
    stored = yaml_text.load(content, where)
    if not isinstance(stored, dict) or not stored:
        raise BadInput(f"{where} has no settings. Write one on each line, like `lr: 0.1`.")
    versions = [stored.pop(key) for key in list(stored) if _key(key) == "version"]
    for version in map(str, versions):
        number = re.fullmatch(r"[vV]?0*(\d{1,9})(\.0*)?", version)
        if not number or int(number[1]) != CONFIG_VERSION:
            is_newer = number and int(number[1]) > CONFIG_VERSION
            fix = "Upgrade perfadvisor" if is_newer else f"Write version: {CONFIG_VERSION}"
            raise BadInput(
                f"{where} has version {version[:40]}; this perfadvisor reads version "
                f"{CONFIG_VERSION}. {fix}."
            )
    return {str(key): value for key, value in stored.items()}


def _has_sections(stored: dict[str, Any]) -> bool:
    return bool(stored) and all(
        isinstance(value, dict | None) and _key(k) not in _KEYS for k, value in stored.items()
    )


def named_configs() -> dict[str, Any]:
    configs: dict[str, Any] = {}
    for file in sorted(resources.files("perfadvisor_profiles").iterdir(), key=str):
        if file.name.endswith(".yaml"):
            configs |= _document(file.read_bytes(), file.name)
    return configs


def _pick(sections: dict[str, Any], name: str | None, where: str) -> Layer:
    if name is None and len(sections) != 1 and "default" not in sections:
        raise BadInput(f"{where} has the sections {', '.join(sections)}. Choose one with --config.")
    name = name or ("default" if "default" in sections else next(iter(sections)))
    if name not in sections:
        if name.endswith((".yaml", ".yml")):
            raise BadInput(f"--config takes a config's name. For a file, use --config-file {name}.")
        raise unknown("config", name, sections)
    return sections[name] or {}, f"{where}, section {name}"


def _assignment(text: str) -> Layer:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise BadInput(f"--set {text} is not an assignment. Write it like --set lr=0.1.")
    if value.startswith(("[", "{")) or value in ("null", "~"):
        return {key: yaml_text.load(value.encode(errors="replace"), f"--set {key}")}, "--set"
    return {key: value}, "--set"


_KEYS = [*Config.model_fields, *OTHER_NAMES]


def _key(given: object) -> str:
    return str(given).lower().replace("-", "_")


def read_plugin_settings(given: Mapping[str, Any] | Sequence[str]) -> dict[str, dict[str, Any]]:
    """Read settings for a command in which only plugins have any.

    `given` is the values of `--set`, or a mapping with the same keys.
    """
    layers = [(dict(given), "settings")] if isinstance(given, Mapping) else map(_assignment, given)
    merged: dict[str, dict[str, Any]] = {}
    for key, value in (item for settings, _ in layers for item in settings.items()):
        if not (by_plugin := _plugin_settings(key, value)):
            raise BadInput(f"{key} is not a plugin's setting. Write it as PLUGIN.{key}.")
        for plugin, values in by_plugin.items():
            merged.setdefault(plugin, {}).update(values)
    return merged


def _plugin_settings(key: str, value: Any) -> dict[str, dict[str, Any]]:
    """Read `plugins: {NAME: {KEY: VALUE}}`, `plugins.NAME.KEY` or `NAME.KEY`, or return {}."""
    plugin, _, name = key.removeprefix("plugins.").rpartition(".")
    if plugin:
        return {plugin: {name: value}}
    if key.startswith("plugins."):
        key, value = "plugins", {name: value}
    is_nested = isinstance(value, dict) and all(
        isinstance(settings, dict) for settings in value.values()
    )
    if key == "plugins" and is_nested:
        return {
            str(plugin): {str(k): v for k, v in settings.items()}
            for plugin, settings in value.items()
        }
    return {}


def _validate(layers: list[Layer]) -> Config:
    values: dict[str, Any] = {}
    origins: dict[str, tuple[str, str]] = {}
    plugins: dict[str, dict[str, Any]] = {}
    for settings, where in layers:
        names: dict[str, str] = {}
        # `opt` also overrides the enable_* switches of earlier layers.
        if "opt" in map(_key, settings):
            values = {key: value for key, value in values.items() if key not in SWITCHES}
        for given, value in settings.items():
            if by_plugin := _plugin_settings(str(given), value):
                for plugin, plugin_values in by_plugin.items():
                    plugins.setdefault(plugin, {}).update(plugin_values)
                continue
            if _key(given) not in _KEYS:
                nearest = difflib.get_close_matches(_key(given), _KEYS, n=1, cutoff=0)[0]
                raise BadInput(f"{where}: unknown key {given!r}. Did you mean {nearest}?")
            key = OTHER_NAMES.get(_key(given), _key(given))
            if names.setdefault(key, given) != given:
                raise BadInput(f"{where}: {names[key]} and {given} are one setting. Keep one.")
            if key in ("opt", "plugins") and value in (None, ""):  # a list with nothing in it yet
                value = [] if key == "opt" else {}
            if value or key != "plugins":
                values[key], origins[key] = value, (where, given)
    try:
        return Config.model_validate(({"plugins": plugins} if plugins else {}) | values)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = str(first_error["loc"][0])
        where, given = origins[key]
        subject = where if where == _flag(key) else f"{where}: {given}"
        shown = "empty" if values[key] in (None, "") else repr(values[key])[:80]
        problem = (
            first_error["msg"].replace("Input should", "it should").replace("Value error, ", "")
        )
        problem = "it needs more values" if first_error["type"] == "missing" else problem
        raise BadInput(f"{subject} cannot be {shown}: {problem}.") from None
