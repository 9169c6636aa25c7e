"""Puts a statement about a model after the line that makes it, under a name that it has there."""

import re
from collections.abc import Iterator

import libcst as cst

from perfadvisor.protocol import Observation, Site
from perfadvisor.script.editing import snippets
from perfadvisor.script.editing.project import Place, Project
from perfadvisor.script.editing.syntax import Syntax, called_name, code_of

_METHOD = re.compile(r"\{model\}\.(\w+)\(")
_WRAPPERS = re.compile(r"DDP|FSDP|\w*DataParallel|fully_shard")


def _targets(node: cst.CSTNode) -> Iterator[str]:
    if isinstance(node, cst.Assign):
        yield from (name for each in node.targets for name in _targets(each.target))
    elif isinstance(node, cst.AnnAssign):
        yield from _targets(node.target)
    elif isinstance(node, cst.Tuple | cst.List):
        yield from (name for each in node.elements for name in _targets(each.value))
    elif isinstance(node, cst.Name | cst.Attribute | cst.Subscript):
        yield code_of(node)


def _holder(statement: cst.SimpleStatementLine, site: Site) -> str | None:
    """What the statement assigns, if that was the model, or else the part of it that was."""
    found: list[tuple[int, str]] = []
    for target in _targets(statement.body[0]):
        spelt = target.replace("'", '"')
        rests = (each.removeprefix(spelt) for each in site.holders if each.startswith(spelt))
        found += ((len(rest), target + rest) for rest in rests if rest[:1] in ("", ".", "["))
    return min(found)[1] if found else None


def _wraps(syntax: Syntax, statement: cst.SimpleStatementLine) -> bool:
    calls = syntax.all(cst.Call, statement)
    return any(_WRAPPERS.fullmatch(called_name(each)) for each in calls)


def _torchs_method(model: Observation, name: str) -> str:
    """The start of a call that reaches torch's own method, where the model has another."""
    if name not in model.own_methods:
        return f"{{model}}.{name}("
    if model.inner:
        return f"{{model}}.{model.inner}.{name}("
    return f"torch.nn.Module.{name}({{model}}, "


def insert_after_model(project: Project, seen: Observation, code: str, device: str) -> Place | None:
    code = _METHOD.sub(lambda found: _torchs_method(seen, found[1]), code).replace(", )", ")")
    code = code.replace('"{device}"', "next({model}.parameters()).device.type")
    code = code.replace("{device}", device)
    for site in seen.stack:
        source = project.source(site.file)
        if not (source and (statement := source.syntax.statement_at(site))):
            continue
        if _wraps(source.syntax, statement):
            return None  # in `model = DDP(Net())`, it would have to come before the wrapper
        if holder := _holder(statement, site):
            code = snippets.fitted(code, source.syntax, statement, {"model": holder})
            if not source.provide_torch(code, statement):
                return None
            source.insert_after(statement, code)
            shown = f"after this line: {' '.join(code.split())}"
            return Place(site.file, source.syntax.end_line(statement), shown)
    return None
