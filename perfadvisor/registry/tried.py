"""Turns `--try "ARGS"` and `--try-env NAME=VALUE` into rungs."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.errors import BadInput
from perfadvisor.results.plugin_info import PluginInfo

_BLANK = PluginInfo(
    name="try", location="perfadvisor.worker.probe.tried", is_built_in=True, order=0
)
_OPTION = re.compile(r"(--?[A-Za-z][\w.-]*)|\+*([A-Za-z][\w./@-]*)=")


def _from_arguments(text: str, command: Sequence[str]) -> PluginInfo:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise BadInput(f"--try {text} cannot be read: {str(error).lower()}.") from None
    if not words:
        raise BadInput('--try is empty. Give your script\'s arguments, as in --try "--amp".')
    if Path(command[0]).name.endswith("sh") and "-c" in command[1:2]:
        raise BadInput(
            "--try appends arguments to the command, which sh -c ignores. "
            "Put the command in a shell script that passes its arguments on."
        )
    return _BLANK.changed(name=f"try {shlex.join(words)}", arguments=words)


def _from_variable(text: str) -> PluginInfo:
    name, has_value, value = text.strip().partition("=")
    if not (has_value and re.fullmatch(r"[A-Za-z_]\w*", name)):
        raise BadInput(f"--try-env takes NAME=VALUE, such as OMP_NUM_THREADS=4, not {text!r}.")
    if name == "PYTHONPATH":
        raise BadInput(
            "--try-env cannot set PYTHONPATH, because perfadvisor uses it to attach to the script. "
            "Use compare instead."
        )
    return _BLANK.changed(name=f"env {name}={value}", variables={name: value})


def _what_it_sets(plugin: PluginInfo) -> set[str]:
    options = filter(None, map(_OPTION.match, plugin.arguments))
    return {*plugin.variables, *(match[1] or match[2] for match in options)}


def tried_plugins(
    arguments: Sequence[str], variables: Sequence[str], command: Sequence[str]
) -> list[PluginInfo]:
    """Return a plugin for each --try and --try-env. Two that set the same option conflict."""
    if (arguments or variables) and not command:
        raise BadInput("--try and --try-env are for your own script. Name it after --.")
    parsed = [
        *(_from_arguments(text, command) for text in arguments),
        *map(_from_variable, variables),
    ]
    plugins = list({plugin.name: plugin for plugin in parsed}.values())
    for plugin in plugins:
        plugin.conflicts = [
            other.name
            for other in plugins
            if other is not plugin and _what_it_sets(other) & _what_it_sets(plugin)
        ]
    return plugins
