"""Exchange gradients only in the last backward pass before an update, under DDP or FSDP2.

Which pass is the last is foreseen from the steps so far. An exchange too many does no harm, so near
the ends of an epoch, where scripts cut an accumulation short, every pass has one.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from perfadvisor import Optimization, Training, hookimpl, toolkit

from .fsdp_support import sharded

_NAME = "accumulate_no_sync"


@dataclass
class _Count:
    #: The backward passes of this step so far, and of the one before the last.
    passes: int = 0
    earlier: int = 0
    is_steady: bool = False
    batches: int = 0
    batches_in_epoch: float = math.inf
    #: The exchange is off, by our doing.
    is_holding: bool = False
    skipped: int = 0
    script_skips: bool = False
    #: Whether this step skips exchanges, once the ranks have agreed on that.
    step_skips: bool | None = None


_counts: WeakKeyDictionary[Training, _Count] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name=_NAME,
        summary="no exchange of gradients while they are being accumulated",
        aliases=("no_sync", "ddp_no_sync", "fsdp_no_sync"),
        conflicts=("ddp_static_graph",),
        hurts="under FSDP2, every rank holds whole gradients until the last pass",
        edit="for all but the last pass: with model.no_sync() under DDP, or "
        "model.set_requires_gradient_sync(False) under FSDP2",
        saves={"backward": 0.3},
        order=44,
        default_for=(),
        unless_named="skip",
    )


def _of(training: Training) -> _Count:
    return _counts.setdefault(training, _Count())


def _exchanges(training: Training) -> bool:
    groups = toolkit.shard_groups(sharded(training))
    flags = [each.require_backward_grad_sync for each in training.replicas]
    return all([*flags, *(group.reduce_grads for group in groups)])


def _hold(training: Training, is_holding: bool) -> None:
    _of(training).is_holding = is_holding
    for replica in training.replicas:
        replica.require_backward_grad_sync = not is_holding
        replica.require_forward_param_sync = True  # buffers are sent as often as they were
    for module in sharded(training):
        module.set_requires_gradient_sync(not is_holding, recurse=False)


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    is_off = not _exchanges(training)
    yield
    _of(training).script_skips = is_off or not (_of(training).is_holding or _exchanges(training))


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script" or (training.models and training.backward_passes < 2):
        return "no gradients are accumulated"
    if len(training.optimizers) > 1:
        return "its backward passes are for several optimizers"
    if any(replica.static_graph for replica in training.replicas):
        return "DDP's static graph cannot skip an exchange"
    is_alone = training.models and not (training.replicas or sharded(training))
    return "needs DDP or FSDP2" if is_alone else None


@hookimpl
def perfadvisor_epoch(loader: Any, training: Training) -> None:
    count = _of(training)
    count.batches, count.batches_in_epoch = 0, math.inf
    with contextlib.suppress(TypeError, NotImplementedError):
        count.batches_in_epoch = len(loader)


@hookimpl
def perfadvisor_batch(training: Training) -> None:
    _of(training).batches += 1


def _may_skip(training: Training) -> bool:
    count, usual = _of(training), training.backward_passes
    if count.script_skips or _NAME in training.stepped_aside or not torch.is_grad_enabled():
        return False
    if count.step_skips is None:
        # A trainer may take a whole step's batches, and one more, before it uses the first.
        is_inside = usual + 1 < count.batches < count.batches_in_epoch - usual + 1
        may = count.is_steady and (is_inside or not training.loaders)
        count.step_skips = _all_ranks_agree(may and len(training.optimizers) == 1, training)
    return count.step_skips and count.passes + 1 < usual


def _all_ranks_agree(answer: bool, training: Training) -> bool:
    """Their loaders may be of other lengths, or only one of them may be read."""
    if training.backward_passes < 2 or not (training.replicas or sharded(training)):
        return False
    answers = torch.tensor(int(answer), device=training.device)
    torch.distributed.all_reduce(answers, torch.distributed.ReduceOp.MIN)
    return bool(answers)


@contextlib.contextmanager
def _backward(training: Training) -> Iterator[None]:
    yield
    _of(training).passes += 1
    _of(training).skipped += _of(training).is_holding


@torch.no_grad()
def _catch_up(training: Training) -> None:
    if not (_of(training).is_holding and _of(training).passes):
        return
    training.step_aside(_NAME, "an update came early, and its gradients were exchanged only then")
    _hold(training, False)
    for module in sharded(training):
        toolkit.reduce_held_gradients(module)
    for replica in training.replicas:
        for gradient in (each.grad for each in replica.parameters() if each.grad is not None):
            gradient /= replica.process_group.size()
            torch.distributed.all_reduce(gradient, group=replica.process_group)


@hookimpl
def perfadvisor_setup(training: Training) -> None:
    toolkit.before_gradients_are_read(lambda: _catch_up(training))


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> Any:
    count = _of(training)
    if name == "step":
        count.is_steady = count.earlier == training.backward_passes
        count.earlier, count.passes, count.step_skips = training.backward_passes, 0, None
    elif name == "forward" and ((skips := _may_skip(training)) or count.is_holding):
        _hold(training, skips)
    elif name == "zero_grad" and count.is_holding:
        toolkit.drop_held_gradients(sharded(training))
    elif name == "optimizer":
        _catch_up(training)
    return _backward(training) if name == "backward" else None


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    count = _of(training)
    return count.script_skips or bool(count.skipped and _NAME not in training.stepped_aside)
