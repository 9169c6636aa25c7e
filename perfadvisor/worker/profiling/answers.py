"""Serves the requests of `advise`. As in the agent, each `yield` lets one step run."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from perfadvisor.protocol import Site
from perfadvisor.worker import tensors
from perfadvisor.worker.devices import device_of
from perfadvisor.worker.phases import Phases
from perfadvisor.worker.process import is_user_file, local_ranks
from perfadvisor.worker.profiling import messages
from perfadvisor.worker.profiling.inspection import inspect_step
from perfadvisor.worker.profiling.lines import LineTracer, is_followed
from perfadvisor.worker.profiling.messages import Facts, Lines, Watched
from perfadvisor.worker.profiling.watching import Watcher
from perfadvisor.worker.torch_compat import (
    graph_breaks,
    record_operators,
    stored_values,
)
from perfadvisor.worker.tracing import Tracer

_CLOCK_READINGS = 3


def watch(phases: Phases, request: messages.Watch, folder: Path) -> Generator[None, None, Watched]:
    watcher = Watcher(
        phases, None if phases.stack.training.rank else folder / messages.OVERDUE_FILE
    )
    phases.ends_epoch = request.ends_epoch
    try:
        for _ in range(request.steps):
            yield
            watcher.lap()
    except GeneratorExit:  # the script has ended, and the sampler must not outlive its frames
        watcher.stop()
        raise
    return watcher.stop()


def _read_clocks() -> Iterator[float]:
    for _ in range(_CLOCK_READINGS):
        with torch.profiler.record_function(messages.CLOCK_RANGE):
            now = time.perf_counter()
        yield now


def _module_names(models: list[torch.nn.Module]) -> dict[int, str]:
    """Return the modules' names by id. Repeated blocks share a name, so that their times add up."""
    return {
        id(module): re.sub(r"(?<![^.])\d+(?=\.)", "*", name)
        for model in models
        for name, module in model.named_modules(
            prefix=type(model).__name__ if len(models) > 1 else ""
        )
    }


@contextlib.contextmanager
def following_lines(phases: Phases, into: str, own_folder: Path) -> Iterator[Lines]:
    """Trace lines and operators. The yielded `Lines` is complete only after the context exits."""
    training, loader_flag = phases.stack.training, own_folder / messages.LOADER_WANTED_FILE
    line_tracer = LineTracer(_module_names(training.models), lambda: phases.clock.phase == "data")
    tracer = Tracer(phases, into, for_lines=True)
    visits = tracer.file.with_suffix(".visits")
    lines = Lines(line_tracer.nodes, str(tracer.file), str(visits), [])
    loader_flag.touch()
    with tracer.record(), phases.ranges.around_steps("PROFILE"):
        lines.clock_times += _read_clocks()
        with line_tracer.following():
            yield lines
        record_operators(True)  # a final validation may have turned this off
        lines.clock_times += _read_clocks()
    loader_flag.unlink(missing_ok=True)
    visits.write_bytes(line_tracer.visits.tobytes())


def _bytes(values: Iterable[Any]) -> int:
    held = (stored_values(tensor) for tensor in values if isinstance(tensor, torch.Tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in held)


def facts(phases: Phases) -> Facts:
    training, breaks = phases.stack.training, {}
    weights = [weight for _, weight in tensors.weights(training)]
    states = (state for optimizer in training.optimizers for state in optimizer.state.values())
    for reason, stack in graph_breaks():
        lines = [frame for frame in stack if is_followed(frame.filename)]
        user_lines = [frame for frame in lines if is_user_file(frame.filename)]
        # A compiled `optimizer.step` breaks its graph at the probe, which is not the script's
        # fault.
        is_ours = any("/perfadvisor/worker/" in text for text in (reason, *map(str, stack)))
        if lines and not is_ours:
            frame = (user_lines or lines)[-1]
            breaks[frame.filename, frame.lineno or 0] = reason.strip().partition("\n")[0]
    return Facts(
        weights=_bytes([*weights, *(buffer for _, buffer in tensors.buffers(training))]),
        gradients=_bytes(weight for weight in weights if weight.requires_grad),
        optimizer_state=_bytes(
            value for state in states if isinstance(state, dict) for value in state.values()
        ),
        free_memory=device_of(training.device).free_bytes(local_ranks(training.ranks)),
        data_parallel=phases.data_parallel,
        graph_breaks=[(Site(*place), reason) for place, reason in breaks.items()],
    )


def answer(phases: Phases, request: Any, folder: Path) -> Generator[None, None, object]:
    if isinstance(request, messages.Watch):
        return (yield from watch(phases, request, folder))
    if isinstance(request, messages.Inspect):
        training = phases.stack.training
        return (yield from inspect_step(training, _module_names(training.models)))
    if isinstance(request, messages.FollowLines):
        with following_lines(phases, request.folder, folder) as lines:
            for _ in range(request.steps):
                yield
        return lines
    return facts(phases)
