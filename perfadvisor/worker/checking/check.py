"""Single steps from the baseline's own states.

The baseline records its state before and after each checked step. Any other worker copies the
state before a step into its own tensors, takes the step, and reports how far its result is from
the record, tensor by tensor. The coordinator judges those distances. Of a large tensor, only a
sample is recorded and compared.
"""

from __future__ import annotations

import copy
import ctypes
import functools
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
from perfadvisor.worker.torch_compat import local

_OVERALL = "overall"
#: A sample with fewer values that are not zero is mostly chance.
_FEWEST_TELLING = 16
#: So many samples tell another data set, or another order, as well as all of them do.
_MOST_UNPADDED = 256
_KEPT_BATCHES, _MOST_KEPT_VALUES = 8, 2**22

# Keyed by group and position, not by name: a plugin may wrap a layer, which renames its weights.
State = dict[tuple[str, int, str], torch.Tensor]


def _fingerprints(batch: Any) -> list[int]:
    """One checksum for each sample."""
    found = tensors.batch_tensors(batch)
    columns = [
        samples.on_host(t).contiguous() for t in found if len(t) == len(found[0]) and t.numel()
    ]
    sums = [0] * (len(columns[0]) if columns else 0)
    for column in columns:
        rows = column.reshape(-1).view(torch.uint8).reshape(len(column), -1)
        for index, row in enumerate(rows):
            sums[index] = zlib.crc32(_raw_bytes(row), sums[index])
    return sums


def _without_padding(row: torch.Tensor) -> list[int]:
    """Its checksum, and those without the repeats at its end and at its start."""
    forms = [row]
    if row.ndim and row.numel():
        flat = row.reshape(len(row), -1)
        last, first = ((flat != flat[end]).any(1).nonzero().flatten() for end in (-1, 0))
        forms += [row[: last[-1] + 1], row[first[0] :]] if len(last) else [row[:1]]
    return [zlib.crc32(_raw_bytes(form.reshape(-1).view(torch.uint8))) for form in forms]


def _unpadded_fingerprints(batch: Any) -> list[list[list[int]]]:
    found = tensors.batch_tensors(batch)
    columns = [samples.on_host(t).contiguous() for t in found if len(t) == len(found[0])]
    return [
        list(map(_without_padding, rows))
        for rows in itertools.islice(zip(*columns), _MOST_UNPADDED)
    ]


def _raw_bytes(row: torch.Tensor) -> bytes:
    # Tensor.numpy() would need numpy, which the environment of a script may lack.
    return ctypes.string_at(row.data_ptr(), row.numel())


def _norm(tensor: torch.Tensor) -> float:
    """Over the finite values."""
    flat = tensor.reshape(-1)
    square = float(torch.dot(flat, flat))
    if math.isfinite(square):
        return math.sqrt(square)
    return float(torch.linalg.vector_norm(flat.nan_to_num(0.0, 0.0, 0.0), dtype=torch.float64))


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).float()


def _say_in_update(gradient: torch.Tensor) -> torch.Tensor | float:
    """How much each element of an adaptive update counts.

    Adam turns the rounding noise around a true zero, as in attention's key bias, into a full step.
    """
    typical = _norm(gradient) / math.sqrt(max(1, gradient.numel()))
    return (gradient.abs() / typical).clamp(max=1) if typical else 1.0


