"""Formats the memory figures of `advise`."""

from typing import Any

from perfadvisor.errors import size_of
from perfadvisor.report.blocks import Chart
from perfadvisor.report.charts import series_colour
from perfadvisor.report.terminal import Grid, text
from perfadvisor.results.memory import Memory

_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "data": "loading"}


def _parts(memory: Memory) -> str:
    parts = {
        "weights": memory.weights,
        "gradients": memory.gradients,
        "optimizer state": memory.optimizer,
        "activations": memory.activations,
        "the rest": memory.rest,
    }
    return ", ".join(f"{name} {size_of(size)}" for name, size in parts.items() if size)


def memory_rows(memory: Memory | None) -> list[tuple[str, str]]:
    if memory is None or not (memory.peak_bytes or memory.weights):
        return []
    if not (memory.peak_bytes and memory.seen_peak_bytes):
        return [("Tensors", _parts(memory))]
    when = str(memory.activity)
    if memory.activity == "training" and memory.phase:
        when = (
            "the optimizer's step"
            if memory.phase == "optimizer"
            else _PHASES.get(memory.phase, "a step")
        )
    at = f", at {memory.where}" if memory.where else ""
    peak = f"{size_of(memory.seen_peak_bytes)}, in {when}{at}"
    if memory.peak_bytes > 1.05 * memory.seen_peak_bytes:
        peak = f"about {size_of(memory.peak_bytes)}, since it grows. The most seen was {peak}"
    rows = [("Peak memory", peak), ("At the peak", _parts(memory))]
    if memory.reserved_unused_bytes:
        rows.append(("Reserved", f"{size_of(memory.reserved_unused_bytes)} more, which is unused"))
    if memory.loader_worker_bytes:
        rows.append(("Loader workers", f"{size_of(memory.loader_worker_bytes)} more"))
    return rows


def memory_lines(memory: Memory | None, max_rows: int) -> Grid:
    grid = Grid(["alive at the peak"], ["kind", "tensors", "largest", "size"])
    for line in memory.lines[:max_rows] if memory else ():
        name = text(line.where or "no known line")
        grid.add(name, line.kind, f"{line.count:,}", line.largest, size_of(line.bytes))
    return grid


def memory_chart(memory: Memory | None) -> Chart | None:
    """Plot the bytes of tensors through one step, with a colour for each phase."""
    points = memory.step_curve if memory else []

    def draw(axes: Any) -> None:
        edges, sizes = range(len(points) + 1), [size / 2**20 for _, size in points]
        for phase in dict.fromkeys(phase for phase, _ in points):
            own = [
                size if name == phase else 0 for (name, _), size in zip(points, sizes, strict=True)
            ]
            axes.stairs(own, edges, fill=True, color=series_colour(phase), label=phase)
        axes.set(xlabel="the step's allocations, in order", ylabel="tensors, MiB", xticks=[])
        axes.grid(axis="y")

    return Chart("The memory of tensors through one step", draw, 3.0) if points else None
