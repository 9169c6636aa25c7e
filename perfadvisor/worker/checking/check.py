"""Takes single steps from the baseline's recorded states, for the numerics check.

The baseline records its state before and after each checked step. Any other worker copies the
state before a step into its own tensors, takes the step, and reports how far its result is from
the record, tensor by tensor. The coordinator judges those distances. Of a large tensor, only a
sample is recorded and compared.
"""

from __future__ import annotations

import copy
import ctypes
import itertools
import math
import zlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import torch

from perfadvisor.hooks import Training
from perfadvisor.protocol import CHECKED_STEPS, CheckReport, CheckSteps, Distance
from perfadvisor.worker import repeatable, settings, tensors, torch_compat
from perfadvisor.worker.checking import samples
from perfadvisor.worker.devices.copies import on_copy
from perfadvisor.worker.torch_compat import local

#: The name of the part that holds a whole gradient's root mean square.
_OVERALL = "overall"
#: A sampled tensor with fewer non-zero values than this is mostly chance, and is not compared.
_MIN_NONZERO_VALUES = 16
#: This many data samples are enough to reveal a different data set or a different order.
_MAX_UNPADDED_SAMPLES = 256
_KEPT_BATCHES, _MAX_KEPT_VALUES = 8, 2**22

# Keyed by group and position, not by name: a plugin may wrap a layer, which renames its weights.
State = dict[tuple[str, int, str], torch.Tensor]


def _fingerprints(batch: Any) -> list[int]:
    """Return one checksum for each sample of the batch."""
    parts = tensors.batch_tensors(batch)
    columns = [
        samples.on_host(part).contiguous()
        for part in parts
        if len(part) == len(parts[0]) and part.numel()
    ]
    sums = [0] * (len(columns[0]) if columns else 0)
    for column in columns:
        rows = column.reshape(-1).view(torch.uint8).reshape(len(column), -1)
        for index, row in enumerate(rows):
            sums[index] = zlib.crc32(_raw_bytes(row), sums[index])
    return sums


def _without_padding(row: torch.Tensor) -> list[int]:
    """Return the row's checksums: whole, without trailing repeats, and without leading repeats."""
    forms = [row]
    if row.ndim and row.numel():
        flat = row.reshape(len(row), -1)
        last, first = ((flat != flat[end]).any(1).nonzero().flatten() for end in (-1, 0))
        forms += [row[: last[-1] + 1], row[first[0] :]] if len(last) else [row[:1]]
    return [zlib.crc32(_raw_bytes(form.reshape(-1).view(torch.uint8))) for form in forms]


def _unpadded_fingerprints(batch: Any) -> list[list[list[int]]]:
    parts = tensors.batch_tensors(batch)
    columns = [samples.on_host(part).contiguous() for part in parts if len(part) == len(parts[0])]
    return [
        list(map(_without_padding, rows))
        for rows in itertools.islice(zip(*columns), _MAX_UNPADDED_SAMPLES)
    ]


def _raw_bytes(row: torch.Tensor) -> bytes:
    # Tensor.numpy() would need numpy, which the environment of a script may lack.
    return ctypes.string_at(row.data_ptr(), row.numel())


def _norm(tensor: torch.Tensor) -> float:
    """Return the norm of the finite values."""
    flat = tensor.reshape(-1)
    square = float(torch.dot(flat, flat))
    if math.isfinite(square):
        return math.sqrt(square)
    return float(torch.linalg.vector_norm(flat.nan_to_num(0.0, 0.0, 0.0), dtype=torch.float64))


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).float()


def _update_weighting(gradient: torch.Tensor) -> torch.Tensor | float:
    """Return how much each element of an adaptive optimizer's update counts in the comparison.

    Adam turns the rounding noise around a true zero, as in attention's key bias, into a full step.
    """
    typical = _norm(gradient) / math.sqrt(max(1, gradient.numel()))
    return (gradient.abs() / typical).clamp(max=1) if typical else 1.0


