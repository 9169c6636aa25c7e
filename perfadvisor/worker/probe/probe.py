"""The handlers of the torch calls that make up a script's step.

Each handler gets torch's original function first. While one runs, `running` is PROBE, and the
calls inside it (the layers of a model, a loader's transforms) go straight to torch.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, get_worker_info

from perfadvisor.protocol import EPOCH_START, FIRST_BATCH
from perfadvisor.worker import tensors
from perfadvisor.worker.memory.sources import running_line
from perfadvisor.worker.probe import import_hooks, models
from perfadvisor.worker.probe.state import Running, Stage
from perfadvisor.worker.probe.tracker import Tracker
from perfadvisor.worker.recognition.loaders import Pass
from perfadvisor.worker.settings import loader_length
from perfadvisor.worker.torch_compat import batches_given

_NO_CONTEXT = contextlib.nullcontext()
_BACKWARD_OPTIONS = ("grad_tensors", "retain_graph", "create_graph", "grad_variables", "inputs")


class Probe(Tracker):
    """The handlers that `patches.install` routes torch's calls to."""

    def wrap_in_ddp(
        self, original: Any, ddp: Any, /, module: Any, *args: Any, **options: Any
    ) -> None:
        # DDP silently goes wrong if layouts change after it has wrapped the model, so the plugins
        # act now.
        self._register_model(module)
        self._run_as_probe(self.phases.stack.each, "ddp", options=options)
        self._run_as_probe(original, ddp, module, *args, **options)
        replicas = self.training.replicas
        replicas[:] = [
            *(replica for replica in replicas if replica.module in self.training.models),
            ddp,
        ]
        self._run_as_probe(self.phases.stack.each, "replica", replica=ddp)

    def shard(self, original: Any, /, module: Any, **options: Any) -> Any:
        self.observations.called("shard")
        for part in module if isinstance(module, list) else [module]:
            self._run_as_probe(self.phases.stack.each, "shard", module=part, options=options)
        return self._run_as_probe(original, module, **options)

    def open_loader(self, original: Any, loader: Any) -> Any:
        if get_worker_info():
            return self._run_as_probe(original, loader)
        is_known = self._loaders.is_known(loader)
        # A training that has ended leaves its model in eval mode for the next one.
        looks_like_validation = self._loaders.has_validated(loader) or (
            self._models.has_switched_to_eval()
            and not any(m.training for m in self.training.models)
            and not self.trainings.has_a_new_optimizer
        )
        if not torch.is_grad_enabled() or (looks_like_validation and not is_known):
            if self._counters.steps:
                self._exclude_from_timing("validation", always=True)
                if not is_known:
                    self._run_as_probe(self.phases.stack.each, "validation_loader", loader=loader)
            iterator = self._run_as_probe(original, loader)
            loader_pass = Pass(weakref.ref(loader), sys.maxsize, is_training=False)
            iterator.perfadvisor_pass = (
                self._loaders.begin(loader_pass) if torch.is_grad_enabled() else None
            )
            return iterator
        if self._stage is Stage.MANUAL_UPDATE:
            self._end_step()
        # A loader is known, but new to the plugins, if its first pass looked like validation.
        if not (is_known and loader in self._prepared_loaders):
            self._update_placement()
            self._loaders.add(loader)
            self._prepared_loaders.add(loader)
            # Sizing a later training's samples would add to the clock of a whole rehearsal.
            is_later = self._follower and (self.trainings.has_a_new_optimizer and not self.memory)
            if self._largest_batch and not is_later:
                self._run_as_probe(self._largest_batch.prepare, loader)
                if self.memory:
                    self.memory.report.tried_largest_batch = self._largest_batch.is_certain
            self._run_as_probe(self.phases.stack.each, "loader", loader=loader)
        clock, loader_pass = self.phases.clock, Pass(weakref.ref(loader), sys.maxsize)
        clock.resume()
        loader_pass.begins_an_epoch = not self._loaders.is_secondary(loader)
        if loader_pass.begins_an_epoch:
            clock.pause(EPOCH_START)
            loader_pass.take_back, loader_pass.epoch = (
                self._bookmark_for_validation(),
                loader_length(loader),
            )
            self._counters.loader_opened()
        self._run_as_probe(self.phases.stack.chain, "epoch", "loader", loader)
        iterator = self._run_as_probe(original, loader)
        clock.resume()
        is_stream = isinstance(loader.dataset, IterableDataset)
        loader_pass.end = loader_length(loader if is_stream else iterator) or sys.maxsize
        iterator.perfadvisor_pass = self._loaders.begin(loader_pass)
        return iterator

    def _bookmark_for_validation(self) -> Callable[[], None]:
        """Return a function that reclassifies everything from now on as validation."""
        restorers = self.phases.clock.bookmark("validation"), self._counters.bookmark()
        forget_calls = self.observations.bookmark()
        samples = self._follower.samples if self._follower else 0

        def take_back() -> None:
            for restore in (*restorers, forget_calls):
                restore()
            if self._follower:
                self._follower.samples = samples

        return take_back

    def next_batch(self, original: Any, iterator: Any) -> Any:
        loader_pass: Pass | None = getattr(iterator, "perfadvisor_pass", None)
        if loader_pass is None:
            self._heartbeat()
            return self._run_as_probe(original, iterator)
        batches_so_far = batches_given(iterator)
        loader_pass.is_over = batches_so_far >= loader_pass.end
        if self._loaders.turns_out_to_validate(loader_pass, has_stepped=self.trainings.steps > 0):
            loader_pass.take_back()
            if self._stage is Stage.FORWARD_DONE:
                self._stage = Stage.BEGUN
            self._exclude_from_timing("validation", always=True)
        if (
            loader_pass.is_training
            and self.phases.ends_epoch
            and batches_so_far
            and not loader_pass.is_over
        ):
            self.phases.ends_epoch = False
            raise StopIteration
        try:
            if loader_pass.is_over or not loader_pass.is_training:
                self._heartbeat()
                batch = self._run_as_probe(original, iterator)
                if not loader_pass.is_training:
                    self._loaders.gave_batch(loader_pass)
                    return batch
                # The iterator has gone on past its stated length.
                loader_pass.end, loader_pass.is_over = sys.maxsize, False
                original = lambda _: batch  # noqa: E731
            if batches_so_far and loader_pass.epoch and batches_so_far % loader_pass.epoch == 0:
                self._counters.loader_opened()  # one iterator serves every epoch
            self._resume_training()
            batch = self._run_in_phase(
                self.phases.data, self._fetch, original, iterator, loader_pass
            )
        except StopIteration:
            loader_pass.is_over = True
            raise
        self._loaders.gave_batch(loader_pass)
        return batch

    def _fetch(self, original: Any, iterator: Any, loader_pass: Pass) -> Any:
        if loader_pass.begins_an_epoch and batches_given(iterator) == 0:
            self.phases.clock.pause(FIRST_BATCH)
        batch = original(iterator)
        self.phases.clock.resume()
        if self.check:
            with self.phases.clock.excluding_checks():
                self.check.saw_loaded(batch)
        self._count_padded_tokens(batch)
        batch = self.phases.stack.chain("batch", "batch", batch)
        if self.check:
            with self.phases.clock.excluding_checks():
                self.check.saw_used(batch)
        self._counters.batches += not self._loaders.is_secondary(loader_pass.loader())
        self._batches_show_samples = self._count_samples(batch)
        return batch

    def forward(self, original: Any, module: Any, args: Any, kwargs: Any) -> Any:
        is_known = id(module) in self._models.known
        if not torch.is_grad_enabled():
            self._heartbeat()
            # This may not be the trained model, since an EMA copy is often validated in its place.
            if self._follower and not module.training and (is_known or models.has_weights(module)):
                self._exclude_from_timing("validation")
            if is_known:
                self._loaders.saw_forward()
            else:
                self.observations.ran_without_gradients(module)
                is_in_a_step = self._stage in (Stage.BEGUN, Stage.FORWARD_DONE)
                if is_in_a_step and not self._counters.steps and models.has_weights(module):
                    self.training.teachers.add(module)
            return self._run_as_probe(original, module, *args, **kwargs)
        # Ignore a loss function, a transform, and a model that is being traced or that runs in a
        # loader worker.
        if not is_known and (
            not models.has_weights(module) or get_worker_info() or torch.compiler.is_compiling()
        ):
            return original(module, *args, **kwargs)
        self._loaders.saw_forward()
        if self._validates_with_gradients(module):
            self._heartbeat()
            if self.measuring and any(weight.requires_grad for weight in module.parameters()):
                self.phases.validates_with_gradients = running_line()
            return self._run_as_probe(original, module, *args, **kwargs)
        if not is_known:
            if not self._models.is_in_use(module, self.optimizers.all()):
                return self._run_as_probe(original, module, *args, **kwargs)
            self._register_model(module)
        if not self._counters.steps:
            self._update_placement()
        self._resume_training()
        self._stage = Stage.FORWARD_DONE
        if self.phases.stack.watchers:
            self._run_as_probe(self._let_plugins_watch)
        if self.check:
            self.check.saw_inputs((args, kwargs))
        if self.phases.on_forward:
            self.phases.on_forward(module, args, kwargs)
        if self._needs_sample_count and not (
            self._batches_show_samples and self._loaders.feeds_steps
        ):
            self._needs_sample_count = False
            self._count_samples((args, kwargs))
        device = self.training.device.type
        script_autocasts = torch.is_autocast_enabled(device)
        call = (
            self.phases.forward,
            self._forward,
            original,
            module,
            args,
            kwargs,
            script_autocasts,
        )
        with self.curve.isolated_rng() if self.curve else _NO_CONTEXT:
            try:
                output = self._run_in_phase(*call)
            except Exception as error:
                if not models.drop_autocast(error, self.phases.stack):
                    raise
                output = self._run_in_phase(*call)
        self.observations.saw_forward(args, output, self.training.device)
        return output

    def _forward(
        self, original: Any, module: Any, args: Any, kwargs: Any, script_autocasts: bool
    ) -> Any:
        if self.phases.stack.has("input"):
            args, kwargs = map(self._input, args), {k: self._input(v) for k, v in kwargs.items()}
        if self.check:
            self.check.saw_forward()
        autocasts = torch.is_autocast_enabled(self.training.device.type)
        self.parallel_copies.plugin_autocasts = plugin_autocasts = (
            autocasts and not script_autocasts
        )
        self.running = Running.MODEL
        try:
            output = original(module, *args, **kwargs)
        finally:
            self.running, self.parallel_copies.plugin_autocasts = Running.PROBE, False
        return models.to_fp32(output) if plugin_autocasts else output

    def _input(self, value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return self.phases.stack.chain("input", "tensor", value) if is_tensor else value

    def backward(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._resume_training()
        self._set_up()
        if not self._counters.backwards:
            import_hooks.resume_full_collections()
        self._run_as_probe(self._watch_contexts.close)
        self.observations.called("backward")
        if self.curve and args:
            self.curve.saw_loss(getattr(args[0], "perfadvisor_unscaled", args[0]))
        self._counters.backwards += 1
        self._backwards_in_step += 1
        self._needs_sample_count = True
        self._loaders.saw_backward()
        self._run_in_phase(self.phases.backward, self._backward, original, args, kwargs)
        for module in self._models.after_backward():
            self._register_model(module)
        if not self.optimizers.exist():
            self._stage = Stage.MANUAL_UPDATE
            self._read_loops(self.trainings.steps + 1)
            if self.check and not self._counters.steps:
                self._run_as_probe(self.check.keep_start)

    def _backward(self, original: Any, args: Any, kwargs: Any) -> None:
        if self.check:
            self.check.types |= self.observations.types_held()
            self.check.saw_backward(first_clearing_is_past=self._counters.steps > 0)
        options = dict(zip(_BACKWARD_OPTIONS, args[1:]), **kwargs)
        retains = bool(options.pop("retain_graph", False))
        has_options = any(o is not None and o is not False for o in options.values())
        is_simple_call = args and isinstance(args[0], torch.Tensor) and not has_options
        stack, needed = self.phases.stack, "retain_graph" if retains else None
        if not (
            is_simple_call and stack.handled("backward", needed, loss=args[0], retain_graph=retains)
        ):
            original(*args, **kwargs)

    def zero_grad(self, original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> None:
        if self._stage is Stage.MANUAL_UPDATE or not self._is_set_up:
            # This is the end of a hand-written update, or training has not begun yet.
            self._run_as_probe(self._zero_grad, original, owner, args, kwargs)
            return
        self.observations.called("zero_grad")
        self._resume_training()
        self._run_in_phase(self.phases.zero_grad, self._zero_grad, original, owner, args, kwargs)

    def _zero_grad(self, original: Any, owner: Any, args: Any, kwargs: Any) -> None:
        def parameters() -> Any:
            return tensors.optimized(owner) if isinstance(owner, Optimizer) else owner.parameters()

        stack, fills = self.phases.stack, not (args[0] if args else kwargs.get("set_to_none", True))
        if not (
            stack.has("zero_grad")
            and stack.handled("zero_grad", parameters=list(parameters()), fills=fills)
        ):
            original(owner, *args, **kwargs)
        if self.check and self._counters.steps:
            self.check.saw_cleared(parameters())

    def optimizer_step(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_new := optimizer not in self.optimizers.stepped:
            self._refuse(models.unsupported_by(optimizer))
            self._update_placement()
            steps = self.trainings.steps
            if self._run_as_probe(
                self.trainings.begins_another, optimizer, self.optimizers.stepped
            ):
                self._begin_another_training(steps)
        self._resume_training()
        self.observations.called("step")
        chosen = self._run_as_probe(self.optimizers.prepare, optimizer, self.phases.stack)
        if self.check and is_new:
            self._run_as_probe(self.check.keep_start)
        step = functools.partial(original, optimizer) if chosen is optimizer else chosen.step
        if args and callable(args[0]):
            args = (self._outside_optimizer(args[0], chosen), *args[1:])
        elif kwargs.get("closure"):
            kwargs["closure"] = self._outside_optimizer(kwargs["closure"], chosen)
        result = self._run_in_phase(self.phases.optimizer, self._step, step, chosen, args, kwargs)
        if self.optimizers.ends_step(optimizer):
            self._end_step()
        return result

    def _step(self, step: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
        stack = self.phases.stack
        is_simple_call = not any(args) and not any(kwargs.values())
        if is_simple_call and stack.handled("optimizer_step", optimizer=optimizer):
            return None
        return step(*args, **kwargs)

    def _outside_optimizer(self, closure: Callable[[], Any], optimizer: Any) -> Callable[[], Any]:
        """Wrap a closure so that its time does not count as the optimizer's.

        Some trainers, and L-BFGS, run the forward and backward passes inside `optimizer.step`.
        """

        def run() -> Any:
            self.phases.optimizer.__exit__(None, None, None)
            self.running = Running.SCRIPT
            try:
                return closure()
            finally:
                self.running = Running.PROBE
                self.phases.optimizer.__enter__()
                if self.check:
                    self.check.saw_gradients(optimizer)

        return run

    def scaler_scale(self, original: Any, scaler: Any, /, outputs: Any) -> Any:
        """Keep the unscaled loss with the scaled one, for the loss curve."""
        scaled = original(scaler, outputs)
        self.training.scales_its_loss |= scaler.is_enabled()
        if isinstance(scaled, torch.Tensor) and scaled is not outputs:
            vars(scaled)["perfadvisor_unscaled"] = outputs
        return scaled

    def scaler_step(
        self, original: Any, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        steps = self._counters.steps
        self.training.scales_its_loss |= scaler.is_enabled()
        with self.optimizers.counting_a_skipped_step(optimizer):
            result = original(scaler, optimizer, *args, **kwargs)
        # On an overflow the scaler skips the optimizer, but the step still counts. Before the first
        # update, only a loss curve counts such steps: a measurement must see the optimizer step.
        ends_step = optimizer is self.optimizers.anchor or (self.curve and self.optimizers.is_one())
        if self._counters.steps == steps and self._stage is not Stage.BETWEEN_STEPS and ends_step:
            self._end_step()
        return result

    def saving(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._counters.steps:
            self._exclude_from_timing("saving")
        return self._run_as_probe(original, *args, **kwargs)
