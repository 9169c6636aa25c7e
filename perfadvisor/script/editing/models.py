"""Inserts a statement after the line that creates a model, using the model's name at that line."""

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
        yield from (name for assigned in node.targets for name in _targets(assigned.target))
    elif isinstance(node, cst.AnnAssign):
        yield from _targets(node.target)
    elif isinstance(node, cst.Tuple | cst.List):
        yield from (name for element in node.elements for name in _targets(element.value))
    elif isinstance(node, cst.Name | cst.Attribute | cst.Subscript):
        yield code_of(node)


def _holder(statement: cst.SimpleStatementLine, site: Site) -> str | None:
    """Return the expression for the model: the statement's target, or the part that holds it."""
    candidates: list[tuple[int, str]] = []
    for target in _targets(statement.body[0]):
        normalized = target.replace("'", '"')
        rests = (
            holder.removeprefix(normalized)
            for holder in site.holders
            if holder.startswith(normalized)
        )
        candidates += ((len(rest), target + rest) for rest in rests if rest[:1] in ("", ".", "["))
    return min(candidates)[1] if candidates else None


def _wraps(syntax: Syntax, statement: cst.SimpleStatementLine) -> bool:
    calls = syntax.all(cst.Call, statement)
    return any(_WRAPPERS.fullmatch(called_name(call)) for call in calls)


def _torch_method_call(model: Observation, name: str) -> str:
    """Return the start of a call to torch's own method, even if the model overrides it."""
    if name not in model.own_methods:
        return f"{{model}}.{name}("
    if model.inner:
        return f"{{model}}.{model.inner}.{name}("
    return f"torch.nn.Module.{name}({{model}}, "


def insert_after_model(
    project: Project, observation: Observation, code: str, device: str
) -> Place | None:
    code = _METHOD.sub(lambda match: _torch_method_call(observation, match[1]), code).replace(
        ", )", ")"
    )
    code = code.replace('"{device}"', "next({model}.parameters()).device.type")
    code = code.replace("{device}", device)
    for site in observation.stack:
        source = project.source(site.file)
        if not (source and (statement := source.syntax.statement_at(site))):
            continue
        if _wraps(source.syntax, statement):
            return None  # in `model = DDP(Net())`, the new code would have to precede the wrapper
        if holder := _holder(statement, site):
            code = snippets.fitted(code, source.syntax, statement, {"model": holder})
            if not source.provide_torch(code, statement):
                return None
            source.insert_after(statement, code)
            shown = f"after this line: {' '.join(code.split())}"
            return Place(site.file, source.syntax.end_line(statement), shown)
    return None