class Check:
    def __init__(
        self, training: Training, spare_bytes: int = 2**30, may_use_rng: bool = True
    ) -> None:
        self._training, self._spare_bytes = training, spare_bytes
        #: Each weight and buffer before the first update, or None if they do not fit in memory.
        self._initial_values: dict[torch.Tensor, torch.Tensor] | None = {}
        self._start_checksum = self._sample_size = 0
        self._loaded: list[int] = []
        self._used: list[int] = []
        self._unpadded: list[list[list[int]]] = []
        self._shapes: list[list[int]] = []
        self._gradients: dict[int, dict[str, torch.Tensor]] = {}
        self._batches: list[list[torch.Tensor]] | None = None
        self._replay: list[list[torch.Tensor]] = []
        self._buffer_order: list[str] = []
        self._capturing = self._fills_from_initial = self._is_packed = False
        #: See `CheckReport.types`.
        self.types: dict[str, str] = {}
        #: This is called with the method's name when a batch is copied to the device, blocking.
        self.on_copy: Callable[[str], None] = lambda method: None
        training.is_checked = True
        repeatable.switch_dropout_off()
        repeatable.seed_loaders()
        # Only if needed, since this keeps the benchmark from reusing the compiled code.
        if may_use_rng:
            torch_compat.compile_with_eager_rng()
        if training.host == "workload":
            # TF32's rounding would widen every tolerance a thousandfold. A plugin may turn it on.
            torch.backends.cudnn.allow_tf32 = False

    def keep_start(self) -> None:
        """Record a checksum and a copy of the weights, before an optimizer's first step."""
        weights = [local(weight) for _, weight in tensors.weights(self._training)]
        for weight in weights:
            sampled = samples.sample(weight, samples.MIN_SAMPLE_SIZE).reshape(-1).view(torch.uint8)
            self._start_checksum = zlib.crc32(_raw_bytes(sampled), self._start_checksum)
        self.keep_first_values()

    def keep_first_values(self) -> None:
        """Keep a copy of each tensor that is new since the last call, such as a frozen model's."""
        weights = [local(weight) for _, weight in tensors.weights(self._training)]
        state = [*weights, *(local(buffer) for _, buffer in tensors.buffers(self._training))]
        size = sum(
            tensor.numel() * tensor.element_size() for tensor in state if not tensor.is_sparse
        )
        if size > self._spare_bytes / self._training.ranks:
            self._initial_values = None
        if self._initial_values is not None:
            self._initial_values |= {
                tensor: samples.on_host(tensor)
                for tensor in state
                if tensor not in self._initial_values
            }

    def forget_batches(self) -> None:
        """Forget what was recorded during an earlier training of the script."""
        self._loaded, self._used, self._unpadded = [], [], []
        self._training.batches[:] = []
        self._initial_values, self._start_checksum = {}, 0
        self.types = {}

    def saw_loaded(self, batch: Any) -> None:
        self._loaded += _fingerprints(batch)
        positions = batch.get("position_ids") if hasattr(batch, "keys") else None
        if isinstance(positions, torch.Tensor) and positions.shape[:-1] == (1,):
            self._is_packed |= int((positions == 0).sum()) > 1
        if self._training.host == "script" and len(self._unpadded) < _MAX_UNPADDED_SAMPLES:
            self._unpadded += _unpadded_fingerprints(batch)
        if sum(tensor.numel() for tensor in tensors.batch_tensors(batch)) <= _MAX_KEPT_VALUES:
            # Copy the container, since the script may pop its labels from it.
            self._training.batches[:] = [*self._training.batches[-_KEPT_BATCHES:], copy.copy(batch)]
        if self._training.device.type == "cpu":
            return
        for tensor in tensors.batch_tensors(batch):
            on_copy(tensor, self._copy_batch)

    def _copy_batch(self, tensor: torch.Tensor, copy: Any, *args: Any, **kwargs: Any) -> Any:
        moved = copy(tensor, *args, **kwargs)
        is_non_blocking = kwargs.get("non_blocking") or any(value is True for value in args)
        if moved.device != tensor.device and not is_non_blocking:
            self._training.copies_block = True
            self.on_copy(copy.__name__)
        return moved

    def saw_used(self, batch: Any) -> None:
        """Record the batch after the plugins changed it. When replaying, overwrite its values."""
        self._used += _fingerprints(batch)
        parts = tensors.batch_tensors(batch)
        if self._batches is not None:
            self._batches.append([samples.on_host(tensor) for tensor in parts])
        if self._replay:
            for tensor, recorded in zip(parts, self._replay.pop(0)):
                if tensor.shape == recorded.shape:
                    tensor.copy_(recorded)

    def saw_inputs(self, inputs: Any) -> None:
        parts = tensors.batch_tensors(inputs) if self._capturing else []
        self._shapes += [list(tensor.shape) for tensor in parts[:1]]

    def saw_forward(self, *_: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        device_type = self._training.device.type
        if torch.is_autocast_enabled(device_type):
            self._training.autocast_dtype = torch.get_autocast_dtype(device_type)
        self._training.detects_anomalies |= torch.is_anomaly_enabled()

    def saw_cleared(self, parameters: Any) -> None:
        self._training.grads_set_to_none = all(p.grad is None for p in parameters)

    def saw_backward(self, first_clearing_is_past: bool) -> None:
        self._training.detects_anomalies |= torch.is_anomaly_enabled()
        if first_clearing_is_past and self._training.grads_set_to_none is None:
            self.saw_cleared(w for _, w in tensors.weights(self._training))  # cleared by hand

    def saw_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # GradScaler leaves the unscaling to a fused optimizer.
        scale = getattr(optimizer, "grad_scale", None)
        if not self._capturing:
            return
        for parameter in tensors.optimized(optimizer):
            self._gradients.pop(id(parameter), None)
            if parameter.grad is not None:
                gradient = local(parameter.grad)
                parts = {"": samples.sample(gradient, self._sample_size)}
                # A sample may miss the few rows of an embedding that have a gradient.
                if gradient.numel() > self._sample_size:
                    parts[_OVERALL] = samples.root_mean_square(gradient)
                divisor = 1 if scale is None else float(scale)
                self._gradients[id(parameter)] = {
                    part: values / divisor for part, values in parts.items()
                }

    def _buffers(self) -> tensors.Named:
        """Return the buffers in the baseline's order, even if a plugin has added its own."""
        by_name = dict(named := tensors.buffers(self._training))
        if self._buffer_order and all(name in by_name for name in self._buffer_order):
            return [(name, by_name[name]) for name in self._buffer_order]
        return named

    def _live_state(self) -> State:
        state: State = {}
        for index, (_, weight) in enumerate(tensors.weights(self._training)):
            state["update", index, ""] = weight
            for optimizer in self._training.optimizers:
                for name, value in optimizer.state.get(weight, {}).items():
                    if isinstance(value, torch.Tensor):
                        state["optimizer state", index, name] = value
        for index, (_, buffer) in enumerate(self._buffers()):
            state["buffer", index, ""] = buffer
        return {key: local(tensor) for key, tensor in state.items()}  # shards are never gathered

    def _snapshot(self) -> State:
        state = {
            key: samples.sample(tensor, self._sample_size)
            for key, tensor in self._live_state().items()
        }
        for index, (_, weight) in enumerate(tensors.weights(self._training)):
            for part, gradient in self._gradients.pop(id(weight), {}).items():
                state["gradient", index, part] = gradient
        return state

    @torch.no_grad()
    def _restore(self, recorded: State, noise: float) -> State:
        """Load the recorded state, add `noise` to the weights, and return the resulting state.

        It works in place, since DDP, fused optimizers and CUDA graphs hold on to these tensors.
        """
        generator = torch.Generator().manual_seed(0)
        start: State = {}
        live = self._live_state()
        for key, tensor in live.items():
            if key in recorded and samples.is_sample_of(recorded[key], tensor, self._sample_size):
                values = recorded[key]
                if tensor.numel() > self._sample_size and not tensor.is_sparse:
                    self._fill_unsampled(key, live, values)
                samples.put(values, tensor.data, self._sample_size)
                if noise and key[0] == "update" and _is_inexact(tensor):
                    factors = 1 + noise * torch.randn(
                        values.shape, generator=generator, device="cpu"
                    )
                    tensor.data.mul_(samples.repeated(factors, tensor))
                start[key] = samples.sample(tensor, self._sample_size)
        tensors.copy_from_masters(self._training)
        return start

    def _make_missing_state(self, recorded: State) -> None:
        """Create optimizer state to restore into, if a loss scaler has skipped every update."""
        weights = [weight for _, weight in tensors.weights(self._training)]
        with_state = {
            id(weights[i])
            for group, i, _ in recorded
            if group == "optimizer state" and i < len(weights)
        }
        for optimizer in self._training.optimizers:
            stateful = [
                weight for weight in tensors.optimized(optimizer) if id(weight) in with_state
            ]
            if stateful and not any(optimizer.state.values()):
                gradients = [weight.grad for weight in stateful]
                for weight in stateful:
                    weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                optimizer.step()  # its effect on the weights is undone by the restore
                for weight, gradient in zip(stateful, gradients):
                    weight.grad = gradient

    def _fill_unsampled(self, key: tuple[str, int, str], live: State, values: torch.Tensor) -> None:
        group, index, _ = key
        tensor = live[key]
        first = (self._initial_values or {}).get(tensor) if self._fills_from_initial else None
        if first is not None and first.shape == tensor.shape:
            tensor.data.copy_(first)
        # Only weight-shaped state is filled with repeats, which would destroy the structure of a
        # mask, a table or a preconditioner.
        elif (
            group != "buffer"
            and _is_inexact(tensor)
            and tensor.shape == live["update", index, ""].shape
        ):
            samples.fill(tensor.data, values)

    def _distances(self, start: State, before: State, after: State) -> list[Distance]:
        weights, buffers = tensors.weights(self._training), self._buffers()
        current = self._snapshot()
        adaptive = {
            index for _, index, part in after if part not in ("", "momentum_buffer", _OVERALL)
        }
        distances = []
        for key, recorded in after.items():
            group, index, part = key
            names = buffers if group == "buffer" else weights
            name = f"{names[index][0] if index < len(names) else index} {part}".strip()
            expected = _real(recorded)
            if part == _OVERALL:
                current.setdefault(key, torch.zeros_like(recorded))
            if key not in current or current[key].shape != recorded.shape:
                distances.append(Distance(*key, name, _norm(expected), missing=True))
                continue
            actual = _real(current[key])
            # Rounding the stored value alone moves a small change by this much.
            resolution = torch.finfo(torch.float32).eps * _norm(expected)
            finite = bool(
                actual.sum().isfinite() or (actual.isfinite() | ~expected.isfinite()).all()
            )
            if group in ("update", "buffer") and key in start:
                expected, actual = expected - _real(before[key]), actual - _real(start[key])
            if group == "update" and index in adaptive and ("gradient", index, "") in after:
                weighting = _update_weighting(_real(after["gradient", index, ""]))
                expected, actual = expected * weighting, actual * weighting
            is_sample = recorded.numel() == self._sample_size
            if is_sample and finite and 0 < int(expected.count_nonzero()) < _MIN_NONZERO_VALUES:
                continue
            distance = Distance(*key, name, _norm(expected), size=recorded.numel(), finite=finite)
            distance.actual, distance.error = _norm(actual), _norm(actual - expected)
            distance.resolution = resolution
            distances.append(distance)
        return distances

    def steps(self, request: CheckSteps) -> Generator[None, None, CheckReport]:
        folder, record = request.folder, request.record
        paths = [Path(folder, f"{self._training.rank}-{n}.pt") for n in range(CHECKED_STEPS + 1)]
        finite = tensors.weights_are_finite(self._training)
        self._capturing = True
        for optimizer in self._training.optimizers:
            optimizer.register_step_pre_hook(self.saw_gradients)
        if record:
            self._sample_size = samples.max_sample_size(len(tensors.weights(self._training)))
            self._fills_from_initial = self._initial_values is not None
            names = [name for name, _ in self._buffers()]
            layout = names, self._sample_size, self._fills_from_initial
            _save({"state": self._snapshot(), "layout": layout}, paths[0])
        else:
            self._buffer_order, self._sample_size, self._fills_from_initial = _load(paths[0])[
                "layout"
            ]
        steps, overflowed, drew = [], [], False
        for number in range(CHECKED_STEPS):
            repeatable.seed_everything(1000 * number + self._training.rank)
            if record:
                self._restore(_load(paths[number])["state"], noise=0.0)
                self._batches, rng_before = [], repeatable.generator_states(self._training.device)
                yield
                drew |= rng_before != repeatable.generator_states(self._training.device)
                _save({"state": self._snapshot(), "batches": self._batches}, paths[number + 1])
                finite = finite and tensors.weights_are_finite(self._training)
                continue
            before, after = map(_load, paths[number : number + 2])
            if self._training.skipped_updates:
                self._make_missing_state(before["state"])
            start = self._restore(before["state"], request.noise)
            self._replay = after["batches"] if request.replay else []
            skipped = self._training.skipped_updates
            yield
            steps.append(self._distances(start, before["state"], after["state"]))
            finite = finite and tensors.weights_are_finite(self._training)
            gradients = (w.grad for _, w in tensors.weights(self._training) if w.grad is not None)
            is_finite = all(bool(local(gradient).sum().isfinite()) for gradient in gradients)
            overflowed.append(not is_finite or self._training.skipped_updates > skipped)
        self._batches, self._capturing = None, False
        return CheckReport(
            steps,
            overflowed,
            finite,
            self._loaded,
            self._used,
            settings.decisive_settings(self._training),
            settings.precision(self._training),
            request.noise,
            self._start_checksum,
            drew,
            self.types,
            self._shapes,
            self._unpadded,
            self._is_packed,
        )


def _load(path: Path) -> Any:
    return torch.load(path, mmap=True, weights_only=True)


def _save(record: dict[str, Any], path: Path) -> None:
    try:
        torch.serialization.save(record, path)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"no room for the numerics check in {path.parent}; set TMPDIR to a larger folder"
        ) from error
