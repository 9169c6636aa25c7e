"""Walks autograd's graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def upstream_nodes(ends: Iterable[Any], stops: Iterable[Any] = ()) -> list[Any]:
    """Return these autograd nodes and all that they pass gradients to, stopping at `stops`."""
    seen = {None, *stops}
    nodes = [node for node in dict.fromkeys(ends) if node not in seen]
    seen.update(nodes)
    for node in nodes:  # the list grows during the loop
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def upstream_leaves(ends: Iterable[Tensor], stops: Iterable[Tensor] = ()) -> list[Tensor]:
    """Return the leaf tensors that get gradients from `ends`, without going past `stops`."""
    nodes = upstream_nodes(
        (tensor.grad_fn for tensor in ends), (tensor.grad_fn for tensor in stops)
    )
    return [node.variable for node in nodes if hasattr(node, "variable")]
