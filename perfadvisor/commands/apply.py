"""`perfadvisor.apply`: lets a script install the probe that `perfadvisor run` would inject."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perfadvisor.errors import BadInput
from perfadvisor.registry import selection
from perfadvisor.registry.catalog import completed, file_plugins, installed_plugins
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.worker.describe import describe
from perfadvisor.workload.request import read_plugin_settings

_applied: list[PluginInfo] = []


def _read(plugin: PluginInfo) -> PluginInfo:
    """Import a plugin and read its metadata. An error is recorded, and raised only on use."""
    return completed(plugin, describe(plugin.location)).within("script")


def _load_needed(names: list[str], loaded: list[PluginInfo]) -> list[PluginInfo]:
    """Load the named plugins and those that they require.

    It stops importing as soon as a name is found, because this is the user's own process.
    """
    unread = installed_plugins()
    for name in names:  # Requirements are appended to `names` during the loop.
        for plugin in sorted(unread, key=lambda p: (not p.answers_to(name), not p.is_built_in)):
            if any(other.answers_to(name) for other in loaded):
                break
            unread.remove(plugin)
            loaded.append(_read(plugin))
        names += [
            needed
            for plugin in loaded
            for needed in plugin.requires
            if plugin.answers_to(name) and needed not in names
        ]
    return loaded


def apply_here(asked: Sequence[str], settings: Mapping[str, Any]) -> None:
    # Import torch first: under a ladder, that import installs the ladder's probe.
    importlib.import_module("torch")
    from perfadvisor.worker.probe.attach import probe_of_this_process

    words = [word.strip() for argument in map(str, asked) for word in argument.split(",")]
    files = {w: _read(file_plugins([Path(w)])[0]) for w in words if w.endswith(".py")}
    names = [files[word].name if word in files else word for word in words]
    plugin_settings = read_plugin_settings(settings)
    known = _load_needed(
        [*(n.partition("=")[0] for n in names), *plugin_settings], [*files.values()]
    )
    chosen = selection.select_working(selection.with_settings(known, plugin_settings), names)
    probe = probe_of_this_process()
    if probe.has_begun:
        raise BadInput(
            "the training has already begun. Call perfadvisor.apply at the top of the script."
        )
    # Optimizations that a ladder is trying on top of this script can conflict too.
    tried = [_read(PluginInfo(name="tried", location=spec.location)) for spec in probe.asked]
    selection.reject_conflicts([*_applied, *chosen, *tried])
    _applied.extend(chosen)
    probe.applied += [plugin.spec for plugin in chosen]