class Check:
    def __init__(
        self, training: Training, spare_bytes: int = 2**30, may_use_rng: bool = True
    ) -> None:
        self._training, self._spare_bytes = training, spare_bytes
        #: Each weight and buffer before the first update. None if there is no room for them.
        self._first: dict[torch.Tensor, torch.Tensor] | None = {}
        self._start = self._most = 0
        self._loaded: list[int] = []
        self._used: list[int] = []
        self._unpadded: list[list[list[int]]] = []
        self._shapes: list[list[int]] = []
        self._gradients: dict[int, dict[str, torch.Tensor]] = {}
        self._batches: list[list[torch.Tensor]] | None = None
        self._replay: list[list[torch.Tensor]] = []
        self._buffer_order: list[str] = []
        self._capturing = self._from_first = False
        #: See `CheckReport.types`.
        self.types: dict[str, str] = {}
        #: Told the name of the method, when a batch is copied to the device.
        self.on_copy: Callable[[str], None] = lambda method: None
        training.is_checked = True
        repeatable.switch_dropout_off()
        repeatable.seed_loaders()
        if may_use_rng:  # only then, since the race's compiled code cannot be reused with this
            torch_compat.compile_with_eager_rng()
        if training.host == "workload":
            # TF32's rounding would widen every tolerance a thousandfold. A plugin may turn it on.
            torch.backends.cudnn.allow_tf32 = False

    def keep_start(self) -> None:
        """Just before an optimizer's first step."""
        weights = [local(weight) for _, weight in tensors.weights(self._training)]
        for weight in weights:
            some = samples.sample(weight, samples.FEWEST).reshape(-1).view(torch.uint8)
            self._start = zlib.crc32(_raw_bytes(some), self._start)
        self.keep_first_values()

    def keep_first_values(self) -> None:
        """Of the tensors that are new since the last call, such as those of a frozen model."""
        weights = [local(weight) for _, weight in tensors.weights(self._training)]
        every = [*weights, *(local(buffer) for _, buffer in tensors.buffers(self._training))]
        if sum(each.numel() * each.element_size() for each in every if not each.is_sparse) > (
            self._spare_bytes / self._training.ranks
        ):
            self._first = None
        if self._first is not None:
            self._first |= {
                each: samples.on_host(each) for each in every if each not in self._first
            }

    def forget_batches(self) -> None:
        """Those of an earlier training."""
        self._loaded, self._used, self._training.batches[:] = [], [], []
        self._first, self._start, self.types, self._unpadded = {}, 0, {}, []

    def saw_loaded(self, batch: Any) -> None:
        self._loaded += _fingerprints(batch)
        if self._training.host == "script" and len(self._unpadded) < _MOST_UNPADDED:
            self._unpadded += _unpadded_fingerprints(batch)
        if sum(each.numel() for each in tensors.batch_tensors(batch)) <= _MOST_KEPT_VALUES:
            # A copy of the container, from which the script may pop its labels.
            self._training.batches[:] = [*self._training.batches[-_KEPT_BATCHES:], copy.copy(batch)]
        for tensor in tensors.batch_tensors(batch) if self._training.device.type != "cpu" else ():
            for method in ("to", "cuda"):
                setattr(
                    tensor, method, functools.partial(self._copy_batch, tensor.detach(), method)
                )

    def _copy_batch(self, tensor: torch.Tensor, method: str, *args: Any, **kwargs: Any) -> Any:
        moved = getattr(tensor, method)(*args, **kwargs)
        if moved.device != tensor.device and not (kwargs.get("non_blocking") or True in args):
            self._training.copies_block = True
            self.on_copy(method)
        return moved

    def saw_used(self, batch: Any) -> None:
        """The batch after the plugins' changes."""
        self._used += _fingerprints(batch)
        found = tensors.batch_tensors(batch)
        if self._batches is not None:
            self._batches.append([samples.on_host(tensor) for tensor in found])
        if self._replay:
            for mine, recorded in zip(found, self._replay.pop(0)):
                if mine.shape == recorded.shape:
                    mine.copy_(recorded)

    def saw_inputs(self, inputs: Any) -> None:
        found = tensors.batch_tensors(inputs) if self._capturing else []
        self._shapes += [list(each.shape) for each in found[:1]]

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
        for parameter in tensors.optimized(optimizer) if self._capturing else ():
            self._gradients.pop(id(parameter), None)
            if parameter.grad is not None:
                gradient = local(parameter.grad)
                parts = {"": samples.sample(gradient, self._most)}
                if gradient.numel() > self._most:  # a sample may miss an embedding's few rows
                    parts[_OVERALL] = samples.root_mean_square(gradient)
                divisor = 1 if scale is None else float(scale)
                self._gradients[id(parameter)] = {
                    part: each / divisor for part, each in parts.items()
                }

    def _buffers(self) -> tensors.Named:
        """In the baseline's order, also where a plugin has added one of its own."""
        mine = dict(named := tensors.buffers(self._training))
        if self._buffer_order and all(name in mine for name in self._buffer_order):
            return [(name, mine[name]) for name in self._buffer_order]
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
        return {key: local(tensor) for key, tensor in state.items()}  # nothing is ever gathered

    def _snapshot(self) -> State:
        state = {key: samples.sample(each, self._most) for key, each in self._live_state().items()}
        for index, (_, weight) in enumerate(tensors.weights(self._training)):
            for part, gradient in self._gradients.pop(id(weight), {}).items():
                state["gradient", index, part] = gradient
        return state

    @torch.no_grad()
    def _restore(self, recorded: State, noise: float) -> State:
        """In place, since DDP, fused optimizers and CUDA graphs hold on to these tensors."""
        generator = torch.Generator().manual_seed(0)
        start: State = {}
        live = self._live_state()
        for key, tensor in live.items():
            if key in recorded and samples.is_sample_of(recorded[key], tensor, self._most):
                values = recorded[key]
                if tensor.numel() > self._most and not tensor.is_sparse:
                    self._fill_unsampled(key, live, values)
                samples.put(values, tensor.data, self._most)
                if noise and key[0] == "update" and _is_inexact(tensor):
                    factors = 1 + noise * torch.randn(
                        values.shape, generator=generator, device="cpu"
                    )
                    tensor.data.mul_(samples.repeated(factors, tensor))
                start[key] = samples.sample(tensor, self._most)
        tensors.copy_from_masters(self._training)
        return start

    def _make_missing_state(self, recorded: State) -> None:
        """After a loss scaler has skipped every update, there is none to copy the record into."""
        weights = [weight for _, weight in tensors.weights(self._training)]
        with_state = {
            id(weights[i])
            for group, i, _ in recorded
            if group == "optimizer state" and i < len(weights)
        }
        for optimizer in self._training.optimizers:
            own = [each for each in tensors.optimized(optimizer) if id(each) in with_state]
            if own and not any(optimizer.state.values()):
                gradients = [weight.grad for weight in own]
                for weight in own:
                    weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                optimizer.step()  # whatever it does to the weights, they are restored next
                for weight, gradient in zip(own, gradients):
                    weight.grad = gradient

    def _fill_unsampled(self, key: tuple[str, int, str], live: State, values: torch.Tensor) -> None:
        group, index, _ = key
        tensor = live[key]
        first = (self._first or {}).get(tensor) if self._from_first else None
        if first is not None and first.shape == tensor.shape:
            tensor.data.copy_(first)
        # A mask, a table or a preconditioner has a structure that repeats would destroy.
        elif (
            group != "buffer"
            and _is_inexact(tensor)
            and tensor.shape == live["update", index, ""].shape
        ):
            samples.fill(tensor.data, values)

    def _distances(self, start: State, before: State, after: State) -> list[Distance]:
        weights, buffers = tensors.weights(self._training), self._buffers()
        mine = self._snapshot()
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
                mine.setdefault(key, torch.zeros_like(recorded))
            if key not in mine or mine[key].shape != recorded.shape:
                distances.append(Distance(*key, name, _norm(expected), missing=True))
                continue
            actual = _real(mine[key])
            # Rounding the stored value alone moves a small change by this much.
            resolution = torch.finfo(torch.float32).eps * _norm(expected)
            finite = bool(
                actual.sum().isfinite() or (actual.isfinite() | ~expected.isfinite()).all()
            )
            if group in ("update", "buffer") and key in start:
                expected, actual = expected - _real(before[key]), actual - _real(start[key])
            if group == "update" and index in adaptive and ("gradient", index, "") in after:
                say = _say_in_update(_real(after["gradient", index, ""]))
                expected, actual = expected * say, actual * say
            is_sample = recorded.numel() == self._most
            if is_sample and finite and 0 < int(expected.count_nonzero()) < _FEWEST_TELLING:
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
            self._most = samples.most_values(len(tensors.weights(self._training)))
            self._from_first = self._first is not None
            names = [name for name, _ in self._buffers()]
            layout = names, self._most, self._from_first
            _save({"state": self._snapshot(), "layout": layout}, paths[0])
        else:
            self._buffer_order, self._most, self._from_first = _load(paths[0])["layout"]
        steps, overflowed, drew = [], [], False
        for number in range(CHECKED_STEPS):
            repeatable.seed_everything(1000 * number + self._training.rank)
            if record:
                self._restore(_load(paths[number])["state"], noise=0.0)
                self._batches, draws = [], repeatable.generator_states(self._training.device)
                yield
                drew |= draws != repeatable.generator_states(self._training.device)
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
            self._start,
            drew,
            self.types,
            self._shapes,
            self._unpadded,
        )


def _load(path: Path) -> Any:
    return torch.load(path, mmap=True, weights_only=True)


def _save(record: dict[str, Any], path: Path) -> None:
    try:
        torch.serialization.save(record, path)
    except (OSError, RuntimeError) as error:
        raise OSError(f"no room for the numerics check in {path.parent}; set TMPDIR") from error
