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
def _defined_names(code: str) -> tuple[cst.Module, dict[str, set[cst.CSTNode]]]:
    """Parse the code. Return it with the names that it defines, and the nodes that spell each."""
    wrapper = metadata.MetadataWrapper(cst.parse_module(code), unsafe_skip_copy=True)
    scope = wrapper.resolve(metadata.ScopeProvider)[wrapper.module]
    assert scope is not None
    nodes_by_name: dict[str, set[cst.CSTNode]] = {}
    for binding in scope.assignments:
        # A name that is read before it is bound, as in `x = f(x)`, belongs to the script.
        is_new = all(access.referents for access in scope.accesses[binding.name])
        if type(binding) is metadata.Assignment and is_new:
            nodes = {
                getattr(binding.node, "name", binding.node),
                *(a.node for a in binding.references),
            }
            nodes_by_name.setdefault(binding.name, set()).update(nodes)
    return wrapper.module, nodes_by_name


def fitted(code: str, syntax: Syntax, at: cst.CSTNode, holes: Mapping[str, str]) -> str:
    """Fill in each `{hole}`, and rename the code's variables that clash with the script's."""
    for hole in holes:
        code = code.replace(f"{{{hole}}}", f"__{hole}__")
    module, defined = _defined_names(code)
    renamed: dict[cst.CSTNode, cst.CSTNode] = {}
    for name, nodes in defined.items():
        if name.strip("_") not in holes and not syntax.is_free(name, at):
            candidates = (f"{name}_{number}" for number in itertools.count(2))
            free = next(
                candidate
                for candidate in candidates
                if syntax.is_free(candidate, at) and candidate not in code
            )
            renamed |= dict.fromkeys(nodes, cst.Name(free))
    code = module.visit(_Rewriter(renamed.get)).code
    for hole, text in holes.items():
        code = code.replace(f"__{hole}__", text)
    return code


def statements(code: str, step: str, is_top_level: bool) -> list[Statement]:
    """Parse the code into statements, with `step` as each level of indentation."""

    def lay_out(_: cst.CSTNode, node: cst.CSTNode) -> cst.CSTNode:
        if isinstance(node, cst.IndentedBlock):
            return node.with_changes(indent=step)
        return BLANK_LINE if isinstance(node, cst.EmptyLine) and not node.comment else node

    module = cst.parse_module(code if is_top_level else code.replace("\n\n\n", "\n\n"))
    module = module.visit(_Rewriter(lay_out))
    return [
        *(first.with_changes(leading_lines=module.header) for first in module.body[:1]),
        *module.body[1:],
    ]


def uses_torch(code: cst.CSTNode) -> bool:
    is_imported = matchers.findall(code, matchers.ImportAlias(matchers.Name("torch"), None))
    is_read = matchers.findall(code, matchers.Attribute(matchers.Name("torch")))
    return bool(is_read) and not is_imported
