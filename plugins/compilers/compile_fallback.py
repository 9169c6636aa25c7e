"""Lets a real run go on without its compiled code, when that cannot follow the script.

A compiled pass has no second derivative, and that shows only when one is asked for. So its outputs
go through a node that can instead compute the pass again, uncompiled, and differentiate that.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from perfadvisor import Training, toolkit
from perfadvisor.toolkit import leaves_behind, nodes_behind


def _differentiable(value: Any) -> list[Tensor]:
    leaves = toolkit.tree_leaves(value)
    return [each for each in leaves if isinstance(each, Tensor) and each.requires_grad]


def _replaced(value: Any, old: list[Tensor], new: Any) -> Any:
    by_id = dict(zip(map(id, old), new))
    return toolkit.tree_map_only(Tensor, lambda each: by_id.get(id(each), each), value)


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    kept = [(buffer, buffer.clone()) for buffer in model.buffers()]
    yield
    for buffer, value in kept:
        buffer.data.copy_(value)


@dataclass
class _Pass:
    guard: Guard
    arguments: Any
    autocast: torch.autocast
    #: The inputs that need a gradient, and then the weights.
    sources: list[Tensor]
    inputs: int
    compiled_ends: list[Any]
    is_redone: bool = False

    def gradients(self, arriving: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        """Of the `sources`, from the same pass uncompiled."""
        inputs, model = self.sources[: self.inputs], self.guard.model
        for node in nodes_behind(self.compiled_ends, [each.grad_fn for each in inputs]):
            toolkit.silence_compiled_backward(node)
        self.is_redone, is_second_order = True, torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, so that what reaches one source is not counted again for another behind it.
            aliases = [each.view_as(each) for each in self.sources]
            args, kwargs = _replaced(self.arguments, inputs, aliases)
            by_id = dict(zip(map(id, self.sources), aliases))
            weights = {name: by_id.get(id(each), each) for name, each in model.named_parameters()}
            with buffers_kept(model), self.autocast:
                output = torch.func.functional_call(model, weights, args, kwargs)
        pairs = [pair for pair in zip(_differentiable(output), arriving) if pair[1] is not None]
        if not pairs:
            return (None,) * len(aliases)
        ends, given = zip(*pairs)
        return torch.autograd.grad(
            ends, aliases, given, create_graph=is_second_order, allow_unused=True
        )


class _Fork(torch.autograd.Function):
    """Sends gradients through the compiled pass or, if that cannot take them, around it."""

    @staticmethod
    def forward(context: Any, record: _Pass, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.record = record
        context.set_materialize_grads(False)
        return tuple(each.detach() for each in tensors[len(record.sources) :])

    @staticmethod
    def backward(context: Any, *arriving: Tensor | None) -> tuple[Tensor | None, ...]:
        record, keeps_graph = context.record, toolkit.backward_keeps_graph()
        if record is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        context.record = record if keeps_graph else None  # which holds the batch
        if record.is_redone or record.guard.refuses_backward(keeps_graph):
            return (None, *record.gradients(arriving), *(None for _ in arriving))
        return (None, *(None for _ in record.sources), *arriving)


class Guard:
    """Stands in for the compiled call of `model`."""

    def __init__(self, name: str, model: nn.Module, training: Training) -> None:
        self.model, self._name, self._training = model, name, training
        self._compiled = toolkit.compiled_call(model)
        self._hooks: int | None = None
        self._latest_handle = -1
        self._keeps_graph: bool | None = None

    def _fall_back(self, why: str) -> None:
        toolkit.set_compiled_call(self.model, None)
        self._training.step_aside(self._name, why)

    def refuses_backward(self, keeps_graph: bool) -> bool:
        if torch.is_grad_enabled():
            self._fall_back("the script asks for a second derivative, with create_graph=True")
            return True
        if self._keeps_graph is None:
            self._keeps_graph = keeps_graph
        if refuses := keeps_graph and not self._keeps_graph:
            self._fall_back("the script now keeps its graph, with retain_graph=True")
        return refuses

    def _has_new_hooks(self) -> bool:
        if self._latest_handle == RemovableHandle.next_id:
            return False
        self._latest_handle, count = RemovableHandle.next_id, toolkit.count_hooks(self.model)
        self._hooks = count if self._hooks is None else self._hooks
        return count > self._hooks

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        uncompiled = toolkit.call_uncompiled(self.model)
        if torch.compiler.is_dynamo_compiling():  # the script compiles it too
            return uncompiled(*args, **kwargs)
        if self._has_new_hooks():
            self._fall_back("the script added a hook to a layer, which compiled code would miss")
            return uncompiled(*args, **kwargs)
        try:
            output = self._compiled(*args, **kwargs)
        except Exception as error:
            if not toolkit.is_compilers_error(error):
                raise
            self._fall_back(f"the compiler failed: {str(error).strip().splitlines()[0][:200]}")
            return uncompiled(*args, **kwargs)
        return self._forked(output, args, kwargs)

    def _forked(self, output: Any, args: Any, kwargs: Any) -> Any:
        if not (ends := _differentiable(output)):
            return output
        inputs = list({id(each): each for each in _differentiable((args, kwargs))}.values())
        # Not the unused weights, whose hooks would then be called with None.
        leaves = (each for each in leaves_behind(ends, inputs) if isinstance(each, nn.Parameter))
        sources = list({id(each): each for each in (*inputs, *leaves)}.values())
        kind = self._training.device.type
        autocast = torch.autocast(
            kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        )
        nodes = [each.grad_fn for each in ends]
        record = _Pass(self, (args, kwargs), autocast, sources, len(inputs), nodes)
        return _replaced(output, ends, _Fork.apply(record, *sources, *ends))
