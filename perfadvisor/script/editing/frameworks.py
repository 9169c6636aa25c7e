"""Finds a framework's own options for an optimization."""

import ast
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from perfadvisor.protocol import Framework, Status
from perfadvisor.results.plugin_info import PluginInfo

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class FrameworkEdit:
    framework: Framework
    #: The keyword arguments for the framework's call, with their values as source code.
    keywords: Mapping[str, str]
    #: Code to put before that call.
    statement: str = ""

    @property
    def companions(self) -> dict[str, str]:
        """Keywords that must be given too, unless something else sets them."""
        needed = (self.framework.companions.get(name, {}) for name in self.keywords)
        return {k: code for group in needed for k, code in group.items() if k not in self.keywords}

    @property
    def is_in_the_script(self) -> bool:
        call = self.framework.call
        return bool(call and call.is_direct and call.stack)

    def __str__(self) -> str:
        framework = self.framework
        if not self.keywords:
            return self.statement.replace("{owner}", "model").expandtabs(4)
        owner = next(iter(framework.classes), framework.title)
        return f"{owner}(..., {', '.join(map('='.join, self.keywords.items()))})"


def _entry(table: Mapping[str, Entry], plugin: PluginInfo) -> Entry | None:
    # The entry under the plugin's bare name is for bf16, so it does not apply when fp16 was chosen.
    is_other_type = plugin.choice == "fp16" and plugin.computes_in != "fp16"
    # Nor does it apply to a memory saver that was given a strength.
    is_partial = plugin.goal == "memory" and plugin.choice not in (None, "all")
    return table.get(plugin.label, None if is_other_type or is_partial else table.get(plugin.name))


def _filled(code: str, plugin: PluginInfo, status: Status) -> str:
    return plugin.filled(code).replace("{device}", status.device)


def plugins_own_code(status: Status, plugin: PluginInfo) -> dict[str, str]:
    """Return the code that the plugin itself declares for each framework in use, by its name."""
    names = [framework.name for framework in status.script.frameworks] if status.script else []
    return {
        name: _filled(code, plugin, status)
        for name, code in plugin.framework_options.items()
        if name in names
    }


def _keywords_in(code: str) -> dict[str, str]:
    """Return the keywords in `Class(keyword=value)`, or none if the code is not such a call."""
    with contextlib.suppress(SyntaxError):
        call = ast.parse(code, mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            given = (keyword for keyword in call.keywords if keyword.arg)
            return {k.arg or "": ast.get_source_segment(code, k.value) or "" for k in given}
    return {}


def framework_edits(status: Status, plugin: PluginInfo) -> list[FrameworkEdit]:
    edits, declared = [], plugins_own_code(status, plugin)
    for framework in status.script.frameworks if status.script else ():
        listed = _entry(framework.options, plugin) or {}
        keywords = _keywords_in(declared.get(framework.name, ""))
        keywords = keywords or {
            name: _filled(code, plugin, status) for name, code in listed.items()
        }
        statement = "" if keywords else _entry(framework.statements, plugin) or ""
        if keywords or statement:
            edits.append(FrameworkEdit(framework, keywords, _filled(statement, plugin, status)))
    return edits
