"""Record the step once as a CUDA graph, and then launch all its kernels with a single call.

In the built-in workload, one graph holds the whole step. A script runs its own loop, so there the
forward pass, the backward pass and the optimizer each get a graph (see `graph_capture`).

A replay runs no Python, so whatever changes from step to step must live in a tensor: the batch, the
learning rate and the loss scale.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch

from perfadvisor import Optimization, Training, hookimpl, toolkit
from perfadvisor.toolkit import has_shards

from .graph_capture import POOL_MARGIN, GraphedModel, GraphedOptimizer, capture

#: DDP times its first 10 steps with CUDA events, which cannot be captured.
EAGER_STEPS = 11
Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass
class _Recording:
    """The graph of the built-in workload's whole step."""

    steps: int = 0
    replays: int = 0
    #: The graph reads `batch`, and writes `results` and `gradients`.
    batch: Pair | None = None
    results: Pair | None = None
    gradients: dict[torch.Tensor, torch.Tensor | None] = field(default_factory=dict)
    replay: Callable[[], None] = lambda: None
    was_interrupted: bool = False


_recordings: WeakKeyDictionary[Training, _Recording] = WeakKeyDictionary()
_optimizers: WeakKeyDictionary[torch.optim.Optimizer, GraphedOptimizer] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="cuda_graphs",
        summary="CUDA graphs of the step, with no compiler",
        aliases=("cuda_graph", "cudagraphs"),
        after=(
            *("amp", "bf16", "amp_o2", "fused_sgd", "fused_adam", "sdpa"),
            *("compile", "compile_blocks", "compile_max_autotune"),
        ),
        # Only a fused optimizer can skip an overflowed step without asking the host.
        requires=("fused_sgd",),
        requires_in=("workload",),
        conflicts=("compile_reduce_overhead", "ddp_compress", "activation_checkpointing"),
        hurts="Python code in the step, including that of other plugins, runs only while the "
        "graph is recorded. A replay skips it.",
        edit="model = torch.cuda.make_graphed_callables(model, sample_inputs); or the whole step "
        "in torch.cuda.graph(graph), then copy each batch in and graph.replay()",
        saves={"zero_grad": 0.9, "forward": 0.4, "backward": 0.4, "optimizer": 0.5},
        order=70,
        default_for=("script",),
    )


def _why_not(training: Training) -> str | None:
    if training.device.type != "cuda":
        return "needs CUDA"
    if training.host == "script":  # a script's all-reduce stays outside the graphs
        return "a sharded model communicates inside its passes" if has_shards(training) else None
    if torch.distributed.is_initialized() and torch.distributed.get_backend() != "nccl":
        return "needs NCCL, with a GPU for each rank: gloo cannot be captured"
    return None


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    return _why_not(training)


@hookimpl
def perfadvisor_setup(training: Training) -> None:
    if training.host == "workload" and not _why_not(training):
        # The default stream cannot be captured, and DDP and autograd stay on the stream that they
        # were built on. So the whole training moves to another.
        torch.cuda.set_stream(torch.cuda.Stream(training.device))
        _recordings[training] = _Recording()


@hookimpl
def perfadvisor_model(model: torch.nn.Module, training: Training) -> None:
    if training.host == "script" and not _why_not(training):
        toolkit.set_compiled_call(model, GraphedModel(model, training))


def _graphed_models(training: Training) -> list[GraphedModel]:
    calls = map(toolkit.compiled_call, training.models)
    return [call for call in calls if isinstance(call, GraphedModel)]


@hookimpl(tryfirst=True)
def perfadvisor_backward(retain_graph: bool, training: Training) -> None:
    if retain_graph and _graphed_models(training):
        training.step_aside("cuda_graphs", "the script keeps its graph, with retain_graph=True")


@hookimpl(trylast=True)
def perfadvisor_optimizer_step(optimizer: torch.optim.Optimizer, training: Training) -> bool | None:
    if not any(model.replays for model in _graphed_models(training)):
        return None
    return _optimizers.setdefault(optimizer, GraphedOptimizer()).step(optimizer) or None


@hookimpl
def perfadvisor_optimizer(
    optimizer: torch.optim.Optimizer, training: Training
) -> torch.optim.Optimizer | None:
    _optimizers.pop(optimizer, None)  # its state may have been reloaded
    if training not in _recordings:
        return None
    # Apex's SGD would bake the learning rate into the graph.
    if not isinstance(optimizer, torch.optim.SGD):
        names = ("params", "lr", "momentum", "dampening", "weight_decay", "nesterov")
        groups = [{name: group[name] for name in names} for group in optimizer.param_groups]
        optimizer = torch.optim.SGD(groups, fused=True)
    for group in optimizer.param_groups:
        group["lr"] = torch.tensor(float(group["lr"]), device=training.device)
        if group["momentum"]:
            for weight in group["params"]:
                optimizer.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
    return optimizer


@hookimpl
def perfadvisor_step(
    compute: Callable[[torch.Tensor, torch.Tensor], Pair],
    inputs: torch.Tensor,
    labels: torch.Tensor,
    training: Training,
) -> Pair | None:
    if (recording := _recordings.get(training)) is None:
        return None
    recording.steps += 1
    is_full = len(labels) == training.loaders[0].batch_size
    if recording.steps <= EAGER_STEPS or not is_full or "cuda_graphs" in training.stepped_aside:
        recording.was_interrupted = True
        return compute(inputs, labels)
    if recording.batch is None or recording.results is None:
        # Short batches and validation run eagerly, and cannot use the graph's private pool.
        device = toolkit.device_of(training.device)
        if 2 * POOL_MARGIN * (device.peak_bytes() - device.used_bytes()) > device.free_bytes():
            training.step_aside("cuda_graphs", "a graph and an eager step do not fit together")
            return compute(inputs, labels)
        batch = recording.batch = inputs.clone(), labels.clone()
        recording.results, graph = capture(lambda: compute(*batch), torch.cuda.current_stream())
        recording.replay = graph.replay
        weights = [*training.models[0].parameters(), *training.masters.values()]
        recording.gradients = {weight: weight.grad for weight in weights}
    elif recording.was_interrupted:  # an eager step has replaced the tensors that the graph fills
        for weight, gradient in recording.gradients.items():
            weight.grad = gradient
    recording.was_interrupted = False
    recording.batch[0].copy_(inputs)
    recording.batch[1].copy_(labels)
    recording.replay()
    recording.replays += 1
    loss, outputs = recording.results
    return loss.clone(), outputs


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    replays = [_recordings.get(training, _Recording()).replays]
    replays += [model.replays for model in _graphed_models(training)]
    return any(replays) and "cuda_graphs" not in training.stepped_aside


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    if training.host == "workload":
        recording = _recordings.get(training, _Recording())
        return f"{recording.steps - recording.replays} steps ran without the graph"
    eager_calls = sum(model.calls - model.replays for model in _graphed_models(training))
    has_optimizer = any(
        optimizer in _optimizers and _optimizers[optimizer].replays
        for optimizer in training.optimizers
    )
    parts = "both passes and the optimizer" if has_optimizer else "both passes"
    return (
        training.stepped_aside.get("cuda_graphs")
        or f"{parts}; {eager_calls} calls ran without a graph"
    )
