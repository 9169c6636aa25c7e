"""A framework's own options for an optimization."""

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
    #: For the framework's call, as source code.
    keywords: Mapping[str, str]
    #: Code to put before that call.
    statement: str = ""

    @property
    def companions(self) -> dict[str, str]:
        """Keywords that must be given too, unless something else sets them."""
        needed = (self.framework.companions.get(name, {}) for name in self.keywords)
        return {k: code for each in needed for k, code in each.items() if k not in self.keywords}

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
    # The entry under its bare name is for bf16.
    is_other_type = plugin.choice == "fp16" and plugin.computes_in != "fp16"
    return table.get(plugin.label, None if is_other_type else table.get(plugin.name))


def _filled(code: str, plugin: PluginInfo, status: Status) -> str:
    return plugin.filled(code).replace("{device}", status.device)


def plugins_own_code(status: Status, plugin: PluginInfo) -> dict[str, str]:
    """By the name of each framework in use, what the plugin itself says to write."""
    names = [each.name for each in status.script.frameworks] if status.script else []
    return {
        n: _filled(code, plugin, status)
        for n, code in plugin.framework_options.items()
        if n in names
    }


def _keywords_in(code: str) -> dict[str, str]:
    """Of `Class(keyword=value)`. A plugin's option need not be such a call."""
    with contextlib.suppress(SyntaxError):
        call = ast.parse(code, mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            given = (each for each in call.keywords if each.arg)
            return {k.arg or "": ast.get_source_segment(code, k.value) or "" for k in given}
    return {}


def framework_edits(status: Status, plugin: PluginInfo) -> list[FrameworkEdit]:
    found, own = [], plugins_own_code(status, plugin)
    for framework in status.script.frameworks if status.script else ():
        listed = _entry(framework.options, plugin) or {}
        keywords = _keywords_in(own.get(framework.name, ""))
        keywords = keywords or {
            name: _filled(code, plugin, status) for name, code in listed.items()
        }
        statement = "" if keywords else _entry(framework.statements, plugin) or ""
        if keywords or statement:
            found.append(FrameworkEdit(framework, keywords, _filled(statement, plugin, status)))
    return found
