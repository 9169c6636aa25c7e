"""Joins a trace to the lines that ran meanwhile, and charges backward work to its forward line."""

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
#: The two clocks may be this far apart, so an operator is looked up a little after its start.
_SLACK_US = 3
_PYTHON = -1


@dataclass
class ByLine:
    costs: list[Cost]
    loading: list[Cost]
    runs: dict[Where, float]
    #: Bytes: the most that a forward pass adds, and all that checkpointed regions allocate.
    activations: int | None
    checkpointed: int


def _on_the_traces_clock(times: Times, lines: Lines, timeline: Timeline) -> Times:
    marks, readings = timeline.on_host(f"^{CLOCK_RANGE}$"), 1e6 * np.array(lines.clock_times)
    offsets = marks["start"] + marks["length"] / 2 - readings
    halves = np.array_split(np.arange(len(marks)), 2)
    surest = [half[marks["length"][half].argmin()] for half in halves]
    return np.asarray(1e6 * times + np.interp(1e6 * times, readings[surest], offsets[surest]))


class _Joined:
    def __init__(self, lines: Lines) -> None:
        self.timeline = timeline = read_kineto(Path(lines.trace_file), False, for_lines=True)
        times, nodes = np.fromfile(lines.visits_file).reshape(-1, 2).T
        self._times = _on_the_traces_clock(times, lines, timeline)
        self._nodes = nodes.astype(np.intp)
        steps = find_steps(timeline)
        whole = steps.ends <= self._times[-1] + 1000  # the tracer may have had no more room
        if whole.sum() > 3:  # a stall of the machine would be blamed on some line
            whole[np.argmax((steps.ends - steps.starts) * whole)] = False
        self.steps = int(whole.sum())
        self.window = Spans.covering(steps.starts[whole], steps.ends[whole])
        self.phases = find_phases(timeline, steps)
        self.labels = [*self.phases, "other", "autograd"]
        operators = timeline.of(Kind.OPERATOR)
        self._backwards = timeline.of(Kind.OPERATOR, named="^autograd::engine::evaluate_function")
        is_backward = spans(self._backwards).contains(operators["start"])
        self.operators = operators[(operators["thread"] == steps.thread) | is_backward]
        # Operators that make no node have the next one's number too, so the last is the maker.
        forward = operators[(operators["correlation"] > 0) & ~is_backward]
        makers = dict(zip(forward["correlation"].tolist(), self.running(forward), strict=True))
        self._makers = np.array(
            [makers.get(n, -1) for n in self._backwards["correlation"].tolist()]
        )

    def node_at(self, times: Times) -> Numbers:
        return self._nodes.take(np.searchsorted(self._times, times, "right") - 1, mode="clip")

    def running(self, events: Events) -> Numbers:
        return self.node_at(events["start"] + np.minimum(events["length"] / 2, _SLACK_US))

    def phase_at(self, times: Times) -> Numbers:
        found = np.full(len(times), self.labels.index("other"))
        for number, (name, own) in enumerate(self.phases.items()):
            found[own.contains(times)] = len(self.labels) - 1 if name == "backward" else number
        return found

    def charged(self, times: Times, nodes: Numbers) -> tuple[Numbers, Numbers]:
        """The node and the phase of the work begun at `times`, while `nodes` ran."""
        phases, backwards = self.phase_at(times), self._backwards
        if not len(backwards) or "backward" not in self.phases:
            return nodes, phases
        inside = (np.searchsorted(backwards["start"], times, "right") - 1).clip(min=0)
        is_inside = (times >= backwards["start"][inside]) & (times < ends(backwards)[inside])
        has_maker = is_inside & (self._makers[inside] >= 0)
        phases[has_maker] = self.labels.index("backward")
        # A checkpointed block, or a backward written in Python, has lines of its own.
        is_torchs = nodes == self.running(backwards)[inside]
        return np.where(has_maker & is_torchs, self._makers[inside], nodes), phases

    def pieces(self) -> tuple[Times, Times]:
        """The starts and lengths of the stretches that are in one step, node and phase."""
        edges = [edge for s in (*self.phases.values(), self.window) for edge in (s.starts, s.ends)]
        cuts = np.unique(np.concatenate([self._times, *edges]))
        inside = self.window.contains(cuts[:-1])
        return cuts[:-1][inside], np.diff(cuts)[inside]

    def share_of_visits(self, count: int) -> Times:
        """For each node, how much of it was inside the steps."""
        inside = np.bincount(self._nodes, self.window.contains(self._times), count)
        return np.asarray(inside / np.bincount(self._nodes, minlength=count).clip(min=1))


def _sums(keys: Sequence[Numbers], values: Times) -> dict[tuple[int, ...], tuple[float, int]]:
    if not len(values):
        return {}
    rows, row_of, counts = np.unique(np.array(keys).T, False, True, True, axis=0)
    totals = np.bincount(row_of.ravel(), values, len(rows))
    return dict(
        zip(
            map(tuple, rows.tolist()),
            zip(totals.tolist(), counts.tolist(), strict=True),
            strict=True,
        )
    )


