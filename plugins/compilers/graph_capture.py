"""A script's forward pass, backward pass and optimizer, each as a CUDA graph.

The script's own lines between them, such as its loss and its clipping, run as they are.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from perfadvisor import Training, toolkit
from perfadvisor.toolkit import leaves_behind

from .compile_fallback import buffers_kept

#: A shape is recorded once it has come this often, and after so many passes on the graph's stream.
EAGER_CALLS, WARM_UP_PASSES = 4, 2
#: Beyond this many, shapes that never repeat are forgotten.
_MOST_SHAPES = 100
_PLAIN = (bool, int, float, str, Tensor)
_FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
Result = TypeVar("Result")


def capture(work: Callable[[], Result], stream: Any, pool: Any = None) -> tuple[Result, Any]:
    """Records `work` without running it. Returns what it gives, and the graph."""
    graph = torch.cuda.CUDAGraph()
    before = torch.cuda.current_stream()
    try:
        # thread_local: the loader's pinning thread and NCCL's watchdog go on calling CUDA.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            return work(), graph
    finally:  # torch leaves it on `stream` if the recording fails
        torch.cuda.set_stream(before)


def _host_draws() -> object:
    numpy = sys.modules.get("numpy")
    of_numpy = numpy and numpy.random.get_state()
    return (
        random.getstate(),
        torch.get_rng_state().tolist(),
        of_numpy and (*of_numpy[1], of_numpy[2]),
    )


def _python_state(layers: list[nn.Module]) -> tuple[Any, ...]:
    """What the layers' code may read or write, and a replay would not: numbers, and tensors."""
    values = (each for layer in layers for each in vars(layer).values())
    plain = [id(e) if isinstance(e, Tensor) else e for e in values if isinstance(e, _PLAIN)]
    buffers = (each for layer in layers for each in toolkit.own_buffers(layer).values())
    return *plain, *(each is not None and each.data_ptr() for each in buffers)


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Recording:
    def __init__(self, model: nn.Module, leaves: list[Any], layout: Any, kind: str) -> None:
        self.inputs = [
            each.detach().clone().requires_grad_(each.requires_grad)
            if isinstance(each, Tensor)
            else each
            for each in leaves
        ]
        self.weights = [each for each in model.parameters() if each.requires_grad]
        # Twins on the same memory: autograd ties a weight itself to the stream of earlier steps.
        twins = {
            n: nn.Parameter(w.detach()) for n, w in model.named_parameters() if w.requires_grad
        }
        sources = [*filter(_is_differentiable, self.inputs), *twins.values()]
        args, kwargs = toolkit.tree_unflatten(self.inputs, layout)
        is_cast, half = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)

        def forward() -> tuple[list[Any], Any]:
            # A cached cast of a weight would be made once, and never again. The model may have
            # an autocast of its own, which turns the cache back on.
            torch.clear_autocast_cache()
            with torch.autocast(kind, half, is_cast, cache_enabled=False):
                output = torch.func.functional_call(model, twins, args, kwargs)
            torch.clear_autocast_cache()
            return toolkit.tree_flatten(output)

        def backward(outputs: list[Any], arriving: list[Tensor]) -> tuple[Tensor | None, ...]:
            with torch.autocast(kind, enabled=False):
                ends = list(filter(_is_differentiable, outputs))
                return torch.autograd.grad(ends, sources, arriving, allow_unused=True)

        def zeros_for(outputs: list[Any]) -> list[Tensor]:
            return [torch.zeros_like(each) for each in filter(_is_differentiable, outputs)]

        if toolkit.count_hooks(model):
            raise RuntimeError("its layers have hooks, which a replay would not call")
        layers = list(model.modules())
        stream, draws, state = torch.cuda.Stream(), _host_draws(), _python_state(layers)
        torch.cuda.synchronize()
        with buffers_kept(model), torch.cuda.stream(stream):
            for _ in range(WARM_UP_PASSES):
                outputs, _ = forward()
                reached = leaves_behind(filter(_is_differentiable, outputs))
                if not set(map(id, reached)) <= set(map(id, sources)):
                    raise RuntimeError("its output depends on a weight that is not the model's")
                backward(outputs, zeros_for(outputs))
            del outputs, reached
        torch.cuda.synchronize()
        if state != _python_state(layers):
            raise RuntimeError("its forward pass changes an attribute, which a replay would not")
        if kind == "cuda" and draws != _host_draws():
            raise RuntimeError("it draws random numbers on the CPU, which a replay would repeat")
        (self.outputs, self.layout), self.forward = capture(forward, stream)
        self.arriving = zeros_for(self.outputs)
        #: For each source, the outputs that it has a part in.
        behind = [
            {*map(id, leaves_behind([e])), id(e)} for e in filter(_is_differentiable, self.outputs)
        ]
        self.reaches = [{n for n, ids in enumerate(behind) if id(e) in ids} for e in sources]
        self.gradients, self.backward = capture(
            lambda: backward(self.outputs, self.arriving), stream, self.forward.pool()
        )
        #: The pass whose activations the graph holds, until its backward pass.
        self.pending: Callable[[], Any] = lambda: None


