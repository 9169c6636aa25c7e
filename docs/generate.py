"""Regenerates the tables in the docs that come from the code. Run: python docs/generate.py"""

import dataclasses
import importlib
import inspect
import re
import typing
from importlib.metadata import distribution
from pathlib import Path

import typer.main
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from perfadvisor import toolkit
from perfadvisor.cli import app
from perfadvisor.results.base import Result, Verdict
from perfadvisor.results.store import KINDS
from perfadvisor.workload.config import OTHER_NAMES, Config

DOCS = Path(__file__).parent
_PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(
        f"| {' | '.join(c.replace('|', chr(92) + '|') for c in row)} |\n" for row in lines
    )


def code(*words: object) -> str:
    return ", ".join(f"`{word}`" for word in words)


def optimizations() -> str:
    entries = distribution("perfadvisor").entry_points.select(group="perfadvisor")
    plugins = [importlib.import_module(entry.module).perfadvisor_describe() for entry in entries]
    rows = []
    for plugin in sorted(plugins, key=lambda plugin: plugin.order):
        conflicts = [
            c.name for c in plugins if c.name in plugin.conflicts or plugin.name in c.conflicts
        ]
        notes = {
            "Aliases": plugin.aliases,
            "Requires": plugin.requires,
            "Conflicts": sorted(conflicts),
        }
        more = "".join(f". {title}: {code(*names)}" for title, names in notes.items() if names)
        changes, hosts = code(plugin.changes), ", ".join(plugin.default_for)
        rows.append([code(plugin.name), plugin.summary + more, changes, plugin.hurts, hosts])
    return table(["name", "what it does", "changes", "when it hurts", "default for"], rows)


def commands() -> str:
    found = typer.main.get_command(app).commands
    flags: dict[tuple[str, str], list[str]] = {}
    rows = []
    for name, command in found.items():
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        rows.append([code(" ".join([name, *arguments])), " ".join(command.help.split())])
        for each in command.params:
            if each.param_type_name == "option" and not each.hidden:
                spelt = code(*(f"{flag} {each.metavar or ''}".strip() for flag in each.opts))
                flags.setdefault((spelt, each.help), []).append(name)
    by_flag = [[flag, said, ", ".join(names)] for (flag, said), names in sorted(flags.items())]
    return (
        table(["command", "purpose"], rows) + "\n" + table(["flag", "meaning", "commands"], by_flag)
    )


def settings() -> str:
    rows = []
    for name, field in Config.model_fields.items():
        names = [name, *(other for other, meant in OTHER_NAMES.items() if meant == name)]
        default = Config().model_dump(mode="json")[name]
        shown = "" if default in (None, [], {}) else code(str(default).lower())
        rows.append([code(*names), shown, field.description])
    return table(["key", "default", "meaning"], rows)


def helpers() -> str:
    rows = []
    for name in toolkit.__all__:
        helper = getattr(toolkit, name)
        if helper.__module__.startswith("perfadvisor"):
            arguments = ", ".join(inspect.signature(helper).parameters)
            summary = (inspect.getdoc(helper) or "").partition("\n")[0]
            rows.append([code(f"{name}({arguments})"), summary])
        else:  # an alias of something private in torch, whose docstring may change
            rows.append([code(name), f"torch's {code(helper.__name__)}."])
    return table(["name", "description"], rows)


def _type(kind: object, seen: list[type[BaseModel]]) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return _type(parts[0], seen)
    if kind == Verdict:
        return "[verdict](#json)"
    if origin is typing.Literal:
        return " or ".join(f'`"{part}"`' for part in parts)
    if origin is tuple and len(set(parts)) == 2:
        kinds = [_type(part, seen) for part in parts if part is not ...]
        return f"list of {kinds[0]}" if ... in parts else f"pair of {' and '.join(kinds)}"
    if origin in (list, tuple, dict):
        return f"{'map' if origin is dict else 'list'} of {_type(parts[-1], seen)}"
    if parts:
        return " or ".join(_type(part, seen) for part in parts)
    if dataclasses.is_dataclass(kind) or (inspect.isclass(kind) and issubclass(kind, BaseModel)):
        if kind not in seen:
            seen.append(kind)
        return f"[{kind.__name__}](#{kind.__name__.lower()})"
    names = {type(None): "null", str: "text", int: "integer", float: "number", bool: "boolean"}
    return names.get(kind, "anything")


def results() -> str:
    seen: list[type[BaseModel]] = [Result, *KINDS.values()]
    parts = []
    for model in seen:  # _type appends the nested types that it meets
        own = [each for each in model.__mro__ if each.__module__.startswith("perfadvisor")]
        parent = next((each for each in own[1:] if issubclass(each, Result)), None)
        source = "".join(map(inspect.getsource, own))
        comments = {
            key: " ".join(comment.replace("#:", "").split())
            for comment, key in re.findall(r"((?: +#: .*\n)+) +(\w+):", source)
        }
        hints = typing.get_type_hints(model) if dataclasses.is_dataclass(model) else {}
        fields = {name: FieldInfo(annotation=hint) for name, hint in hints.items()}
        rows = [
            [code(field.alias or name), _type(field.annotation, seen), comments.get(name, "")]
            for name, field in (fields or model.model_fields).items()
            if not parent or name not in parent.model_fields or name == "kind"
        ]
        about = [inspect.cleandoc(model.__doc__)] if vars(model).get("__doc__") else []
        about += [f"It also has the keys of {_type(parent, seen)}."] if parent else []
        parts += [f"### {model.__name__}\n", *(f"{line}\n" for line in about)]
        parts.append(table(["key", "type", "note"], rows))
    return "\n".join(parts)


def pages() -> dict[Path, str]:
    """Returns the content of each page with its tables regenerated."""
    writers = {
        each.__name__: each for each in (optimizations, commands, settings, helpers, results)
    }
    return {
        path: _PART.sub(lambda found: found[1] + writers[found[2]]() + found[3], path.read_text())
        for path in DOCS.glob("*.md")
    }


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content)
