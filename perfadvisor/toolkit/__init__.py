"""Helpers for plugins. The built-in optimizations use these, and no perfadvisor internals.

Most of these wrap a private part of torch that differs between its releases. Two larger helpers
are modules of their own: `toolkit.datasets` and `toolkit.deferred`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from perfadvisor.toolkit.autograd import upstream_leaves, upstream_nodes
from perfadvisor.toolkit.queries import free_bytes, has_shards, is_compiled, why_no_bf16
from perfadvisor.worker import torch_compat as _torch_compat
from perfadvisor.worker.devices import device_of
from perfadvisor.worker.devices.copies import on_copy
from perfadvisor.worker.process import is_user_file
from perfadvisor.worker.repeatable import host_random_state, keeping_random_state
from perfadvisor.worker.settings import batch_size_of
from perfadvisor.worker.torch_compat import (
    BatchNorm,
    all_sharded_modules,
    allow_bypassing_workers,
    allow_reading_ahead,
    around_checkpoints,
    backward_keeps_graph,
    before_gradients_are_read,
    communication_hooks,
    compile_in_place,
    compile_stats,
    compiled_call,
    count_hooks,
    count_writes,
    direct_call,
    disable_compiled_backward,
    drop_unsynced_gradients,
    foreach_copy_,
    foreach_mul,
    foreach_mul_,
    forward_hooks,
    fsdp_param_groups,
    function_name,
    has_explicit_prefetch,
    has_gradient_hooks,
    is_compiler_error,
    is_sharded,
    is_view,
    next_batch_reader,
    own_buffers,
    postprocess_batches,
    reduce_unsynced_gradients,
    replays_cuda_graphs,
    reuse_iterator,
    run_step_hooks,
    set_compiled_call,
    set_next_batch,
    set_unscales,
    sharding_of,
    shut_down_loader_workers,
    stored_values,
    substitute_datasets,
    uncompiled_call,
    unscale_and_check,
    unscales,
    unsharded_class,
)

__all__ = [
    "BatchNorm",
    "all_sharded_modules",
    "allow_bypassing_workers",
    "allow_reading_ahead",
    "around_checkpoints",
    "backward_keeps_graph",
    "batch_size_of",
    "before_gradients_are_read",
    "communication_hooks",
    "compile_in_place",
    "compile_stats",
    "compiled_call",
    "count_hooks",
    "count_writes",
    "device_of",
    "direct_call",
    "disable_compiled_backward",
    "drop_unsynced_gradients",
    "foreach_copy_",
    "foreach_mul",
    "foreach_mul_",
    "forward_hooks",
    "free_bytes",
    "fsdp_param_groups",
    "function_name",
    "has_explicit_prefetch",
    "has_gradient_hooks",
    "has_shards",
    "host_random_state",
    "is_compiled",
    "is_compiler_error",
    "is_sharded",
    "is_user_file",
    "is_view",
    "keeping_random_state",
    "next_batch_reader",
    "on_copy",
    "own_buffers",
    "postprocess_batches",
    "reduce_unsynced_gradients",
    "replays_cuda_graphs",
    "reuse_iterator",
    "run_step_hooks",
    "set_compiled_call",
    "set_next_batch",
    "set_unscales",
    "sharding_of",
    "shut_down_loader_workers",
    "stored_values",
    "substitute_datasets",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "uncompiled_call",
    "unscale_and_check",
    "unscales",
    "unsharded_class",
    "upstream_leaves",
    "upstream_nodes",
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