class _Pass:
    pass


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recording: _Recording, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.recording, context.mark = recording, _Pass()
        context.set_materialize_grads(False)
        recording.pending = weakref.ref(context.mark)
        recording.forward.replay()
        # Copies, since a script may keep an output past the next replay.
        return tuple(
            each.detach().clone() for each in filter(_is_differentiable, recording.outputs)
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *arriving: Tensor | None) -> tuple[Tensor | None, ...]:
        recording = context.recording
        if recording.pending() is not context.mark:
            raise RuntimeError("cuda_graphs cannot go backward through one forward pass twice")
        recording.pending = lambda: None
        for static, given in zip(recording.arriving, arriving):
            static.zero_() if given is None else static.copy_(given)
        recording.backward.replay()
        # As without a graph, what leads only to outputs that the loss ignores gets no gradient.
        used = {number for number, given in enumerate(arriving) if given is not None}
        found = [
            g if ends & used else None for g, ends in zip(recording.gradients, recording.reaches)
        ]
        # Copies again: autograd would make the graph's own memory a weight's gradient.
        there = [each for each in found if each is not None]
        copies = iter(toolkit.multiplied(there, 1) if there else ())
        return None, *(None if each is None else next(copies) for each in found)


class GraphedModel:
    """Stands in for the call of `model`, compiled or not."""

    def __init__(self, model: nn.Module, training: Training) -> None:
        self._model, self._training = model, training
        self._usual = toolkit.call_directly(model)
        self._layers, self._weights = list(model.modules()), list(model.parameters())
        self._seen: collections.Counter[Any] = collections.Counter()
        self._recorded: tuple[Any, _Recording] | None = None
        self._is_recording = False
        self.replays = self.calls = self._hooks = 0
        self._latest_handle = -1

    def _kind_of_call(self, leaves: list[Any], layout: Any) -> Any:
        """All that a replay takes for granted. None if that cannot be told."""
        device, facts = self._training.device, list[Any]()
        for each in leaves:
            if isinstance(each, Tensor) and each.device == device and each.layout == torch.strided:
                facts.append((each.shape, each.stride(), each.dtype, each.requires_grad))
            elif each is None or type(each) in (bool, int, float, str):
                facts.append(each)
            else:
                return None
        casts = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        state = [(each.data_ptr(), each.requires_grad) for each in self._weights]
        if self._latest_handle != RemovableHandle.next_id:  # someone has added a hook somewhere
            self._latest_handle = RemovableHandle.next_id
            self._hooks = toolkit.count_hooks(self._model)
        return str(layout), *facts, casts, self._hooks, *state, *_python_state(self._layers)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_training = self._model.training and torch.is_grad_enabled()
        is_free = not (self._is_recording or "cuda_graphs" in self._training.stepped_aside)
        if torch.compiler.is_dynamo_compiling() or not (is_training and is_free):
            return self._usual(*args, **kwargs)
        self.calls += 1
        leaves, layout = toolkit.tree_flatten((args, kwargs))
        kind = self._kind_of_call(leaves, layout)
        if kind is not None and self._recorded is None:
            self._count(kind, leaves, layout)
        if self._recorded is None or self._recorded[0] != kind or self._recorded[1].pending():
            return self._usual(*args, **kwargs)
        return self._replay(self._recorded[1], leaves)

    def _count(self, kind: Any, leaves: list[Any], layout: Any) -> None:
        if len(self._seen) > _MOST_SHAPES:
            self._seen.clear()
        self._seen[kind] += 1
        if self._seen[kind] <= EAGER_CALLS:
            return
        self._is_recording = True
        try:
            device = self._training.device.type
            self._recorded = kind, _Recording(self._model, leaves, layout, device)
        except RuntimeError as error:
            why = f"the model cannot be recorded: {str(error).strip().splitlines()[0][:200]}"
            self._training.step_aside("cuda_graphs", why)
        finally:
            self._is_recording = False

    def _replay(self, recording: _Recording, leaves: list[Any]) -> Any:
        self.replays += 1
        for static, given in zip(recording.inputs, leaves):
            if isinstance(given, Tensor):
                static.detach().copy_(given.detach())
        sources = [*filter(_is_differentiable, leaves), *recording.weights]
        ends = iter(_Replay.apply(recording, *sources))
        outputs = [
            next(ends) if _is_differentiable(e) else e.clone() if isinstance(e, Tensor) else e
            for e in recording.outputs
        ]
        return toolkit.tree_unflatten(outputs, recording.layout)


