"""Prints the public names, hooks and flags of the installed perfadvisor, to keep with a release."""

import dataclasses
import inspect
import json
from importlib.metadata import entry_points

import typer.main

import perfadvisor
from perfadvisor import hooks, testing
from perfadvisor.cli import app


def _parameters(function):
    return [
        f"{each.kind.name.lower()} {each.name}{'' if each.default is each.empty else '='}"
        for each in inspect.signature(function).parameters.values()
    ]


def _members(thing):
    if inspect.isfunction(thing):
        return _parameters(thing)
    if dataclasses.is_dataclass(thing):  # in order, since they may be given by position
        return _parameters(thing) + [n for n in vars(thing) if n[0] != "_" and callable(vars(thing)[n])]
    return list(getattr(thing, "model_fields", ()))


def surface():
    """For each public thing, its parts."""
    found = {f"perfadvisor.{n}": _members(getattr(perfadvisor, n)) for n in perfadvisor.__all__}
    found |= {f"testing.{name}": _members(getattr(testing, name)) for name in testing.__all__}
    found["testing.CLAUSES"] = list(testing.CLAUSES)
    for name, hook in vars(hooks.Hooks).items():
        if name.startswith("perfadvisor_"):
            found[f"hook {name}"] = list(inspect.signature(hook).parameters)[1:]
    root = typer.main.get_command(app)
    for name, command in {"perfadvisor": root, **root.commands}.items():
        options = [each for each in command.params if each.param_type_name == "option"]
        found[f"command {name}"] = sorted(flag for each in options for flag in each.opts)
    for group in ("perfadvisor", "perfadvisor.rules", "console_scripts"):
        ours = [each for each in entry_points(group=group) if each.dist.name == "perfadvisor"]
        found[f"entry points {group}"] = sorted({each.name for each in ours})
    return found


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
