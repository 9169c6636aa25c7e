"""Keep the activations that a script computes twice, where there is memory for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode

from perfadvisor import Edit, Optimization, Training, hookimpl, model_switches, toolkit
from perfadvisor.toolkit.datasets import most_growth

#: Of the free memory, for the longest batch.
ROOM = 0.7


@dataclass
class _Found:
    #: What the checkpointed regions allocate for the longest batch. None until a pass was watched.
    needed: int | None = None
    free: int = 0
    is_due: bool = False
    undo: list[Callable[[], object]] = field(default_factory=list)


_found: WeakKeyDictionary[Training, _Found] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="checkpointing_off",
        summary="no gradient checkpointing, where the memory is there",
        aliases=("no_checkpointing", "gradient_checkpointing_off"),
        conflicts=("activation_checkpointing",),
        hurts="on a device with less memory than this one",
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


class _Counting(TorchFunctionMode):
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
        for each in toolkit.tree_leaves(result) if self._depth else ():
            if type(each) is torch.Tensor and not toolkit.is_view(each):
                self.allocated += each.numel() * each.element_size()
        if self._depth and function.__name__ == "scaled_dot_product_attention" and result.is_cpu:
            # With dropout it keeps its weights, their mask and their product.
            self.allocated += 3 * 4 * result.shape[:-1].numel() * result.shape[-2]
        return result


def _of(training: Training) -> _Found:
    return _found.setdefault(training, _Found())


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    found, counting = _of(training), _Counting()
    if found.needed is not None:
        yield
        return
    put_back = toolkit.around_checkpoints(counting.region, bypass=False)
    try:
        with counting:
            yield
    finally:
        put_back()
    growth = max(map(most_growth, training.loaders), default=1) if counting.allocated else 1
    found.needed = round(counting.allocated * growth)
    found.free = toolkit.free_bytes(training.device, training.ranks)
    found.is_due = True  # not yet: other plugins may still be watching the same calls


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    found = _of(training)
    if training.host != "script" or found.needed == 0:
        return "nothing is checkpointed"
    if found.needed is not None and found.needed > ROOM * found.free:
        return f"its longest batch may take {found.needed >> 20:,} MiB of {found.free >> 20:,} free"
    return None


@hookimpl
def perfadvisor_setup(training: Training) -> None:
    found = _of(training)
    found.is_due = False
    if found.needed and not found.undo and not perfadvisor_unavailable(training):
        found.undo.append(toolkit.around_checkpoints(contextlib.nullcontext, bypass=True))
        # Compiled code has checkpoints of its own, so a model with a switch is told as well.
        found.undo += [
            turn_on() for _, turn_on in model_switches(training.models, "no_checkpointing")
        ]


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> None:
    if name == "step" and _of(training).is_due:
        perfadvisor_setup(training)


@hookimpl
def perfadvisor_switch(training: Training) -> Callable[[], None]:
    found = _of(training)

    def put_back() -> None:
        while found.undo:
            found.undo.pop()()

    return put_back


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return bool(_of(training).undo)


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    kept = f"it keeps up to {(_of(training).needed or 0) >> 20:,} MiB more"
    return perfadvisor_unavailable(training) or kept