class GraphedOptimizer:
    """For torch's fused ones, which take their rate from a tensor and count on the GPU."""

    def __init__(self) -> None:
        self.replays = self._steady = 0
        self._settings: Any = None
        self._graph: Any = None
        self._has_failed = False

    def step(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns whether it has taken the step."""
        groups = optimizer.param_groups
        is_fused = type(optimizer) in _FUSABLE and all(group.get("fused") for group in groups)
        is_scaled = getattr(optimizer, "found_inf", None) is not None
        if not is_fused or is_scaled or any(torch.is_tensor(group["lr"]) for group in groups):
            return False
        trained = [each for group in groups for each in group["params"] if each.grad is not None]
        options = [
            {k: v for k, v in group.items() if k not in ("lr", "params")} for group in groups
        ]
        settings = options, [each.data_ptr() for each in trained], id(optimizer.state)
        # A schedule that moves the momentum too never holds still for long enough.
        self._steady = self._steady + 1 if settings == self._settings else 0
        self._settings = settings
        if self._steady < EAGER_CALLS or not trained or self._has_failed:
            self._graph = None
            return False
        if self._graph is None:
            try:
                self._record(optimizer, trained)
            except RuntimeError:  # as in a torch whose fused update takes no tensor for its rate
                self._has_failed = True
                return False
        with toolkit.around_step(optimizer), torch.no_grad():
            for rate, group in zip(self._rates, groups):
                rate.fill_(group["lr"])
            toolkit.copy_each(self._gradients, [each.grad for each in trained])
            self._graph.replay()
        self.replays += 1
        return True

    def _record(self, optimizer: torch.optim.Optimizer, trained: list[Tensor]) -> None:
        groups, device = optimizer.param_groups, trained[0].device
        self._rates = [torch.tensor(float(group["lr"]), device=device) for group in groups]
        self._gradients = [torch.zeros_like(each) for each in trained]
        with contextlib.ExitStack() as swapped, torch.no_grad():
            for group, rate in zip(groups, self._rates):
                swapped.callback(group.update, dict(group))
                group.update({"lr": rate} | ({"capturable": True} if "capturable" in group else {}))
            for weight, gradient in zip(trained, self._gradients):
                swapped.callback(setattr, weight, "grad", weight.grad)
                weight.grad = gradient
            bare_step = inspect.unwrap(type(optimizer).step)  # without its hooks
            _, self._graph = capture(lambda: bare_step(optimizer), torch.cuda.Stream())
