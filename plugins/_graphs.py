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


def leaves_behind(loss: Tensor) -> list[Tensor]:
    return [node.variable for node in nodes_behind([loss.grad_fn]) if hasattr(node, "variable")]
