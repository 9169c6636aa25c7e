"""Helpers for plugins. The built-in optimizations use these, and no perfadvisor internals.

Most of these wrap a private part of torch that differs between its releases. Two larger helpers
are modules of their own: `toolkit.datasets` and `toolkit.deferred`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from perfadvisor.toolkit.autograd import leaves_behind, nodes_behind
from perfadvisor.toolkit.queries import has_shards, is_compiled, why_no_bf16
from perfadvisor.worker import torch_compat as _torch_compat
from perfadvisor.worker.process import is_user_file
from perfadvisor.worker.torch_compat import (
    BatchNorm,
    allow_bypassing_workers,
    allow_reading_ahead,
    around_checkpoints,
    around_step,
    backward_keeps_graph,
    before_gradients_are_read,
    call_directly,
    call_uncompiled,
    communication_hooks,
    compile_figures,
    compile_in_place,
    compiled_call,
    copy_each,
    count_hooks,
    count_writes,
    drop_held_gradients,
    end_loader_workers,
    every_sharded_module,
    finish_batches,
    foreach_mul,
    forward_hooks,
    free_bytes,
    give_next,
    has_gradient_hooks,
    is_compilers_error,
    is_sharded,
    is_view,
    let_unscale,
    multiply_each,
    name_of,
    next_batch_of,
    own_buffers,
    prefetches_by_hand,
    reduce_held_gradients,
    replays_cuda_graphs,
    set_compiled_call,
    shard_groups,
    sharding_of,
    silence_compiled_backward,
    stored_values,
    unscale_and_check,
    unscales,
    unsharded_class,
)

__all__ = [
    "BatchNorm",
    "allow_bypassing_workers",
    "allow_reading_ahead",
    "around_checkpoints",
    "around_step",
    "backward_keeps_graph",
    "before_gradients_are_read",
    "call_directly",
    "call_uncompiled",
    "communication_hooks",
    "compile_figures",
    "compile_in_place",
    "compiled_call",
    "copy_each",
    "count_hooks",
    "count_writes",
    "drop_held_gradients",
    "end_loader_workers",
    "every_sharded_module",
    "finish_batches",
    "foreach_mul",
    "forward_hooks",
    "free_bytes",
    "give_next",
    "has_gradient_hooks",
    "has_shards",
    "is_compiled",
    "is_compilers_error",
    "is_sharded",
    "is_user_file",
    "is_view",
    "leaves_behind",
    "let_unscale",
    "multiply_each",
    "name_of",
    "next_batch_of",
    "nodes_behind",
    "own_buffers",
    "prefetches_by_hand",
    "reduce_held_gradients",
    "replays_cuda_graphs",
    "set_compiled_call",
    "shard_groups",
    "sharding_of",
    "silence_compiled_backward",
    "stored_values",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "unscale_and_check",
    "unscales",
    "unsharded_class",
    "why_no_bf16",
]


def tree_flatten(tree: Any) -> tuple[list[Any], Any]:
    """Return the leaves of nested tuples, lists and dicts, and a layout for `tree_unflatten`."""
    return _torch_compat.tree_flatten(tree)


def tree_unflatten(leaves: Iterable[Any], layout: Any) -> Any:
    """Rebuild a nested structure from its leaves and the layout that `tree_flatten` returned."""
    return _torch_compat.tree_unflatten(leaves, layout)


def tree_leaves(tree: Any) -> list[Any]:
    """Return the leaves of nested tuples, lists and dicts."""
    return _torch_compat.tree_leaves(tree)


def tree_map_only(types: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a copy of a nested structure with `function` applied to each leaf of these types."""
    return _torch_compat.tree_map_only(types, function, tree)
