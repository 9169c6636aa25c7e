"""Follows where a script is in its step, and meets its models as they first appear."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any, Protocol

import torch

from perfadvisor import protocol
from perfadvisor.errors import Failure
from perfadvisor.hooks import Training
from perfadvisor.protocol import Fault, Instructions, PluginSpec, ScriptFacts, Status
from perfadvisor.worker import tensors
from perfadvisor.worker.agent import Agent
from perfadvisor.worker.checking.check import Check
from perfadvisor.worker.curve import Curve
from perfadvisor.worker.faults import fault_of, leave_fault
from perfadvisor.worker.phases import Phase, Phases
from perfadvisor.worker.plugin import ONLY_FSDP2, Plugin, Stack, load
from perfadvisor.worker.probe import models
from perfadvisor.worker.probe.counters import HABIT_STEPS, Counters
from perfadvisor.worker.probe.observations import Observations
from perfadvisor.worker.probe.optimizers import Optimizers
from perfadvisor.worker.probe.real_run import RealRun
from perfadvisor.worker.process import usable_cores
from perfadvisor.worker.status import status
from perfadvisor.worker.torch_compat import (
    hide_from_compile,
    is_profiled,
    record_operators,
    sharding_of,
    uncompiled,
)


class Follower(Protocol):
    samples: int

    def between_steps(self) -> None: ...


class Tracker:
    def __init__(self, instructions: Instructions, folder: Path | None) -> None:
        """There is no folder when no coordinator started the script."""
        #: By the script itself, with `perfadvisor.apply`.
        self.applied: list[PluginSpec] = []
        self._instructions, self._folder = instructions, folder
        self.asked, mode = instructions.plugins, instructions.mode
        self.measuring, self.studying = instructions.address is not None, mode.studying
        self.training = Training(torch.device("cpu"), "script", is_real_run=not self.measuring)
        self.curve = mode.proof and Curve(
            mode.proof, self.training, lambda: self.complete(status(self.phases.stack))
        )
        self.check = (
            Check(self.training, mode.spare_bytes, mode.may_draw) if mode.checking else None
        )
        self.observations = Observations(
            mode.checking or mode.studying, instructions.copied_under, reads_options=mode.checking
        )
        if self.check:
            self.check.on_copy = lambda method: self.observations.called("copy", name=method)
        self.optimizers = Optimizers()
        self.busy = self.in_forward = False
        #: Our wrappers, which torch.compile must look through instead of compiling.
        self.transparent_code: set[CodeType] = set()
        self._known_modules: MutableMapping[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._agent: Follower | None = None
        #: Makes what is called between steps, if that is no agent and no real run.
        self.make_follower: Callable[[], Follower] | None = None
        self._is_set_up = self._in_step = self._has_forward = self._awaits_update = False
        self._counts_samples, self._is_unrecorded = True, False
        self._counters = Counters(folder or Path())
        self._backwards_in_step = 0
        self._watching = contextlib.ExitStack()
        self._first_step_began = self._first_step_seconds = self._first_epoch_start = 0.0

    @property
    def has_begun(self) -> bool:
        return "phases" in vars(self)

    def is_listening(self) -> bool:
        return not self.busy and threading.current_thread() is threading.main_thread()

    @functools.cached_property
    def phases(self) -> Phases:
        """Made on first use, so that launchers and loader workers import no plugin."""
        stack = Stack(self._load(self.asked), self.training, self._load(self.applied))
        phases = Phases(stack, self._instructions.mode.profiling.sync_ranges)
        if self.measuring:
            phases.clock.start(by_phase=False)  # for the start of the first epoch
        return phases

    def _load(self, specs: list[PluginSpec]) -> Iterator[Plugin]:
        for spec in specs:
            if isinstance(plugin := self._quietly(load, spec), Plugin):
                yield plugin
            else:  # only in a real run: a measured one has asked each plugin first
                print(f"perfadvisor: {spec.location} is left out: {plugin}", file=sys.stderr)

    def _quietly(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_busy, self.busy = self.busy, True
        try:
            return function(*args, **kwargs)
        except StopIteration:
            raise
        except Exception as error:
            if self.measuring:  # a launcher would report only that a rank failed
                leave_fault(replace(fault_of(error), is_fatal=False))
            raise
        finally:
            self.busy = was_busy

    def _within(
        self, phase: Phase, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        def run() -> Any:
            with phase:
                return function(*args, **kwargs)

        return self._quietly(run)

    def _training_goes_on(self) -> None:
        if self._awaits_update:  # with no optimizer, the update is whatever follows backward
            self._end_step()
        self.phases.clock.step_back()
        if self._is_unrecorded:
            self._is_unrecorded = False
            record_operators(True)
        if not self._in_step:
            self._in_step = True
            self._first_step_began = self._first_step_began or time.perf_counter()
            self._quietly(
                self.phases.begin_step, max(0, self._counters.epoch), self._counters.iteration
            )

    def _let_plugins_watch(self) -> None:
        stack = self.phases.stack
        self._watching.enter_context(uncompiled())
        while stack.watchers:
            plugin = stack.watchers.pop()
            plugin.has_to_watch = False
            if context := plugin.call("watch", training=self.training):
                self._watching.enter_context(context)

        # Already here, since a plugin's function mode cannot be left inside a call that it sees.
        def backward(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self._quietly(self._watching.close)
            return tensor.backward(*args, **kwargs)

        self._watching.callback(setattr, torch.Tensor, "backward", torch.Tensor.backward)
        torch.Tensor.backward = backward  # type: ignore[method-assign,assignment]

    def _end_step(self) -> None:
        self._quietly(self._watching.close)
        self._quietly(self.phases.end_step)
        self._in_step = self._has_forward = self._awaits_update = False
        self._counters.step_ended()
        self.training.backward_passes, self._backwards_in_step = self._backwards_in_step, 0
        if self._agent is None:
            self._first_step_seconds = time.perf_counter() - self._first_step_began
            self._locate()
            if self.measuring:
                stops = self.phases.clock.stop().aside
                starting = (protocol.EPOCH_START, protocol.FIRST_BATCH)
                self._first_epoch_start = sum(s for kind, s in stops if kind in starting)
                self._agent = Agent(self._instructions, self.phases, self.complete, self.check)
            elif self.make_follower:
                self._agent = self.make_follower()
            else:
                self._agent = RealRun(self._instructions, self.phases, self.complete, self._folder)
        if self.studying and self._counters.steps > HABIT_STEPS + 1:
            self.observations.is_watching = False  # or its cost would be taken for the script's
        if self.curve:
            self._quietly(self.curve.step_ended)
            self.curve.reseed()
        self._heartbeat()
        self._quietly(self._agent.between_steps)

    def leave(self) -> None:
        """From now on, whatever still holds one of our patches goes straight to torch."""
        self.busy = True
        record_operators(True)
        if self._in_step:
            self._in_step = False
            self.phases.end_step()

    def _heartbeat(self) -> None:
        if (self.measuring or self.curve) and self._agent is not None and self.training.rank == 0:
            self._counters.heartbeat()

    def _leave_out(self, kind: str, always: bool = False) -> None:
        """Stop the clock until training goes on."""
        if not always and self._counters.is_habit(kind):
            self.observations.take_back(kind)
        elif always or not self._has_forward:
            self.observations.called(kind)
            if self.studying and is_profiled():  # a whole validation would not fit in memory
                self._is_unrecorded = True
                record_operators(False)
            self.phases.clock.step_aside(kind)

    def _count_samples(self, batch: Any) -> None:
        if self._agent is not None and (found := tensors.batch_tensors(batch)):
            self._agent.samples += found[0].shape[0]
            if isinstance(self._agent, Agent):
                self._agent.tokens.saw(batch)

    def complete(self, status: Status) -> Status:
        loaders = self.training.loaders
        stepped, anchor = self.optimizers.stepped, self.optimizers.anchor
        status.steps_per_epoch = self._counters.steps_per_epoch(loaders)
        status.script = ScriptFacts(
            self.observations.report(self.training.models, stepped, loaders),
            self.observations.framework,
            backend=str(torch.distributed.get_backend()) if _is_distributed() else None,
            sharding=sharding_of(self.training.models),
            anchor=stepped.index(anchor) if anchor in stepped else None,
            backwards_per_step=self._counters.backwards_per_step(),
            first_step_seconds=self._first_step_seconds,
            first_epoch_start=self._first_epoch_start,
            options=self.observations.options(),
        )
        return status

    def _locate(self, parameter: torch.Tensor | None = None) -> None:
        training = self.training
        if parameter is None and not training.models:
            parameter = self.optimizers.any_parameter()
        if parameter is not None and training.device.type != "cuda":
            training.device = parameter.device
        if _is_distributed():
            training.rank = torch.distributed.get_rank()
            training.ranks = torch.distributed.get_world_size()
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", training.ranks))
        training.cores = max(1, usable_cores() // ranks_here)
        is_alone = (self.measuring or self.curve) and not self._instructions.node
        if is_alone and ranks_here < training.ranks:
            self._refuse(
                "the script runs on several nodes, and its command does not say so. Give "
                "torchrun's --nnodes, --node-rank and --master-addr in the command itself"
            )

    def _refuse(self, reason: str | None) -> None:
        if reason and self._folder is None:
            raise Failure(reason)
        if reason and (self.measuring or self.curve or self.asked):
            leave_fault(Fault("unsupported", reason))
            print(f"perfadvisor: {reason}", file=sys.stderr, flush=True)
            os._exit(1)

    def _set_up(self) -> None:
        """Late, so that it comes after the script's own settings."""
        if not self._is_set_up:
            self._is_set_up = True
            self._quietly(self.phases.stack.each, "setup")

    def _meet_model(self, module: torch.nn.Module) -> None:
        model = models.unwrap(module)
        if isinstance(module, torch.nn.DataParallel):
            self.phases.data_parallel = len(module.device_ids)
        if id(model) not in self._known_modules:
            for thing in (*model.modules(), *model.parameters()):
                self._refuse(models.unsupported_by(thing))
            if sharding_of([model]) == "FSDP1" and any(p.acts for p in self.phases.stack.plugins):
                self._refuse(ONLY_FSDP2)
            self._locate(next(model.parameters(), None))
            self._set_up()
            if not self.check:
                _forget_unused(
                    self.training.models, self.training.optimizers, self.optimizers.stepped
                )
            parts = {id(part): part for part in model.modules()}
            others = [each for each in self.training.models if id(each) not in parts]
            self.training.models[:] = [*others, model]
            self._known_modules.update(parts)
            self.optimizers.adopt_those_of(model)
            if self.phases.stack.has("model"):
                self.optimizers.layouts_changed(
                    self._quietly(models.apply_plugins, model, self.phases.stack)
                )
            hide_from_compile(self.transparent_code)
        self._known_modules[id(module)] = module

    def _is_evaluating(self) -> bool:
        known = self.training.models
        return not torch.is_grad_enabled() or (bool(known) and not any(m.training for m in known))


def _forget_unused(*lists: list[Any]) -> None:
    """Drop from these lists whatever nothing else refers to: a sweep makes many models."""
    references = [[weakref.ref(item) for item in items] for items in lists]
    for items in lists:
        items.clear()
    for items, kept in zip(lists, references):
        items.extend(item for reference in kept if (item := reference()) is not None)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
