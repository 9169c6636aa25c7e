"""`perfadvisor.apply`: the probe of `run -- COMMAND`, put in place by the script itself."""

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
    """A failure matters only if this plugin was asked for."""
    return completed(plugin, describe(plugin.location)).within("script")


def _needed(names: list[str], known: list[PluginInfo]) -> list[PluginInfo]:
    """Imports a plugin only if a name calls for it: this is the user's own process."""
    unread = installed_plugins()
    for name in names:  # grows as it goes
        for plugin in sorted(unread, key=lambda c: (not c.answers_to(name), not c.is_built_in)):
            if any(each.answers_to(name) for each in known):
                break
            unread.remove(plugin)
            known.append(_read(plugin))
        names += [
            needed
            for plugin in known
            for needed in plugin.requires
            if plugin.answers_to(name) and needed not in names
        ]
    return known


def apply_here(asked: Sequence[str], settings: Mapping[str, Any]) -> None:
    importlib.import_module("torch")  # first: under a ladder, that is when its probe arrives
    from perfadvisor.worker.probe.attach import probe_of_this_process

    words = [word.strip() for each in map(str, asked) for word in each.split(",")]
    files = {w: _read(file_plugins([Path(w)])[0]) for w in words if w.endswith(".py")}
    names = [files[word].name if word in files else word for word in words]
    own_settings = read_plugin_settings(settings)
    known = _needed([*(n.partition("=")[0] for n in names), *own_settings], [*files.values()])
    chosen = selection.select_working(selection.with_settings(known, own_settings), names)
    probe = probe_of_this_process()
    if probe.has_begun:
        raise BadInput("the training has begun. Call perfadvisor.apply at the top of the script.")
    # What a ladder is trying on top of this script counts as a rival too.
    tried = [_read(PluginInfo(name="tried", location=each.location)) for each in probe.asked]
    selection.reject_conflicts([*_applied, *chosen, *tried])
    _applied.extend(chosen)
    probe.applied += [plugin.spec for plugin in chosen]
