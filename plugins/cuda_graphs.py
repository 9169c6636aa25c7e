"""Record the whole step once as a CUDA graph, and then launch it with a single call.

A replay runs no Python, so whatever changes from step to step must live in a tensor: the batch,
the learning rate and the loss scale.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch

from perfadvisor import Optimization, Training, hookimpl

#: DDP times its first 10 steps with CUDA events, which cannot be captured.
EAGER_STEPS = 11
Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass
class _Recording:
    steps: int = 0
    replays: int = 0
    #: What the graph reads, and what it writes.
    batch: Pair | None = None
    results: Pair | None = None
    gradients: dict[torch.Tensor, torch.Tensor | None] = field(default_factory=dict)
    replay: Callable[[], None] = lambda: None
    was_interrupted: bool = False


_recordings: WeakKeyDictionary[Training, _Recording] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="cuda_graphs",
        summary="the whole step as one CUDA graph",
        aliases=("cuda_graph", "cudagraphs"),
        after=("amp", "bf16", "amp_o2", "compile", "compile_max_autotune"),
        # Only a fused optimizer can skip an overflowed step without asking the host.
        requires=("fused_sgd",),
        conflicts=("compile_reduce_overhead", "ddp_compress", "activation_checkpointing"),
        hurts="Python code in the step, other plugins' too, runs only while it is recorded",
        edit="with torch.cuda.graph(graph): one_step(); then copy each batch in and graph.replay()",
        saves={"zero_grad": 0.9, "forward": 0.4, "backward": 0.4, "optimizer": 0.5},
        order=70,
        default_for=(),
    )


def _why_not(training: Training) -> str | None:
    if training.device.type != "cuda":
        return "needs CUDA"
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
def perfadvisor_optimizer(
    optimizer: torch.optim.Optimizer, training: Training
) -> torch.optim.Optimizer | None:
    if training not in _recordings:
        return None
    if not isinstance(optimizer, torch.optim.SGD):  # Apex's would bake the rate into the graph
        names = ("params", "lr", "momentum", "dampening", "weight_decay", "nesterov")
        groups = [{name: group[name] for name in names} for group in optimizer.param_groups]
        optimizer = torch.optim.SGD(groups, fused=True)
    for group in optimizer.param_groups:
        group["lr"] = torch.tensor(float(group["lr"]), device=training.device)
        for weight in group["params"] if group["momentum"] else ():
            optimizer.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
    return optimizer


def _capture(step: Callable[[], Pair]) -> tuple[Pair, Callable[[], None]]:
    """Records the step without running it."""
    graph = torch.cuda.CUDAGraph()
    # thread_local: the loader's pinning thread and NCCL's watchdog go on calling CUDA meanwhile.
    stream = torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        results = step()
    return results, graph.replay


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
    if recording.steps <= EAGER_STEPS or not is_full:
        recording.was_interrupted = True
        return compute(inputs, labels)
    if recording.batch is None or recording.results is None:
        batch = recording.batch = inputs.clone(), labels.clone()
        recording.results, recording.replay = _capture(lambda: compute(*batch))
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
    return training in _recordings and _recordings[training].replays > 0


@hookimpl
def perfadvisor_detail(training: Training) -> str:
    recording = _recordings.get(training, _Recording())
    return f"{recording.steps - recording.replays} steps ran without the graph"
