"""Splits a model's call along its batch, and tells whether the rows are independent."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from perfadvisor import toolkit

PLAIN_TYPES = (type(None), bool, int, float, str)


@dataclass
class ModelCall:
    """The arguments of one call. Each tensor as long as the first has one row for each sample."""

    leaves: list[Any]
    layout: Any
    rows: int

    @classmethod
    def of(cls, args: Any, kwargs: Any) -> ModelCall:
        leaves, layout = toolkit.tree_flatten((args, kwargs))
        batched = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim())
        return cls(leaves, layout, next(map(len, batched), 0))

    def has_rows(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.dim() > 0 and len(leaf) == self.rows

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def is_plain(self) -> bool:
        """Whether it has only constants and dense tensors that need no gradient."""
        return all(
            leaf.layout == torch.strided and not leaf.requires_grad
            if isinstance(leaf, Tensor)
            else type(leaf) in PLAIN_TYPES
            for leaf in self.leaves
        )

    def run(self, function: Callable[..., Any], rows: Any = None) -> tuple[list[Any], Any]:
        """Call `function` on these rows, or on all. Return its output's leaves and layout."""
        leaves = [
            leaf[rows] if rows is not None and self.has_rows(leaf) else leaf for leaf in self.leaves
        ]
        args, kwargs = toolkit.tree_unflatten(leaves, self.layout)
        return toolkit.tree_flatten(function(*args, **kwargs))


class CreatedTensors(TorchFunctionMode):
    """Notes the tensors that are created under it, to tell later whether anything kept one."""

    def __init__(self) -> None:
        super().__init__()
        self._created: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for leaf in toolkit.tree_leaves(result):
            if isinstance(leaf, Tensor) and not any(leaf is argument for argument in args):
                self._created.append(weakref.ref(leaf))
        return result

    @property
    def are_all_freed(self) -> bool:
        return all(reference() is None for reference in self._created)


@contextlib.contextmanager
def noting_autocast(device: torch.device) -> Iterator[set[torch.dtype]]:
    """Collect the types that autocast uses in layers. It may be turned on inside `forward`."""
    dtypes: set[torch.dtype] = set()

    def note(*_: Any) -> None:
        if torch.is_autocast_enabled(device.type):
            dtypes.add(torch.get_autocast_dtype(device.type))

    note()
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield dtypes


def is_close(actual: Tensor, expected: Tensor, is_coarse: bool = False) -> bool:
    """Whether two results differ only by rounding, in the precision that is in use."""
    if actual.shape != expected.shape:
        return False
    is_coarse |= expected.element_size() < 4 or torch.is_autocast_enabled(expected.device.type)
    tolerance = 0.03 if is_coarse else 3e-3 if expected.is_cuda else 1e-4  # a GPU may use TF32
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def uses_batch_statistics(model: nn.Module) -> bool:
    """Whether a layer normalises over the batch, or keeps running statistics."""
    return any(
        (layer.training and getattr(layer, "track_running_stats", False))
        or (isinstance(layer, toolkit.BatchNorm) and (layer.training or layer.running_mean is None))
        for layer in model.modules()
    )


def _file_of(hook: Any) -> str:
    function = getattr(hook, "func", hook)
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    return code.co_filename if code else ""


def leaks_activations(model: nn.Module) -> bool:
    """Whether results leave the model by hooks or attributes. Ask after a pass with gradients."""
    attributes = [
        [value for name, value in vars(layer).items() if name != "forward"]
        for layer in model.modules()
    ]
    stored = (leaf for leaf in toolkit.tree_leaves(attributes) if isinstance(leaf, Tensor))
    has_own_hooks = any(
        toolkit.is_user_file(_file_of(hook))
        for layer in model.modules()
        for hooks in toolkit.forward_hooks(layer)
        for hook in hooks.values()
    )
    return has_own_hooks or any(tensor.grad_fn for tensor in stored)


def random_state(device: torch.device) -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


@contextlib.contextmanager
def from_random_state(state: list[Tensor], device: torch.device) -> Iterator[None]:
    """Use the random numbers that follow `state`, and leave the script's own unchanged."""

    def load(values: list[Tensor]) -> None:
        torch.set_rng_state(values[0])
        if device.type == "cuda":
            torch.cuda.set_rng_state(values[1], device)

    current = random_state(device)
    load(state)
    try:
        yield
    finally:
        load(current)


@contextlib.contextmanager
def without_gradients() -> Iterator[None]:
    """Like `torch.no_grad`, but autocast's cache keeps no weight that was cast without a graph."""
    try:
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()
