"""Walks autograd's graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def nodes_behind(ends: Iterable[Any], stops: Iterable[Any] = ()) -> list[Any]:
    """These nodes, and all that they pass gradients to, short of `stops`."""
    seen = {None, *stops}
    found = [node for node in dict.fromkeys(ends) if node not in seen]
    seen.update(found)
    for node in found:  # grows as it goes
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                found.append(earlier)
    return found


def leaves_behind(ends: Iterable[Tensor], stops: Iterable[Tensor] = ()) -> list[Tensor]:
    nodes = nodes_behind((each.grad_fn for each in ends), (each.grad_fn for each in stops))
    return [node.variable for node in nodes if hasattr(node, "variable")]
