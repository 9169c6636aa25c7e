"""Lets a real run fall back to uncompiled code when compiled code cannot do what the script asks.

A compiled pass has no second derivative, which shows only when the script asks for one. So its
outputs go through an autograd node that can rerun the pass uncompiled, and differentiate that.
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
from perfadvisor.toolkit import upstream_leaves, upstream_nodes


def _differentiable(value: Any) -> list[Tensor]:
    leaves = toolkit.tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]


def _replaced(value: Any, old: list[Tensor], new: Any) -> Any:
    """Return `value` with each tensor in `old` replaced by its counterpart in `new`."""
    by_id = dict(zip(map(id, old), new))
    return toolkit.tree_map_only(Tensor, lambda tensor: by_id.get(id(tensor), tensor), value)


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Restore the model's buffers, such as batch norm's statistics, after an extra pass."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    yield
    for buffer, value in saved:
        buffer.data.copy_(value)


@dataclass
class _Pass:
    """What is needed to rerun one compiled forward pass uncompiled."""

    guard: Guard
    arguments: Any
    autocast: torch.autocast
    #: The inputs that need a gradient, followed by the weights.
    sources: list[Tensor]
    input_count: int
    output_nodes: list[Any]
    was_rerun: bool = False

    def gradients(self, grad_outputs: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        """Rerun the pass uncompiled, and return the gradients of the `sources`."""
        inputs, model = self.sources[: self.input_count], self.guard.model
        for node in upstream_nodes(self.output_nodes, [tensor.grad_fn for tensor in inputs]):
            toolkit.disable_compiled_backward(node)
        self.was_rerun = True
        is_second_order = torch.is_grad_enabled()
        with torch.enable_grad():
            # One source may depend on another. Aliases keep its gradient from being counted twice.
            aliases = [tensor.view_as(tensor) for tensor in self.sources]
            args, kwargs = _replaced(self.arguments, inputs, aliases)
            by_id = dict(zip(map(id, self.sources), aliases))
            weights = {
                name: by_id.get(id(weight), weight) for name, weight in model.named_parameters()
            }
            with buffers_kept(model), self.autocast:
                output = torch.func.functional_call(model, weights, args, kwargs)
        pairs = [pair for pair in zip(_differentiable(output), grad_outputs) if pair[1] is not None]
        if not pairs:
            return (None,) * len(aliases)
        outputs, output_gradients = zip(*pairs)
        return torch.autograd.grad(
            outputs, aliases, output_gradients, create_graph=is_second_order, allow_unused=True
        )


class _Fork(torch.autograd.Function):
    """Sends gradients through the compiled pass, or through an uncompiled rerun if it must."""

    @staticmethod
    def forward(context: Any, record: _Pass, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.record = record
        context.set_materialize_grads(False)
        return tuple(output.detach() for output in tensors[len(record.sources) :])

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        record, keeps_graph = context.record, toolkit.backward_keeps_graph()
        if record is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        context.record = record if keeps_graph else None  # the record keeps the batch in memory
        if record.was_rerun or record.guard.refuses_backward(keeps_graph):
            return (None, *record.gradients(grad_outputs), *(None for _ in grad_outputs))
        return (None, *(None for _ in record.sources), *grad_outputs)


class Guard:
    """Replaces the compiled call of `model`, and falls back to the uncompiled one if needed."""

    def __init__(self, name: str, model: nn.Module, training: Training) -> None:
        self.model, self._name, self._training = model, name, training
        self._compiled = toolkit.compiled_call(model)
        self._hook_count: int | None = None
        self._latest_handle = -1
        self._keeps_graph: bool | None = None

    def _fall_back(self, why: str) -> None:
        toolkit.set_compiled_call(self.model, None)
        self._training.step_aside(self._name, why)

    def refuses_backward(self, keeps_graph: bool) -> bool:
        """Whether the compiled code cannot run this backward pass. If so, fall back for good."""
        if torch.is_grad_enabled():
            self._fall_back("the script asks for a second derivative, with create_graph=True")
            return True
        if self._keeps_graph is None:
            self._keeps_graph = keeps_graph
        if refuses := keeps_graph and not self._keeps_graph:
            self._fall_back("the script now keeps its graph, with retain_graph=True")
        return refuses

    def _has_new_hooks(self) -> bool:
        # Every new hook takes an id, so the layers need counting only when the next id has moved.
        if self._latest_handle == RemovableHandle.next_id:
            return False
        self._latest_handle = RemovableHandle.next_id
        count = toolkit.count_hooks(self.model)
        self._hook_count = count if self._hook_count is None else self._hook_count
        return count > self._hook_count

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        uncompiled = toolkit.uncompiled_call(self.model)
        if torch.compiler.is_dynamo_compiling():  # the script compiles it too
            return uncompiled(*args, **kwargs)
        if self._has_new_hooks():
            self._fall_back("the script added a hook to a layer, which compiled code would miss")
            return uncompiled(*args, **kwargs)
        try:
            output = self._compiled(*args, **kwargs)
        except Exception as error:
            if not toolkit.is_compiler_error(error):
                raise
            self._fall_back(f"the compiler failed: {str(error).strip().splitlines()[0][:200]}")
            return uncompiled(*args, **kwargs)
        return self._forked(output, args, kwargs)

    def _forked(self, output: Any, args: Any, kwargs: Any) -> Any:
        if not (outputs := _differentiable(output)):
            return output
        inputs = list({id(tensor): tensor for tensor in _differentiable((args, kwargs))}.values())
        # Unused weights are left out, because their hooks would be called with None.
        leaves = (
            leaf for leaf in upstream_leaves(outputs, inputs) if isinstance(leaf, nn.Parameter)
        )
        sources = list({id(tensor): tensor for tensor in (*inputs, *leaves)}.values())
        device_type = self._training.device.type
        autocast = torch.autocast(
            device_type,
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
        )
        nodes = [tensor.grad_fn for tensor in outputs]
        record = _Pass(self, (args, kwargs), autocast, sources, len(inputs), nodes)
        return _replaced(output, outputs, _Fork.apply(record, *sources, *outputs))
