"""Turn off a script's gradient checkpointing, if there is enough memory for the activations.

That saves recomputing them in the backward pass. The plugin observes one pass to estimate how much
memory the longest batch would need.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode

from perfadvisor import Edit, Optimization, Training, hookimpl, model_switches, toolkit
from perfadvisor.toolkit.datasets import max_batch_growth

#: The longest batch may take at most this share of the free memory.
MAX_MEMORY_SHARE = 0.7


@dataclass
class _State:
    #: The bytes that checkpointed regions allocate for the longest batch. None until it is
    #: observed.
    needed_bytes: int | None = None
    free_bytes: int = 0
    #: Whether checkpointing is to be turned off at the start of the next step.
    is_due: bool = False
    undo: list[Callable[[], object]] = field(default_factory=list)


_states: WeakKeyDictionary[Training, _State] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="checkpointing_off",
        summary="no gradient checkpointing, if there is enough memory",
        aliases=("no_checkpointing", "gradient_checkpointing_off"),
        conflicts=("activation_checkpointing",),
        hurts="Training may run out of memory on a device with less memory than this one.",
        edit="call each block itself, in place of checkpoint(block, ...)",
        patch=(Edit("keyword", "gradient_checkpointing=False"),),
        saves={"backward": 0.33},
        own_options=tuple(
            f"{name}=false"
            for name in ("gradient_checkpointing", "grad_checkpointing", "activation_checkpointing")
        ),
        order=3,
        default_for=("script",),
    )


class _AllocationCounter(TorchFunctionMode):
    """Adds up the bytes of the tensors that are created inside checkpointed regions."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated = self._depth = 0

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not self._depth:
            return result
        for leaf in toolkit.tree_leaves(result):
            if type(leaf) is torch.Tensor and not toolkit.is_view(leaf):
                self.allocated += leaf.numel() * leaf.element_size()
        if function.__name__ == "scaled_dot_product_attention" and result.is_cpu:
            # With dropout, this keeps three fp32 tensors: the weights, their mask and their
            # product.
            self.allocated += 3 * 4 * result.shape[:-1].numel() * result.shape[-2]
        return result


def _state_of(training: Training) -> _State:
    return _states.setdefault(training, _State())


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    state, counter = _state_of(training), _AllocationCounter()
    if state.needed_bytes is not None:
        yield
        return
    restore = toolkit.around_checkpoints(counter.region, bypass=False)
    try:
        with counter:
            yield
    finally:
        restore()
    growth = max(map(max_batch_growth, training.loaders), default=1) if counter.allocated else 1
    state.needed_bytes = round(counter.allocated * growth)
    state.free_bytes = toolkit.free_bytes(training.device, training.ranks)
    # The change must wait, because other plugins may still be observing the same calls.
    state.is_due = True


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    state = _state_of(training)
    if training.host != "script" or state.needed_bytes == 0:
        return "nothing is checkpointed"
    if state.needed_bytes is not None and state.needed_bytes > MAX_MEMORY_SHARE * state.free_bytes:
        needed_mib, free_mib = state.needed_bytes >> 20, state.free_bytes >> 20
        return f"the longest batch may need {needed_mib:,} MiB, too much of the {free_mib:,} free"
    return None


@hookimpl
def perfadvisor_setup(training: Training) -> None:
    state = _state_of(training)
    state.is_due = False
    if state.needed_bytes and not state.undo and not perfadvisor_unavailable(training):
        state.undo.append(toolkit.around_checkpoints(contextlib.nullcontext, bypass=True))
        # Compiled code handles checkpoints itself, so the model's own switch is used too, if it has
        # one.
        state.undo += [
            turn_on() for _, turn_on in model_switches(training.models, "no_checkpointing")
        ]


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> None:
    if name == "step" and _state_of(training).is_due:
        perfadvisor_setup(training)


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None]:
    state = _state_of(training)

    def restore() -> None:
        while state.undo:
            state.undo.pop()()

    return restore


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(_state_of(training).undo)


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    detail = f"it keeps up to {(_state_of(training).needed_bytes or 0) >> 20:,} MiB more"
    return perfadvisor_unavailable(training) or detail
