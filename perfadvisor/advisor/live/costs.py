"""Charges a trace's time to the source lines that ran, and backward work to its forward line."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from perfadvisor.advisor.kineto import read_kineto
from perfadvisor.advisor.live.stacks import Stacks
from perfadvisor.advisor.names import readable
from perfadvisor.advisor.scaling import OPERATOR_EVENTS, discounted
from perfadvisor.advisor.spans import Spans, Times
from perfadvisor.advisor.steps import find_phases, find_steps, launch_times
from perfadvisor.advisor.timeline import Events, Kind, Timeline, ends, self_times, spans
from perfadvisor.findings import Cost, Profile, Where
from perfadvisor.measure.between_steps import Locate
from perfadvisor.worker.profiling.messages import CLOCK_RANGE, Lines, LoaderLines

Numbers = NDArray[np.intp]
#: The two clocks may differ by this much, so an operator's line is looked up just after its start.
_SLACK_US = 3
#: Takes the place of an operator's name for time spent in Python itself.
_NO_OPERATOR = -1


@dataclass
class ByLine:
    costs: list[Cost]
    loading: list[Cost]
    runs: dict[Where, float]
    #: The most bytes that a forward pass adds.
    activations: int | None
    #: The bytes that checkpointed regions allocate in a step.
    checkpointed: int


def _to_trace_clock(times: Times, lines: Lines, timeline: Timeline) -> Times:
    """Convert the line tracer's times to the trace's clock.

    Both clocks were read inside each mark. The shortest mark in each half gives the offset.
    """
    marks, readings = timeline.on_host(f"^{CLOCK_RANGE}$"), 1e6 * np.array(lines.clock_times)
    offsets = marks["start"] + marks["length"] / 2 - readings
    halves = np.array_split(np.arange(len(marks)), 2)
    shortest = [half[marks["length"][half].argmin()] for half in halves]
    return np.asarray(1e6 * times + np.interp(1e6 * times, readings[shortest], offsets[shortest]))


class _TraceWithLines:
    """A trace, together with the node of the call tree that was running at each time."""

    def __init__(self, lines: Lines) -> None:
        self.timeline = timeline = read_kineto(Path(lines.trace_file), False, for_lines=True)
        times, nodes = np.fromfile(lines.visits_file).reshape(-1, 2).T
        self._times = _to_trace_clock(times, lines, timeline)
        self._nodes = nodes.astype(np.intp)
        steps = find_steps(timeline)
        # The line tracer's buffer may have filled up before the last steps.
        is_used = steps.ends <= self._times[-1] + 1000
        # Drop the longest step, or a stall of the machine would be blamed on some line.
        if is_used.sum() > 3:
            is_used[np.argmax((steps.ends - steps.starts) * is_used)] = False
        self.steps = int(is_used.sum())
        self.window = Spans.covering(steps.starts[is_used], steps.ends[is_used])
        self.phases = find_phases(timeline, steps)
        self.labels = [*self.phases, "other", "autograd"]
        operators = timeline.of(Kind.OPERATOR)
        self._backwards = timeline.of(Kind.OPERATOR, named="^autograd::engine::evaluate_function")
        is_backward = spans(self._backwards).contains(operators["start"])
        self.operators = operators[(operators["thread"] == steps.thread) | is_backward]
        # An operator that creates no autograd node shares the next one's sequence number. So the
        # last operator with a number is the one that created the node.
        forward = operators[(operators["correlation"] > 0) & ~is_backward]
        node_by_sequence = dict(
            zip(forward["correlation"].tolist(), self.running(forward), strict=True)
        )
        self._forward_nodes = np.array(
            [node_by_sequence.get(n, -1) for n in self._backwards["correlation"].tolist()]
        )

    def node_at(self, times: Times) -> Numbers:
        return self._nodes.take(np.searchsorted(self._times, times, "right") - 1, mode="clip")

    def running(self, events: Events) -> Numbers:
        return self.node_at(events["start"] + np.minimum(events["length"] / 2, _SLACK_US))

    def phase_at(self, times: Times) -> Numbers:
        """Return indices into `labels`. Backward work is "autograd" until `charged` links it."""
        phases = np.full(len(times), self.labels.index("other"))
        for number, (name, phase_spans) in enumerate(self.phases.items()):
            phases[phase_spans.contains(times)] = (
                len(self.labels) - 1 if name == "backward" else number
            )
        return phases

    def charged(self, times: Times, nodes: Numbers) -> tuple[Numbers, Numbers]:
        """Return the nodes and phases to charge for work begun at `times`, while `nodes` ran."""
        phases, backwards = self.phase_at(times), self._backwards
        if not len(backwards) or "backward" not in self.phases:
            return nodes, phases
        inside = (np.searchsorted(backwards["start"], times, "right") - 1).clip(min=0)
        is_inside = (times >= backwards["start"][inside]) & (times < ends(backwards)[inside])
        has_forward = is_inside & (self._forward_nodes[inside] >= 0)
        phases[has_forward] = self.labels.index("backward")
        # A checkpointed block, or a backward written in Python, has lines of its own.
        has_no_own_line = nodes == self.running(backwards)[inside]
        return np.where(has_forward & has_no_own_line, self._forward_nodes[inside], nodes), phases

    def pieces(self) -> tuple[Times, Times]:
        """Cut the steps wherever the node or phase changes, and return the starts and lengths."""
        edges = [edge for s in (*self.phases.values(), self.window) for edge in (s.starts, s.ends)]
        cuts = np.unique(np.concatenate([self._times, *edges]))
        inside = self.window.contains(cuts[:-1])
        return cuts[:-1][inside], np.diff(cuts)[inside]

    def share_of_visits(self, count: int) -> Times:
        """Return, for each node, the share of its visits that fell inside the steps."""
        inside = np.bincount(self._nodes, self.window.contains(self._times), count)
        return np.asarray(inside / np.bincount(self._nodes, minlength=count).clip(min=1))


def _sums(keys: Sequence[Numbers], values: Times) -> dict[tuple[int, ...], tuple[float, int]]:
    """Group `values` by the columns in `keys`, and return each group's sum and count."""
    if not len(values):
        return {}
    rows, row_of, counts = np.unique(
        np.array(keys).T, return_inverse=True, return_counts=True, axis=0
    )
    totals = np.bincount(row_of.ravel(), values, len(rows))
    return dict(
        zip(
            map(tuple, rows.tolist()),
            zip(totals.tolist(), counts.tolist(), strict=True),
            strict=True,
        )
    )


