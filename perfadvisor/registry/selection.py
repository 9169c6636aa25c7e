"""Turns the names that a user gave into optimizations, in the order in which to apply them."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from perfadvisor.errors import BadInput, Failure, unknown
from perfadvisor.hooks import HostName
from perfadvisor.results.plugin_info import PluginInfo, spelling


def with_name(plugins: Sequence[PluginInfo], name: str) -> list[PluginInfo]:
    return [plugin for plugin in plugins if spelling(plugin.name) == spelling(name)]


def find(plugins: Sequence[PluginInfo], name: str) -> PluginInfo:
    matches = with_name(plugins, name) or [plugin for plugin in plugins if plugin.answers_to(name)]
    if len(matches) > 1:
        raise BadInput(
            f"two plugins are named {name!r}: one from {matches[0].source} and one from "
            f"{matches[1].source}. Rename or remove one of them."
        )
    if matches:
        return matches[0]
    broken_files = [plugin for plugin in plugins if plugin.is_file and plugin.error]
    if len(broken_files) == 1:  # it failed before it could report its name
        return broken_files[0].changed(name=name)
    raise unknown("optimization", name, (plugin.name for plugin in plugins))


def with_settings(
    plugins: Sequence[PluginInfo], given: Mapping[str, Mapping[str, Any]]
) -> list[PluginInfo]:
    """Return the plugins with the user's settings, each converted to its default's type."""
    changed: dict[str, dict[str, Any]] = {}
    for name, values in given.items():
        plugin = find(plugins, name)
        settings = changed.setdefault(plugin.location, dict(plugin.settings))
        if plugin.error:
            continue
        for key, value in values.items():
            if key not in settings:
                hint = "" if settings else "it has none"
                raise unknown(f"setting of {plugin.name}", key, settings, hint)
            try:
                settings[key] = TypeAdapter(type(plugin.settings[key])).validate_python(value)
            except ValidationError as error:
                problem = error.errors()[0]["msg"].replace("Input should", "it should")
                raise BadInput(f"{plugin.name}.{key} cannot be {value!r}: {problem}.") from None
    return [
        plugin.changed(settings=changed.get(plugin.location, plugin.settings)) for plugin in plugins
    ]


def _with_requirements(chosen: list[PluginInfo], plugins: Sequence[PluginInfo]) -> list[PluginInfo]:
    for plugin in chosen:  # the list grows during the loop
        for name in plugin.requires:
            if not any(other.answers_to(name) for other in chosen):
                if not any(other.answers_to(name) for other in plugins):
                    raise BadInput(f"{plugin.name} requires {name}, which is not installed.")
                chosen.append(find(plugins, name))
    return chosen


def in_order(chosen: list[PluginInfo]) -> list[PluginInfo]:
    """Return the plugins in the given order, except where one must follow another."""
    ordered: list[PluginInfo] = []

    def add(plugin: PluginInfo, waiting: list[PluginInfo]) -> None:
        if plugin in waiting:
            cycle = " after ".join(
                link.name for link in [*waiting[waiting.index(plugin) :], plugin]
            )
            raise BadInput(
                f"these optimizations cannot be ordered: {cycle}. "
                "Leave one out, or change its `after`."
            )
        if plugin not in ordered:
            for other in chosen:
                if other.is_among([*plugin.after, *plugin.requires]):
                    add(other, [*waiting, plugin])
            ordered.append(plugin)

    for plugin in chosen:
        add(plugin, [])
    return ordered


def reject_conflicts(chosen: Sequence[PluginInfo]) -> None:
    for index, plugin in enumerate(chosen):
        for other in chosen[:index]:
            if plugin.conflicts_with(other):
                raise BadInput(f"{other.name} and {plugin.name} conflict. Choose one of them.")


def select(
    plugins: Sequence[PluginInfo], names: Sequence[str], allow_conflicts: bool = False
) -> list[PluginInfo]:
    """Return the named optimizations and those that they require, in order."""
    chosen: list[PluginInfo] = []
    for entry in names:
        name, _, choice = entry.partition("=")
        if spelling(name) in ("none", "baseline") and not with_name(plugins, name):
            continue
        if asks_for_all([name]) and not with_name(plugins, name):
            raise BadInput(
                "--opt all is for ladder and search, which choose between conflicting "
                "optimizations. Name the ones that you want."
            )
        plugin = find(plugins, name.strip())
        if all(plugin.location != other.location for other in chosen):
            chosen.append(plugin.choosing(choice.strip() or None))
    ordered = in_order(_with_requirements(chosen, plugins))
    if not allow_conflicts:
        reject_conflicts(ordered)
    return ordered


def select_defaults(plugins: Sequence[PluginInfo], target: HostName) -> list[PluginInfo]:
    """Return what a ladder tries without --opt.

    Installed plugins may conflict with each other. The ladder chooses between them as it runs.
    """
    reject_conflicts([plugin for plugin in plugins if plugin.is_file])
    defaults = [plugin for plugin in plugins if target in plugin.default_for or plugin.is_file]
    return _select_many(plugins, defaults)


def select_working(plugins: Sequence[PluginInfo], names: Sequence[str]) -> list[PluginInfo]:
    """Like `select`, but raise if one of the chosen plugins could not be loaded."""
    chosen = select(plugins, names)
    for plugin in chosen:
        if plugin.error:
            raise Failure(f"{plugin.name} ({plugin.source}) {plugin.error}")
    return chosen


def asks_for_all(names: Sequence[str]) -> bool:
    return any(spelling(name) == "all" for name in names)


def select_all(plugins: Sequence[PluginInfo], names: Sequence[str]) -> list[PluginInfo]:
    """Return the plugins for `--opt all`.

    Other names beside `all` give a plugin its choice, or add a plugin that `all` leaves out.
    """
    named = select(
        plugins, [name for name in names if not asks_for_all([name])], allow_conflicts=True
    )
    for_speed = (
        plugin for plugin in plugins if plugin.goal != "memory" and plugin.changes != "batches"
    )
    others = [plugin for plugin in for_speed if all(plugin.name != other.name for other in named)]
    return _select_many(plugins, others, named)


def _select_many(
    plugins: Sequence[PluginInfo], wanted: Sequence[PluginInfo], named: Sequence[PluginInfo] = ()
) -> list[PluginInfo]:
    others = [
        find(plugins, plugin.name).unnamed()
        for plugin in wanted
        if plugin.unless_named != "skip" or plugin.is_file
    ]
    chosen = sorted([*named, *others], key=lambda plugin: plugin.order)
    for plugin in chosen:
        missing = [
            name for name in plugin.requires if not any(other.answers_to(name) for other in plugins)
        ]
        if missing:
            plugin.error, plugin.requires = f"it requires {missing[0]}, which is not installed", []
    return in_order(_with_requirements(chosen, plugins))


def prerequisites(plugin: PluginInfo, ladder: Sequence[PluginInfo]) -> list[PluginInfo]:
    """Return everything that `plugin` requires, directly or indirectly, in ladder order."""
    needed = [plugin]
    for other in reversed(ladder):
        if other.name != plugin.name and any(other.is_among(user.requires) for user in needed):
            needed.append(other)
    return needed[:0:-1]


def needs(plugin: PluginInfo, other: PluginInfo, ladder: Sequence[PluginInfo]) -> bool:
    """Whether `plugin` requires `other`, directly or indirectly."""
    return any(required.name == other.name for required in prerequisites(plugin, ladder))
