"""Looks at the tensors of one step for needless work that a trace cannot show."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from perfadvisor.hooks import Training
from perfadvisor.worker import tensors
from perfadvisor.worker.profiling.messages import Inspection, Table
from perfadvisor.worker.torch_compat import has_compiled, sharding_of

#: A smaller table is cheap to update whole.
MIN_TABLE_VALUES = 10**6


@contextlib.contextmanager
def _observing_dropout(inspection: Inspection) -> Iterator[None]:
    original, largest = nn.functional.dropout, 0

    def dropout(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal largest
        # Sparse, meta and traced tensors cannot be counted. Their share of zeros stays unknown.
        with contextlib.suppress(Exception):
            if type(input) is Tensor and input.numel() > largest:
                inspection.dropout_zeros = 1 - int(input.count_nonzero()) / input.numel()
                largest = input.numel()
        return original(input, *args, **kwargs)

    nn.functional.dropout = dropout
    try:
        yield
    finally:
        nn.functional.dropout = original


def inspect_step(
    training: Training, module_names: Mapping[int, str]
) -> Generator[None, None, Inspection]:
    inspection = Inspection()
    updated = {
        id(weight) for optimizer in training.optimizers for weight in tensors.optimized(optimizer)
    }
    trained_values = sum(
        weight.numel()
        for optimizer in training.optimizers
        for weight in tensors.optimized(optimizer)
        if weight.requires_grad
    )
    unused: dict[int, tuple[str, int]] = {}
    tables: dict[str, Table] = {}

    def note_unused(name: str, weight: Tensor, _: Tensor) -> None:
        unused[id(weight)] = name, weight.numel()

    def note_table(name: str, gradient: Tensor) -> None:
        if not gradient.is_sparse:
            rows_read = int(gradient.count_nonzero(1).count_nonzero())
            tables[name] = Table(name, len(gradient), rows_read, gradient.numel() / trained_values)

    # Without an optimizer, or with master or sharded weights, the updated weights are unknown.
    knows_updates = updated and not (training.masters or sharding_of(training.models))
    modules = (module for model in training.models for module in model.modules())
    with contextlib.ExitStack() as hooks:
        if not has_compiled():  # compiled code would be compiled again
            hooks.enter_context(_observing_dropout(inspection))
        for module in modules if knows_updates else ():
            name = module_names[id(module)]
            for weight in module.parameters(recurse=False):
                is_table = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
                if weight.requires_grad and id(weight) not in updated:
                    hook = functools.partial(note_unused, name, weight)
                    hooks.enter_context(weight.register_hook(hook))
                elif weight.requires_grad and is_table and weight.numel() >= MIN_TABLE_VALUES:
                    hooks.enter_context(weight.register_hook(functools.partial(note_table, name)))
        yield
    inspection.unused_modules = sorted({name for name, _ in unused.values()})
    inspection.unused_values = sum(values for _, values in unused.values())
    for optimizer in training.optimizers:
        if len(groups := optimizer.param_groups) > inspection.groups:
            settings = {repr([group.get(name) for name in optimizer.defaults]) for group in groups}
            inspection.groups, inspection.distinct_groups = len(groups), len(settings)
    inspection.frozen_modules = sorted(
        {
            module_names[id(module)]
            for model in training.models
            for module in model.modules()
            if {weight.requires_grad for weight in module.parameters()} == {False}
        }
    )
    inspection.tables = list(tables.values())
    return inspection