def _rows(joined: _TraceWithLines, events: Times) -> dict[tuple[int, ...], list[float]]:
    """Map each (node, phase, name) to its host µs, device µs, calls and tracer events."""
    rows: dict[tuple[int, ...], list[float]] = collections.defaultdict(lambda: [0.0] * 4)
    inside = joined.window.contains(joined.operators["start"])
    operators, self_us = joined.operators[inside], self_times(joined.operators)[inside]
    running, began = joined.running(operators), operators["start"]
    for key, (us, calls) in _sums(
        [*joined.charged(began, running), operators["name"]], self_us
    ).items():
        rows[key] = [us, 0.0, calls, calls * OPERATOR_EVENTS / 2]
    in_operators = _sums([running, joined.phase_at(began)], self_us)
    starts, lengths = joined.pieces()
    nodes = joined.node_at(starts)
    us_by_node = np.bincount(nodes, lengths, len(events))
    for (node, phase), (us, _) in _sums([nodes, joined.phase_at(starts)], lengths).items():
        spent, calls = in_operators.get((node, phase), (0.0, 0))
        traced = events[node] * us / us_by_node[node] + calls * OPERATOR_EVENTS / 2
        rows[node, phase, _NO_OPERATOR] = [max(0.0, us - spent), 0.0, 0.0, traced]
    work = joined.timeline.of(Kind.KERNEL, Kind.COPY)
    launched = launch_times(joined.timeline, work)
    inside = ~np.isnan(launched) & joined.window.contains(work["start"])
    work, launched = work[inside], launched[inside]
    keys = [*joined.charged(launched, joined.node_at(launched)), work["name"]]
    for key, (us, calls) in _sums(keys, work["length"]).items():
        rows[key] = [0.0, us, calls, 0.0]
    return {key: row for key, row in rows.items() if key[0]}


