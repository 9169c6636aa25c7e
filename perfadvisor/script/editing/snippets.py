"""Fits the code of an edit into its place: its names, its indentation and its blank lines."""

import functools
import itertools
from collections.abc import Callable, Mapping

import libcst as cst
from libcst import matchers, metadata

from perfadvisor.script.editing.syntax import Syntax

BLANK_LINE = cst.EmptyLine(indent=False)
Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement


class _Rewriter(cst.CSTTransformer):
    def __init__(self, rewrite: Callable[[cst.CSTNode, cst.CSTNode], cst.CSTNode]) -> None:
        self._rewrite = rewrite

    def on_leave(self, original_node: cst.CSTNodeT, updated_node: cst.CSTNodeT) -> cst.CSTNodeT:
        return self._rewrite(original_node, updated_node)  # type: ignore[return-value]


@functools.lru_cache(maxsize=256)
def _own_names(code: str) -> tuple[cst.Module, dict[str, set[cst.CSTNode]]]:
    """The names that the code brings into its scope, each with the nodes that spell it."""
    wrapper = metadata.MetadataWrapper(cst.parse_module(code), unsafe_skip_copy=True)
    scope = wrapper.resolve(metadata.ScopeProvider)[wrapper.module]
    assert scope is not None
    found: dict[str, set[cst.CSTNode]] = {}
    for each in scope.assignments:
        # What is read before it is bound, as in `x = f(x)`, is a variable of the script's.
        is_new = all(access.referents for access in scope.accesses[each.name])
        if type(each) is metadata.Assignment and is_new:
            spelt = {getattr(each.node, "name", each.node), *(a.node for a in each.references)}
            found.setdefault(each.name, set()).update(spelt)
    return wrapper.module, found


def fitted(code: str, syntax: Syntax, at: cst.CSTNode, holes: Mapping[str, str]) -> str:
    """With each `{hole}` filled in, and with other names where the script uses its own."""
    for hole in holes:
        code = code.replace(f"{{{hole}}}", f"__{hole}__")
    module, own = _own_names(code)
    renamed: dict[cst.CSTNode, cst.CSTNode] = {}
    for name, nodes in own.items():
        if name.strip("_") not in holes and not syntax.is_free(name, at):
            others = (f"{name}_{number}" for number in itertools.count(2))
            free = next(each for each in others if syntax.is_free(each, at) and each not in code)
            renamed |= dict.fromkeys(nodes, cst.Name(free))
    code = module.visit(_Rewriter(renamed.get)).code
    for hole, text in holes.items():
        code = code.replace(f"__{hole}__", text)
    return code


def statements(code: str, step: str, is_top_level: bool) -> list[Statement]:
    """Each level of indentation in `code` becomes `step`."""

    def lay_out(_: cst.CSTNode, node: cst.CSTNode) -> cst.CSTNode:
        if isinstance(node, cst.IndentedBlock):
            return node.with_changes(indent=step)
        return BLANK_LINE if isinstance(node, cst.EmptyLine) and not node.comment else node

    module = cst.parse_module(code if is_top_level else code.replace("\n\n\n", "\n\n"))
    module = module.visit(_Rewriter(lay_out))
    return [
        *(each.with_changes(leading_lines=module.header) for each in module.body[:1]),
        *module.body[1:],
    ]


def uses_torch(code: cst.CSTNode) -> bool:
    is_imported = matchers.findall(code, matchers.ImportAlias(matchers.Name("torch"), None))
    is_read = matchers.findall(code, matchers.Attribute(matchers.Name("torch")))
    return bool(is_read) and not is_imported
