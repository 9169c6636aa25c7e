"""Follows where a script is in its step, and which training that step belongs to."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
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
from perfadvisor.worker.faults import fault_of, write_fault
from perfadvisor.worker.memory.follower import MemoryFollower
from perfadvisor.worker.phases import Phase, Phases
from perfadvisor.worker.plugin import ONLY_FSDP2, Plugin, Stack, load
from perfadvisor.worker.probe import models
from perfadvisor.worker.probe.counters import EVERY_STEP_AFTER, Counters
from perfadvisor.worker.probe.data_parallel import ParallelCopies
from perfadvisor.worker.probe.observations import Observations
from perfadvisor.worker.probe.optimizers import Optimizers
from perfadvisor.worker.probe.real_run import RealRun
from perfadvisor.worker.probe.sampling import LargestBatch
from perfadvisor.worker.probe.sources import sources
from perfadvisor.worker.probe.state import Running, Stage
from perfadvisor.worker.process import leave, usable_cores
from perfadvisor.worker.recognition.frameworks import Frameworks
from perfadvisor.worker.recognition.generators import FeedTimer
from perfadvisor.worker.recognition.loaders import Loaders
from perfadvisor.worker.recognition.models import Models
from perfadvisor.worker.recognition.schedule import FIRST_LOOK, SECOND_LOOK, ScheduleFinder
from perfadvisor.worker.recognition.trainings import Trainings
from perfadvisor.worker.settings import loader_length
from perfadvisor.worker.status import status
from perfadvisor.worker.torch_compat import (
    hide_from_compile,
    is_profiled,
    record_operators,
    sharding_of,
    uncompiled,
)


class Follower(Protocol):
    """The object that is called between steps: an `Agent`, a `RealRun` or a `Block`."""

    samples: int

    def between_steps(self) -> None: ...


class Tracker:
    def __init__(self, instructions: Instructions, folder: Path | None) -> None:
        """`folder` is the worker's folder, or None if no coordinator started the script."""
        #: The plugins that the script itself turned on with `perfadvisor.apply`.
        self.applied: list[PluginSpec] = []
        self._instructions, self._folder = instructions, folder
        self.asked, mode = instructions.plugins, instructions.mode
        self.measuring, self.live_profile = instructions.address is not None, mode.live_profile
        self.training = Training(torch.device("cpu"), "script", is_real_run=not self.measuring)
        self.curve = mode.proof and Curve(
            mode.proof, self.training, lambda: self.complete(status(self.phases.stack))
        )
        self.check = (
            Check(self.training, mode.spare_bytes, mode.may_use_rng) if mode.checking else None
        )
        self.observations = Observations(
            mode.checking or mode.live_profile,
            instructions.copied_under,
            reads_options=mode.checking,
        )
        if self.check:
            self.check.on_copy = lambda method: self.observations.called("copy", name=method)
        self.optimizers, self.parallel_copies = Optimizers(), ParallelCopies()
        self.memory = None
        if mode.follows_memory and folder:
            self.memory = MemoryFollower(self.training, folder, mode.follows_memory == "tensors")
        # The optimizer has its state from the second batch on, which a rehearsal cuts short.
        tries_largest = mode.follows_memory or mode.to_the_end
        self._largest_batch = (
            LargestBatch(1 if mode.follows_memory else 0) if tries_largest else None
        )
        self.running, self._stage = Running.SCRIPT, Stage.BETWEEN_STEPS
        #: The code of the probe's wrappers, which torch.compile must skip instead of compiling.
        self.transparent_code: set[CodeType] = set()
        self.trainings, self.frameworks = Trainings(), Frameworks()
        self._models, self._loaders = Models(self.training.models), Loaders(self.training.loaders)
        self._prepared_loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._schedule = ScheduleFinder(self.frameworks, self.observations.site)
        self._feed_timer: FeedTimer | None = None
        self._follower: Follower | None = None
        #: Creates the follower, if that should be neither an `Agent` nor a `RealRun`.
        self.make_follower: Callable[[], Follower] | None = None
        self._is_set_up = self._profiler_is_paused = False
        #: Samples are counted once per backward pass: from the loader's batch if its tensors can be
        #: found, and otherwise from the model's inputs.
        self._needs_sample_count = self._batches_show_samples = True
        self._counters = Counters(folder or Path())
        self._backwards_in_step, self._start_seconds = 0, 0.0
        self._watch_contexts = contextlib.ExitStack()
        self._first_step_began = self._first_step_seconds = self._first_epoch_start = 0.0

    @property
    def has_begun(self) -> bool:
        return "phases" in vars(self)

    def is_listening(self) -> bool:
        is_main_thread = threading.current_thread() is threading.main_thread()
        return self.running is Running.SCRIPT and is_main_thread

    @functools.cached_property
    def phases(self) -> Phases:
        """Created on first use, so that launchers and loader workers never import a plugin."""
        stack = Stack(self._load(self.asked), self.training, self._load(self.applied))
        phases = Phases(stack, self._instructions.mode.profiling.sync_ranges)
        if self.measuring:
            phases.clock.start(by_phase=False)  # this times the start of the first epoch
        if self.memory:
            self.memory.attach(phases)
        return phases

    def _load(self, specs: list[PluginSpec]) -> Iterator[Plugin]:
        for spec in specs:
            if isinstance(plugin := self._run_as_probe(load, spec), Plugin):
                yield plugin
            else:  # this happens only in a real run, since a measurement checks its plugins first
                print(f"perfadvisor: {spec.location} is left out: {plugin}", file=sys.stderr)

    def _run_as_probe(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` without the probe handling the torch calls that it makes."""
        before, self.running = self.running, Running.PROBE
        try:
            return function(*args, **kwargs)
        except StopIteration:
            raise
        except Exception as error:
            if self.measuring:  # a launcher would report only that a rank failed
                write_fault(replace(fault_of(error), is_fatal=False))
            raise
        finally:
            self.running = before

    def _run_in_phase(
        self, phase: Phase, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        def run() -> Any:
            with phase:
                return function(*args, **kwargs)

        return self._run_as_probe(run)

    def _resume_training(self) -> None:
        """Restart the clock after any pause, and begin a step if none is open."""
        if self._feed_timer:
            self._feed_timer.stop()
        if self._stage is Stage.MANUAL_UPDATE:
            self._end_step()
        self.phases.clock.resume()
        if self._profiler_is_paused:
            self._profiler_is_paused = False
            record_operators(True)
        if self._stage is Stage.BETWEEN_STEPS:
            self._stage = Stage.BEGUN
            self._first_step_began = self._first_step_began or time.perf_counter()
            self._run_as_probe(
                self.phases.begin_step, max(0, self._counters.epoch), self._counters.iteration
            )

    def _let_plugins_watch(self) -> None:
        """Enter the plugins' `watch` contexts, which stay open until the backward pass."""
        stack = self.phases.stack
        self._watch_contexts.enter_context(uncompiled())
        while stack.watchers:
            plugin = stack.watchers.pop()
            plugin.has_to_watch = False
            if context := plugin.call("watch", training=self.training):
                self._watch_contexts.enter_context(context)

        # The contexts must close before the real `Tensor.backward` is called, since a plugin's
        # torch function mode cannot be exited inside a call that it intercepts.
        def backward(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self._run_as_probe(self._watch_contexts.close)
            return tensor.backward(*args, **kwargs)

        self._watch_contexts.callback(setattr, torch.Tensor, "backward", torch.Tensor.backward)
        torch.Tensor.backward = backward  # type: ignore[method-assign,assignment]

    def _end_step(self) -> None:
        self._run_as_probe(self._watch_contexts.close)
        self._run_as_probe(self.phases.end_step)
        self._stage = Stage.BETWEEN_STEPS
        self._counters.step_ended()
        self.training.backward_passes, self._backwards_in_step = self._backwards_in_step, 0
        self.trainings.step_ended()
        self._models.step_ended(self.trainings.steps, self.optimizers.stepped)
        self._loaders.step_ended(self.trainings.steps)
        self._run_as_probe(self.observations.step_ended, self.trainings.steps)
        if self.optimizers.stepped:
            self._read_loops(self.trainings.steps)
        if self._follower is None:
            if self.trainings.number < self._instructions.training:
                self._heartbeat()
                return
            self._follower = self._first_step_ended()
        if self.live_profile and self._counters.steps > EVERY_STEP_AFTER + 1:
            # Stop observing, or its overhead would be measured as the script's own time.
            self.observations.is_observing = False
        if self.curve:
            self._run_as_probe(self.curve.step_ended)
            self.curve.reseed()
        self._heartbeat()
        self._run_as_probe(self._follower.between_steps)
        if self._feed_timer and not self.training.loaders:
            self._feed_timer.arm()

    def _first_step_ended(self) -> Follower:
        """Record the start-up times, and create the follower."""
        self._first_step_seconds = time.perf_counter() - self._first_step_began
        self._update_placement()
        if self.measuring:
            launched = Path(self._folder or "", protocol.INSTRUCTIONS_FILE).stat().st_mtime
            self._start_seconds = time.time() - launched
            # Keep only the latest pause of each kind. Earlier ones come from previewing a loader.
            latest = dict(self.phases.clock.stop().pauses)
            starting = (protocol.EPOCH_START, protocol.FIRST_BATCH)
            self._first_epoch_start = sum(latest.get(kind, 0.0) for kind in starting)
            return Agent(
                self._instructions, self.phases, self.complete, self.check, memory=self.memory
            )
        if self.make_follower:
            return self.make_follower()
        return RealRun(self._instructions, self.phases, self.complete, self._folder)

    def _read_loops(self, step: int) -> None:
        """Read the script's loops if this step calls for it. Call it from inside the step."""
        is_measured = self.trainings.number >= self._instructions.training
        if not (
            self.observations.is_observing and is_measured and step in (FIRST_LOOK, SECOND_LOOK)
        ):
            return
        made_at = (
            self.observations.made_at(self.training.models) or self.trainings.optimizer_made_at
        )
        self._run_as_probe(
            self._schedule.look,
            step,
            self.optimizers.updates or step,
            made_at,
            self.training.loaders,
        )
        if self._schedule.feed and not (self._feed_timer or self.training.loaders):
            self._feed_timer = FeedTimer(self._schedule.feed, self._begin_batch, self._end_batch)

    def _begin_batch(self) -> None:
        self._resume_training()
        self._run_as_probe(self.phases.data.__enter__)

    def _end_batch(self) -> None:
        self._run_as_probe(self.phases.data.__exit__, None, None, None)

    def _begin_another_training(self, previous_steps: int) -> None:
        """Start over for a new training, from inside its first optimizer step.

        If the previous training was the one being measured, the worker normally exits instead.
        """
        is_over = self._follower and previous_steps >= protocol.MIN_SCRIPT_STEPS
        if self.measuring and is_over and not self._instructions.mode.to_the_end:
            leave(gently=False)
        self.optimizers.forget_stepped()
        self._schedule = ScheduleFinder(self.frameworks, self.observations.site)
        self.observations.forget_calls()
        if self._follower is None:
            self._counters.begin_again()
            self._first_step_began = time.perf_counter()
            if self.check:
                self.check.forget_batches()

    def leave(self) -> None:
        """Detach the probe. From now on, any remaining patch calls straight through to torch."""
        if self._feed_timer:
            self._feed_timer.stop()
        self.running = Running.DETACHED
        record_operators(True)
        if self._stage is not Stage.BETWEEN_STEPS:
            self._stage = Stage.BETWEEN_STEPS
            self.phases.end_step()

    def _heartbeat(self) -> None:
        has_stepped = self._follower is not None or self._counters.steps
        if (self.measuring or self.curve) and has_stepped and self.training.rank == 0:
            steps = self._counters.steps if self._follower is not None else 0
            self._counters.heartbeat(steps, self.trainings.number)

    def _exclude_from_timing(self, kind: str, always: bool = False) -> None:
        """Pause the clock for validation or saving, until training resumes.

        Unless `always` is set, work that happens in every step, or in the middle of one, counts as
        part of the step.
        """
        if self._feed_timer and self.phases.data.is_open:
            self._feed_timer.stop()
        if not always and self._counters.happens_every_step(kind):
            self.observations.take_back(kind)
        elif always or self._stage is not Stage.FORWARD_DONE:
            self.observations.called(kind)
            # A trace of a whole validation would not fit in memory.
            if self.live_profile and is_profiled():
                self._profiler_is_paused = True
                record_operators(False)
            self.phases.clock.pause(kind)

    def _count_padded_tokens(self, batch: Any) -> None:
        if isinstance(self._follower, Agent):
            self._follower.tokens.saw_loaded(batch)

    def _count_samples(self, batch: Any) -> bool:
        """Count the batch's samples. Return False if no tensors are found, as in a custom class."""
        batch_tensors = tensors.batch_tensors(batch)
        if self._follower is not None and batch_tensors:
            self._follower.samples += batch_tensors[0].shape[0]
            if isinstance(self._follower, Agent):
                self._follower.tokens.saw(batch)
        return bool(batch_tensors)

    def complete(self, status: Status) -> Status:
        """Add what the probe knows about the script to `status`, and return it."""
        loaders = self.training.loaders
        stepped, anchor = self.optimizers.stepped, self.optimizers.anchor
        status.steps_per_epoch = self._counters.steps_per_epoch(loaders)
        owners = [run.model for _, run in self.frameworks.runs if run.model is not None]
        observations = self.observations.report(self.training.models, stepped, loaders, owners)
        if self._schedule.feed and not loaders:
            observations.append(self.observations.feed(self._schedule.feed))
        passes = self._counters.passes_in_a_step(loaders)
        schedule = self._schedule.schedule(passes, anchor, self.trainings.steps)
        status.script = ScriptFacts(
            observations,
            self.frameworks.found,
            backend=str(torch.distributed.get_backend()) if _is_distributed() else None,
            sharding=sharding_of(self.training.models),
            anchor=stepped.index(anchor) if anchor in stepped else None,
            backwards_per_step=self._counters.backwards_per_step(),
            start_seconds=self._start_seconds,
            first_step_seconds=self._first_step_seconds,
            first_epoch_start=self._first_epoch_start,
            options=self.observations.options(self.frameworks.options),
            schedule=replace(schedule, training=self.trainings.number),
            batches_in_an_epoch=loader_length(loaders[0]) if loaders else None,
            errors=self.frameworks.errors,
        )
        if self._instructions.mode.notes_sources:
            status.script.sources = sources(self._instructions.copied_under)
        return status

    def _update_placement(self, parameter: torch.Tensor | None = None) -> None:
        """Update the training's device, rank and cores."""
        training = self.training
        if parameter is None:
            # A script may try its model out before it moves it to the GPU.
            weights = [weight for model in training.models for weight in model.parameters()]
            elsewhere = (weight for weight in weights if not weight.is_cpu)
            parameter = next(elsewhere, weights[0]) if weights else self.optimizers.any_parameter()
        if parameter is not None and training.device.type != "cuda":
            training.device = parameter.device
        if _is_distributed():
            training.rank = torch.distributed.get_rank()
            training.ranks = torch.distributed.get_world_size()
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", training.ranks))
        training.cores = max(1, usable_cores() // local_ranks)
        expects_one_node = (self.measuring or self.curve) and not self._instructions.node
        if expects_one_node and local_ranks < training.ranks:
            self._refuse(
                "the script runs on several nodes, and its command does not say so. Give "
                "torchrun's --nnodes, --node-rank and --master-addr in the command itself"
            )

    def _refuse(self, reason: str | None) -> None:
        """Given a reason, stop the script as unsupported. A `run` with no plugins may continue."""
        if reason and self._folder is None:
            raise Failure(reason)
        if reason and (self.measuring or self.curve or self.asked):
            write_fault(Fault("unsupported", reason))
            print(f"perfadvisor: {reason}", file=sys.stderr, flush=True)
            os._exit(1)

    def _set_up(self) -> None:
        """Run the plugins' `setup` hooks once. They run late, to override the script's settings."""
        if not self._is_set_up:
            self._is_set_up = True
            self._run_as_probe(self.phases.stack.each, "setup")

    def _register_model(self, module: torch.nn.Module) -> None:
        """Add a model to the training, and let the plugins change it if it is new to them."""
        model = models.unwrap(module)
        if isinstance(module, torch.nn.DataParallel):
            self.phases.data_parallel = len(module.device_ids)
            self.training.is_data_parallel |= len(module.device_ids) > 1
        if id(model) not in self._models.known:
            for thing in (*model.modules(), *model.parameters()):
                self._refuse(models.unsupported_by(thing))
            if sharding_of([model]) == "FSDP1" and any(p.acts for p in self.phases.stack.plugins):
                self._refuse(ONLY_FSDP2)
            self._update_placement(next(model.parameters(), None))
            self._set_up()
            if not self.check:
                _forget_unused(
                    self.training.models, self.training.optimizers, self.optimizers.stepped
                )
            is_new = self._models.add(model)
            self.optimizers.adopt_those_of(model)
            self.parallel_copies.note_before_plugins(model)
            if is_new and self.phases.stack.has("model"):
                self.optimizers.layouts_changed(
                    self._run_as_probe(models.apply_plugins, model, self.phases.stack)
                )
            hide_from_compile(self.transparent_code)
            if self.check and self.trainings.steps:
                self._run_as_probe(self.check.keep_first_values)
        self._models.known[id(module)] = module

    def _validates_with_gradients(self, module: torch.nn.Module) -> bool:
        """Return whether this forward pass is validation, even though gradients are enabled."""
        if self._loaders.is_validating:
            self._exclude_from_timing("validation", always=True)
            return True
        is_mid_step = self._stage is Stage.FORWARD_DONE
        if module.training or is_mid_step or not self._models.has_switched_to_eval():
            return False
        self._exclude_from_timing("validation")
        return not self._counters.happens_every_step("validation")


def _forget_unused(*lists: list[Any]) -> None:
    """Drop the items that nothing else refers to, since a sweep creates many models."""
    references = [[weakref.ref(item) for item in items] for items in lists]
    for items in lists:
        items.clear()
    for items, kept in zip(lists, references):
        items.extend(item for reference in kept if (item := reference()) is not None)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