def _memory(joined: _TraceWithLines, stacks: Stacks, on_gpu: bool) -> tuple[int | None, int]:
    """Return the bytes for `ByLine.activations` and `ByLine.checkpointed`."""
    allocations = [
        (time, size) for time, size, is_on_gpu in joined.timeline.allocations if is_on_gpu == on_gpu
    ]
    backward = joined.phases.get("backward")
    if not allocations or backward is None:
        return None, 0
    times, sizes = np.array(allocations, float).T
    held, peak = np.r_[0, np.cumsum(sizes)], 0.0
    # Measure from the lowest point since the last backward pass, when the old gradients are freed.
    starts, finishes = np.searchsorted(times, [np.r_[0, backward.ends[:-1]], backward.starts])
    for first, last in zip(starts.tolist(), finishes.tolist(), strict=True):
        peak = max(peak, held[last] - held[first : last + 1].min())
    is_new = (sizes > 0) & ~backward.contains(times) & joined.window.contains(times)
    nodes = joined.node_at(times[is_new]).tolist()
    checkpointed = sum(
        n for n, node in zip(sizes[is_new], nodes, strict=True) if stacks.is_checkpointed(node)
    )
    return int(peak), int(checkpointed / joined.steps)


def charge_to_lines(lines: Lines, profile: Profile, locate: Locate) -> ByLine | None:
    """Return the cost of each line, scaled so that every phase takes as long as in `profile`."""
    joined, stacks = _TraceWithLines(lines), Stacks(lines.nodes, locate)
    share = joined.share_of_visits(len(lines.nodes))
    if not joined.steps or not (rows := _rows(joined, share * [n.events for n in lines.nodes])):
        return None
    stacks.leave_out_common((key[0], row[0]) for key, row in rows.items())
    host, device, calls, events = np.array(list(rows.values())).T / joined.steps
    host, device = host / 1000, device / 1000
    phases = np.array(
        [joined.labels[phase].replace("autograd", "backward") for _, phase, _ in rows]
    )
    idle = dict(profile.idle_in_phase_ms)
    gaps = profile.short_gaps_ms + profile.long_gaps_ms + profile.loader_wait_ms
    idle["other"] = max(0.0, gaps - sum(idle.values()))
    added = np.zeros(len(rows))
    for phase in set(phases.tolist()):
        in_phase, total = phases == phase, profile.phases_ms.get(phase, 0.0)
        host[in_phase] = discounted(host[in_phase], events[in_phase], total)
        factor = idle.get(phase, 0.0) / (total or 1) if profile.device == "cuda" else 1
        added[in_phase] = device[in_phase] + factor * host[in_phase]
    costs, loading = [], []
    figures = np.array([calls, host, device, added]).T.tolist()
    for (node, phase, name), row in zip(rows, figures, strict=True):
        operator = "" if name == _NO_OPERATOR else readable(joined.timeline.names[name])
        numbers = dict(zip(("calls", "host_ms", "device_ms", "ms"), row, strict=True))
        cost = Cost(phase=joined.labels[phase], operator=operator, **numbers, **stacks.fields(node))
        costs.append(cost)
        if cost.phase == "data":
            loading.append(replace(cost, operator=stacks.loading_step(node), ms=cost.host_ms))
    runs: dict[Where, float] = collections.defaultdict(float)
    for tree_node, inside in zip(lines.nodes, share.tolist(), strict=True):
        if tree_node.frame:
            runs[locate(tree_node.frame)] += tree_node.runs * inside / joined.steps
    memory = _memory(joined, stacks, profile.device == "cuda")
    return ByLine(costs, loading, dict(runs), *memory)


def loading_in_workers(workers: Sequence[LoaderLines], locate: Locate) -> list[Cost]:
    """Return what each line costs in the loader's workers, per batch."""
    costs, batches = [], sum(worker.batches for worker in workers)
    for worker in workers:
        stacks = Stacks(worker.nodes, locate)
        ms, events = np.array([(1000 * node.seconds, node.events) for node in worker.nodes]).T
        untraced_ms = 1000 * (worker.plain_seconds or 0) * worker.batches
        ms = discounted(ms, events, min(untraced_ms or ms.sum(), ms.sum())) / batches
        for node, node_ms in enumerate(ms.tolist()):
            numbers = {"calls": 0.0, "host_ms": node_ms, "device_ms": 0.0, "ms": node_ms}
            loading_step = stacks.loading_step(node)
            costs.append(
                Cost(phase="data", operator=loading_step, **numbers, **stacks.fields(node))
            )
    return costs
