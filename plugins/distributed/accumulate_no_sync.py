"""Exchange gradients only in the last backward pass before an update, under DDP or FSDP2.

The plugin predicts which pass is the last from the steps so far. An extra exchange does no harm, so
every pass exchanges near the start and end of an epoch, where scripts cut an accumulation short.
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
class _State:
    #: The number of backward passes in this step so far, and in the step before the previous one.
    passes: int = 0
    earlier_passes: int = 0
    is_steady: bool = False
    batches: int = 0
    batches_in_epoch: float = math.inf
    #: Whether this plugin has turned the exchange off.
    is_holding: bool = False
    skipped: int = 0
    script_skips: bool = False
    #: Whether this step skips exchanges, once the ranks have agreed on that.
    step_skips: bool | None = None


_states: WeakKeyDictionary[Training, _State] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name=_NAME,
        summary="no exchange of gradients while they are being accumulated",
        aliases=("no_sync", "ddp_no_sync", "fsdp_no_sync"),
        conflicts=("ddp_static_graph",),
        hurts="Under FSDP2, every rank holds unsharded gradients until the last pass, which takes "
        "more memory.",
        edit="for all but the last pass: with model.no_sync() under DDP, or "
        "model.set_requires_gradient_sync(False) under FSDP2",
        saves={"backward": 0.3},
        order=44,
        default_for=(),
        unless_named="skip",
    )


def _state_of(training: Training) -> _State:
    return _states.setdefault(training, _State())


def _is_exchange_on(training: Training) -> bool:
    groups = toolkit.fsdp_param_groups(sharded(training))
    flags = [replica.require_backward_grad_sync for replica in training.replicas]
    return all([*flags, *(group.reduce_grads for group in groups)])


def _hold(training: Training, is_holding: bool) -> None:
    _state_of(training).is_holding = is_holding
    for replica in training.replicas:
        replica.require_backward_grad_sync = not is_holding
        replica.require_forward_param_sync = True  # buffers are still broadcast in every pass
    for module in sharded(training):
        module.set_requires_gradient_sync(not is_holding, recurse=False)


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    is_off = not _is_exchange_on(training)
    yield
    _state_of(training).script_skips = is_off or not (
        _state_of(training).is_holding or _is_exchange_on(training)
    )


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if training.host != "script" or (training.models and training.backward_passes < 2):
        return "no gradients are accumulated"
    if len(training.optimizers) > 1:
        return "the script's backward passes are for several optimizers"
    if any(replica.static_graph for replica in training.replicas):
        return "DDP's static graph cannot skip an exchange"
    is_not_distributed = training.models and not (training.replicas or sharded(training))
    return "needs DDP or FSDP2" if is_not_distributed else None


@hookimpl
def perfadvisor_epoch(loader: Any, training: Training) -> None:
    state = _state_of(training)
    state.batches = 0
    state.batches_in_epoch = math.inf
    # A stream has no length. If its epoch ends mid-accumulation, `_catch_up` does the exchange.
    with contextlib.suppress(TypeError, NotImplementedError):
        state.batches_in_epoch = len(loader)


@hookimpl
def perfadvisor_batch(training: Training) -> None:
    _state_of(training).batches += 1


def _may_skip(training: Training) -> bool:
    state, passes_per_step = _state_of(training), training.backward_passes
    if state.script_skips or _NAME in training.stepped_aside or not torch.is_grad_enabled():
        return False
    if state.step_skips is None:
        # A trainer may fetch a whole step's batches, and one more, before it uses the first.
        is_mid_epoch = (
            passes_per_step + 1 < state.batches < state.batches_in_epoch - passes_per_step + 1
        )
        could_skip = state.is_steady and (is_mid_epoch or not training.loaders)
        state.step_skips = _all_ranks_agree(could_skip and len(training.optimizers) == 1, training)
    return state.step_skips and state.passes + 1 < passes_per_step


def _all_ranks_agree(answer: bool, training: Training) -> bool:
    """Whether every rank answers yes. Their loaders may differ in length, or only one be read."""
    if training.backward_passes < 2 or not (training.replicas or sharded(training)):
        return False
    answers = torch.tensor(int(answer), device=training.device)
    torch.distributed.all_reduce(answers, torch.distributed.ReduceOp.MIN)
    return bool(answers)


@contextlib.contextmanager
def _counting_backward(training: Training) -> Iterator[None]:
    yield
    _state_of(training).passes += 1
    _state_of(training).skipped += _state_of(training).is_holding


@torch.no_grad()
def _catch_up(training: Training) -> None:
    """Exchange the held gradients now, because they are needed earlier than predicted."""
    if not (_state_of(training).is_holding and _state_of(training).passes):
        return
    training.step_aside(_NAME, "an update came early, so its gradients were exchanged late")
    _hold(training, False)
    for module in sharded(training):
        toolkit.reduce_unsynced_gradients(module)
    for replica in training.replicas:
        for gradient in (weight.grad for weight in replica.parameters() if weight.grad is not None):
            gradient /= replica.process_group.size()
            torch.distributed.all_reduce(gradient, group=replica.process_group)


@hookimpl
def perfadvisor_setup(training: Training) -> None:
    toolkit.before_gradients_are_read(lambda: _catch_up(training))


@hookimpl
def perfadvisor_phase(name: str, training: Training) -> Any:
    state = _state_of(training)
    if name == "step":
        state.is_steady = state.earlier_passes == training.backward_passes
        state.earlier_passes = training.backward_passes
        state.passes = 0
        state.step_skips = None
    elif name == "forward" and ((skips := _may_skip(training)) or state.is_holding):
        _hold(training, skips)
    elif name == "zero_grad" and state.is_holding:
        toolkit.drop_unsynced_gradients(sharded(training))
    elif name == "optimizer":
        _catch_up(training)
    return _counting_backward(training) if name == "backward" else None


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    state = _state_of(training)
    return state.script_skips or bool(state.skipped and _NAME not in training.stepped_aside)