def _rows(joined: _Joined, events: Times) -> dict[tuple[int, ...], list[float]]:
    """By node, phase and name: the host's µs, the device's, the calls, and the tracing events."""
    rows: dict[tuple[int, ...], list[float]] = collections.defaultdict(lambda: [0.0] * 4)
    inside = joined.window.contains(joined.operators["start"])
    operators, own = joined.operators[inside], self_times(joined.operators)[inside]
    running, began = joined.running(operators), operators["start"]
    for key, (us, calls) in _sums(
        [*joined.charged(began, running), operators["name"]], own
    ).items():
        rows[key] = [us, 0.0, calls, calls * OPERATOR_EVENTS / 2]
    in_operators = _sums([running, joined.phase_at(began)], own)
    starts, lengths = joined.pieces()
    nodes = joined.node_at(starts)
    of_node = np.bincount(nodes, lengths, len(events))
    for (node, phase), (us, _) in _sums([nodes, joined.phase_at(starts)], lengths).items():
        spent, calls = in_operators.get((node, phase), (0.0, 0))
        traced = events[node] * us / of_node[node] + calls * OPERATOR_EVENTS / 2
        rows[node, phase, _PYTHON] = [max(0.0, us - spent), 0.0, 0.0, traced]
    work = joined.timeline.of(Kind.KERNEL, Kind.COPY)
    launched = launch_times(joined.timeline, work)
    inside = ~np.isnan(launched) & joined.window.contains(work["start"])
    work, launched = work[inside], launched[inside]
    keys = [*joined.charged(launched, joined.node_at(launched)), work["name"]]
    for key, (us, calls) in _sums(keys, work["length"]).items():
        rows[key] = [0.0, us, calls, 0.0]
    return {key: row for key, row in rows.items() if key[0]}


def _memory(joined: _Joined, stacks: Stacks, on_gpu: bool) -> tuple[int | None, int]:
    own = [(time, size) for time, size, is_gpus in joined.timeline.allocations if is_gpus == on_gpu]
    backward = joined.phases.get("backward")
    if not own or backward is None:
        return None, 0
    times, sizes = np.array(own, float).T
    held, most = np.r_[0, np.cumsum(sizes)], 0.0
    # From the lowest point since the last backward pass, as that has freed the old gradients.
    starts, finishes = np.searchsorted(times, [np.r_[0, backward.ends[:-1]], backward.starts])
    for first, last in zip(starts.tolist(), finishes.tolist(), strict=True):
        most = max(most, held[last] - held[first : last + 1].min())
    is_new = (sizes > 0) & ~backward.contains(times) & joined.window.contains(times)
    nodes = joined.node_at(times[is_new]).tolist()
    inside = sum(
        n for n, node in zip(sizes[is_new], nodes, strict=True) if stacks.is_checkpointed(node)
    )
    return int(most), int(inside / joined.steps)


def charge_to_lines(lines: Lines, profile: Profile, locate: Locate) -> ByLine | None:
    """Each phase's time is scaled to what `profile` has."""
    joined, stacks = _Joined(lines), Stacks(lines.nodes, locate)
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
    idle["other"], added = max(0.0, gaps - sum(idle.values())), np.zeros(len(rows))
    for phase in set(phases.tolist()):
        own, total = phases == phase, profile.phases_ms.get(phase, 0.0)
        host[own] = discounted(host[own], events[own], total)
        factor = idle.get(phase, 0.0) / (total or 1) if profile.device == "cuda" else 1
        added[own] = device[own] + factor * host[own]
    costs, loading = [], []
    figures = np.array([calls, host, device, added]).T.tolist()
    for (node, phase, name), row in zip(rows, figures, strict=True):
        operator = "" if name == _PYTHON else readable(joined.timeline.names[name])
        numbers = dict(zip(("calls", "host_ms", "device_ms", "ms"), row, strict=True))
        cost = Cost(phase=joined.labels[phase], operator=operator, **numbers, **stacks.fields(node))
        costs.append(cost)
        if cost.phase == "data":
            loading.append(replace(cost, operator=stacks.loading_step(node), ms=cost.host_ms))
    runs: dict[Where, float] = collections.defaultdict(float)
    for each, inside in zip(lines.nodes, share.tolist(), strict=True):
        if each.frame:
            runs[locate(each.frame)] += each.runs * inside / joined.steps
    memory = _memory(joined, stacks, profile.device == "cuda")
    return ByLine(costs, loading, dict(runs), *memory)


def loading_in_workers(workers: Sequence[LoaderLines], locate: Locate) -> list[Cost]:
    """For one batch."""
    costs, batches = [], sum(worker.batches for worker in workers)
    for worker in workers:
        stacks = Stacks(worker.nodes, locate)
        ms, events = np.array([(1000 * node.seconds, node.events) for node in worker.nodes]).T
        plain = 1000 * (worker.plain_seconds or 0) * worker.batches
        ms = discounted(ms, events, min(plain or ms.sum(), ms.sum())) / batches
        for node, own in enumerate(ms.tolist()):
            numbers = {"calls": 0.0, "host_ms": own, "device_ms": 0.0, "ms": own}
            what = stacks.loading_step(node)
            costs.append(Cost(phase="data", operator=what, **numbers, **stacks.fields(node)))
    return costs
