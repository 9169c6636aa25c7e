"""Captures a script's forward pass, backward pass and optimizer step, each as a CUDA graph.

The script's own lines between them, such as its loss and its clipping, run unchanged.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from perfadvisor import Training, toolkit
from perfadvisor.toolkit import upstream_leaves

from .compile_fallback import buffers_kept

#: A shape is recorded after this many eager calls, and this many passes on the graph's stream.
EAGER_CALLS, WARM_UP_PASSES = 4, 2
#: The counts are cleared above this many shapes, so that shapes that never repeat do not pile up.
_MAX_SHAPES = 100
#: A pass needs this many times the memory of its activations and gradients.
POOL_MARGIN = 1.3
_TRACKED_TYPES = (bool, int, float, str, Tensor)
_FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
Result = TypeVar("Result")


def capture(work: Callable[[], Result], stream: Any, pool: Any = None) -> tuple[Result, Any]:
    """Record `work` without running its kernels. Return its result and the graph."""
    graph = torch.cuda.CUDAGraph()
    previous_stream = torch.cuda.current_stream()
    try:
        # thread_local: the loader's pinning thread and NCCL's watchdog go on calling CUDA.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            return work(), graph
    finally:  # torch leaves `stream` current if the recording fails
        torch.cuda.set_stream(previous_stream)


@contextlib.contextmanager
def refusing_to_wait() -> Iterator[None]:
    """Make any call that waits for the GPU, such as `.item()`, raise a RuntimeError."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _current_gpu(device: torch.device) -> Any:
    """Make this the GPU of new streams. A script may use `cuda:1` without `set_device`."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def require_room(device: Any, activation_bytes: int, weights: list[Any]) -> None:
    """Raise unless a graph's private pool and an eager step fit together.

    Short batches and validation run eagerly, and cannot use the pool. Call this while one pass's
    activations are alive.
    """
    gradient_bytes = sum(weight.numel() * weight.element_size() for weight in weights)
    needed = POOL_MARGIN * (activation_bytes + gradient_bytes) * 2 - activation_bytes
    if needed > (free := device.free_bytes()):
        raise RuntimeError(
            f"a graph and an eager step need {needed / 2**20:,.0f} MiB, and {free >> 20:,} are free"
        )


def _python_state(layers: list[nn.Module]) -> tuple[Any, ...]:
    """Return the layers' attributes and buffer addresses. A replay would miss their changes."""
    values = (value for layer in layers for value in vars(layer).values())
    plain = [
        id(value) if isinstance(value, Tensor) else value
        for value in values
        if isinstance(value, _TRACKED_TYPES)
    ]
    buffers = (buffer for layer in layers for buffer in toolkit.own_buffers(layer).values())
    return *plain, *(buffer is not None and buffer.data_ptr() for buffer in buffers)


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Recording:
    """The graphs of one forward and one backward pass, with the tensors that they use."""

    def __init__(self, model: nn.Module, leaves: list[Any], layout: Any, device_type: str) -> None:
        self.inputs = [
            leaf.detach().clone().requires_grad_(leaf.requires_grad)
            if isinstance(leaf, Tensor)
            else leaf
            for leaf in leaves
        ]
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        # These aliases share the weights' memory. The weights themselves cannot be used, because
        # autograd ties them to the stream of earlier steps.
        aliases = {
            name: nn.Parameter(weight.detach())
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }
        sources = [*filter(_is_differentiable, self.inputs), *aliases.values()]
        args, kwargs = toolkit.tree_unflatten(self.inputs, layout)
        uses_autocast = torch.is_autocast_enabled(device_type)
        autocast_dtype = torch.get_autocast_dtype(device_type)

        def forward() -> tuple[list[Any], Any]:
            # A cached cast of a weight would be made once, and never again. The model may have
            # an autocast of its own, which turns the cache back on.
            torch.clear_autocast_cache()
            with torch.autocast(device_type, autocast_dtype, uses_autocast, cache_enabled=False):
                output = torch.func.functional_call(model, aliases, args, kwargs)
            torch.clear_autocast_cache()
            return toolkit.tree_flatten(output)

        def backward(outputs: list[Any], grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
            with torch.autocast(device_type, enabled=False):
                differentiable = list(filter(_is_differentiable, outputs))
                return torch.autograd.grad(differentiable, sources, grad_outputs, allow_unused=True)

        def zeros_for(outputs: list[Any]) -> list[Tensor]:
            return [torch.zeros_like(output) for output in filter(_is_differentiable, outputs)]

        if toolkit.count_hooks(model):
            raise RuntimeError("its layers have hooks, which a replay would not call")
        layers = list(model.modules())
        stream = torch.cuda.Stream()
        rng_state = toolkit.host_random_state()
        state = _python_state(layers)
        torch.cuda.synchronize()
        device = toolkit.device_of(self.weights[0].device)
        with buffers_kept(model), torch.cuda.stream(stream):
            for number in range(WARM_UP_PASSES):
                before = device.used_bytes()
                # A failed capture can leave the random generator unusable, so a wait for the GPU
                # must show here. The first pass may wait while it initialises libraries.
                with refusing_to_wait() if number else contextlib.nullcontext():
                    outputs, _ = forward()
                require_room(device, device.used_bytes() - before, self.weights)
                reached = upstream_leaves(filter(_is_differentiable, outputs))
                if not set(map(id, reached)) <= set(map(id, sources)):
                    raise RuntimeError("its output depends on a weight that is not the model's")
                backward(outputs, zeros_for(outputs))
            del outputs, reached
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the warm-up's blocks belong to its stream, and serve no other
        if state != _python_state(layers):
            raise RuntimeError("its forward pass changes an attribute, which a replay would not")
        if device_type == "cuda" and rng_state != toolkit.host_random_state():
            raise RuntimeError("it draws random numbers on the CPU, which a replay would repeat")
        (self.outputs, self.layout), self.forward = capture(forward, stream)
        self.grad_outputs = zeros_for(self.outputs)
        leaf_ids = [
            {*map(id, upstream_leaves([output])), id(output)}
            for output in filter(_is_differentiable, self.outputs)
        ]
        #: For each source, the indices of the outputs that depend on it.
        self.reaches = [
            {index for index, ids in enumerate(leaf_ids) if id(source) in ids} for source in sources
        ]
        self.gradients, self.backward = capture(
            lambda: backward(self.outputs, self.grad_outputs), stream, self.forward.pool()
        )
        #: A weak reference to the pass whose activations the graph holds, until its backward pass.
        self.pending: Callable[[], Any] = lambda: None


class _Pass:
    """A token that identifies one forward pass, and lives as long as its autograd node."""


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recording: _Recording, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.recording, context.token = recording, _Pass()
        context.set_materialize_grads(False)
        recording.pending = weakref.ref(context.token)
        recording.forward.replay()
        # The outputs are copied, since a script may keep one past the next replay.
        return tuple(
            output.detach().clone() for output in filter(_is_differentiable, recording.outputs)
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        recording = context.recording
        if recording.pending() is not context.token:
            raise RuntimeError("cuda_graphs cannot go backward through one forward pass twice")
        recording.pending = lambda: None
        for static, given in zip(recording.grad_outputs, grad_outputs):
            static.zero_() if given is None else static.copy_(given)
        recording.backward.replay()
        # As in eager mode, a source gets no gradient if it feeds only outputs that the loss
        # ignores.
        used = {index for index, given in enumerate(grad_outputs) if given is not None}
        gradients = [
            gradient if outputs & used else None
            for gradient, outputs in zip(recording.gradients, recording.reaches)
        ]
        # The gradients are copied, or autograd would use the graph's own memory as a weight's
        # `.grad`.
        present = [gradient for gradient in gradients if gradient is not None]
        copies = iter(toolkit.foreach_mul(present, 1) if present else ())
        return None, *(None if gradient is None else next(copies) for gradient in gradients)


class GraphedModel:
    """Replaces the call of `model`, compiled or not, and replays a graph where it can."""

    def __init__(self, model: nn.Module, training: Training) -> None:
        self._model, self._training = model, training
        self._original = toolkit.direct_call(model)
        self._layers, self._weights = list(model.modules()), list(model.parameters())
        self._call_counts: collections.Counter[Any] = collections.Counter()
        self._recorded: tuple[Any, _Recording] | None = None
        self._is_recording = False
        self.replays = self.calls = self._hook_count = 0
        self._latest_handle = -1

    def _signature(self, leaves: list[Any], layout: Any) -> Any:
        """Return all that must stay the same for a replay, or None if the call cannot have one."""
        device, inputs = self._training.device, list[Any]()
        for leaf in leaves:
            if isinstance(leaf, Tensor) and leaf.device == device and leaf.layout == torch.strided:
                inputs.append((leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad))
            elif leaf is None or type(leaf) in (bool, int, float, str):
                inputs.append(leaf)
            else:
                return None
        autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        weights = [(weight.data_ptr(), weight.requires_grad) for weight in self._weights]
        if self._latest_handle != RemovableHandle.next_id:  # someone has added a hook somewhere
            self._latest_handle = RemovableHandle.next_id
            self._hook_count = toolkit.count_hooks(self._model)
        return (
            str(layout),
            *inputs,
            autocast,
            self._hook_count,
            *weights,
            *_python_state(self._layers),
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_training = self._model.training and torch.is_grad_enabled()
        may_replay = not (self._is_recording or "cuda_graphs" in self._training.stepped_aside)
        if torch.compiler.is_dynamo_compiling() or not (is_training and may_replay):
            return self._original(*args, **kwargs)
        self.calls += 1
        leaves, layout = toolkit.tree_flatten((args, kwargs))
        signature = self._signature(leaves, layout)
        if signature is not None and self._recorded is None:
            self._count(signature, leaves, layout)
        if self._recorded is None or self._recorded[0] != signature or self._recorded[1].pending():
            return self._original(*args, **kwargs)
        return self._replay(self._recorded[1], leaves)

    def _count(self, signature: Any, leaves: list[Any], layout: Any) -> None:
        """Count a call with this signature, and record it once it has come often enough."""
        if len(self._call_counts) > _MAX_SHAPES:
            self._call_counts.clear()
        self._call_counts[signature] += 1
        if self._call_counts[signature] <= EAGER_CALLS:
            return
        self._is_recording = True
        try:
            device = self._training.device.type
            with _current_gpu(self._training.device):
                self._recorded = signature, _Recording(self._model, leaves, layout, device)
        except RuntimeError as error:
            # In a benchmark, the other worker may be the cause. It is then tried again alone.
            if isinstance(error, torch.cuda.OutOfMemoryError) and not self._training.is_real_run:
                raise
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
        replayed = iter(_Replay.apply(recording, *sources))
        outputs = [
            next(replayed)
            if _is_differentiable(output)
            else output.clone()
            if isinstance(output, Tensor)
            else output
            for output in recording.outputs
        ]
        return toolkit.tree_unflatten(outputs, recording.layout)


class GraphedOptimizer:
    """Replays the step of one of torch's fused optimizers.

    Only those can be captured: they take the learning rate from a tensor, and count steps on the
    GPU.
    """

    def __init__(self) -> None:
        self.replays = self._steady_steps = 0
        self._settings: Any = None
        self._graph: Any = None
        self._has_failed = False

    def step(self, optimizer: torch.optim.Optimizer) -> bool:
        """Take the step by replaying the graph if that is possible, and return whether it was."""
        groups = optimizer.param_groups
        is_fused = type(optimizer) in _FUSABLE and all(group.get("fused") for group in groups)
        is_scaled = getattr(optimizer, "found_inf", None) is not None
        if not is_fused or is_scaled or any(torch.is_tensor(group["lr"]) for group in groups):
            return False
        trained = [
            weight for group in groups for weight in group["params"] if weight.grad is not None
        ]
        options = [
            {k: v for k, v in group.items() if k not in ("lr", "params")} for group in groups
        ]
        settings = options, [weight.data_ptr() for weight in trained], id(optimizer.state)
        # If a schedule also changes the momentum, the settings are never steady for long enough.
        self._steady_steps = self._steady_steps + 1 if settings == self._settings else 0
        self._settings = settings
        if self._steady_steps < EAGER_CALLS or not trained or self._has_failed:
            self._graph = None
            return False
        if self._graph is None:
            try:
                with _current_gpu(trained[0].device):
                    self._record(optimizer, trained)
            except RuntimeError:
                # Some releases of torch take no tensor as a fused update's learning rate. The step
                # then runs eagerly, and the result's detail leaves the optimizer out.
                self._has_failed = True
                return False
        with toolkit.run_step_hooks(optimizer), torch.no_grad():
            for rate, group in zip(self._rates, groups):
                rate.fill_(group["lr"])
            toolkit.foreach_copy_(self._gradients, [weight.grad for weight in trained])
            self._graph.replay()
        self.replays += 1
        return True

    def _record(self, optimizer: torch.optim.Optimizer, trained: list[Tensor]) -> None:
        groups, device = optimizer.param_groups, trained[0].device
        self._rates = [torch.tensor(float(group["lr"]), device=device) for group in groups]
        self._gradients = [torch.zeros_like(weight) for weight in trained]
        with contextlib.ExitStack() as swapped, torch.no_grad():
            for group, rate in zip(groups, self._rates):
                swapped.callback(group.update, dict(group))
                group.update({"lr": rate} | ({"capturable": True} if "capturable" in group else {}))
            for weight, gradient in zip(trained, self._gradients):
                swapped.callback(setattr, weight, "grad", weight.grad)
                weight.grad = gradient
            bare_step = inspect.unwrap(type(optimizer).step)  # without its hooks
            _, self._graph = capture(lambda: bare_step(optimizer), torch.cuda.Stream())
