"""Computes one rank's figures from its timeline, which can then be freed."""

import collections
from dataclasses import dataclass

import numpy as np

from perfadvisor.advisor.collectives import by_collective
from perfadvisor.advisor.names import readable
from perfadvisor.advisor.scaling import UnprofiledSteps, scale_to
from perfadvisor.advisor.spans import NOTHING, Spans
from perfadvisor.advisor.steps import COMPILING, Steps, find_phases, find_steps, launch_times
from perfadvisor.advisor.timeline import Kind, Timeline, median, self_times, spans
from perfadvisor.findings import Activity, Profile
from perfadvisor.results.advice import Bar, Collective, GpuFigures, RankFigures, Spread, Top

#: A longer gap on the GPU is not launch overhead: between launches, the host runs few operators.
LONG_GAP_US = 2000
#: With less than two steps and this few events, one stray event would decide every figure.
FEW_EVENTS = 100
TOP = 8
#: The chart of a step closes gaps that are narrower than this share of the step.
_MIN_DRAWN_GAP = 1 / 600
_TRAINING = (
    r"(?i)(?<!Post)backward|^Optimizer\.step|^optimizer|^iteration"
    r"|[dw]grad|bwd|bn_bw|multi_tensor_apply"
)

_USES_GPU = r"^nccl:|^aten::(cudnn|miopen)_(conv|batch)|^(cuda|hip)LaunchKernel"


@dataclass(eq=False)
class Summary:
    figures: RankFigures
    profile: Profile
    gpu_name: str | None
    profiled_step_ms: float
    #: Whether the trace itself says which rank recorded it.
    has_own_rank: bool
    is_training: bool
    is_too_short: bool
    is_start_up: bool
    skipped_steps: int
    already_on: list[str]
    #: The training ran on an accelerator, but the trace has no device events that we can read.
    lacks_device: bool

    @property
    def can_be_diagnosed(self) -> bool:
        return not (self.is_too_short or self.is_start_up or self.lacks_device)


def _ran_on_an_accelerator(timeline: Timeline) -> bool:
    is_said = timeline.has_other_accelerator or timeline.live.get("is_on_gpu")
    return bool(is_said or timeline.matching(_USES_GPU).any())


def _activities(timeline: Timeline, steps: Steps, phases: dict[str, Spans]) -> list[Activity]:
    """Return the count and time per step of the events, grouped by kind, name and phase."""
    activities = []
    labels = [*phases, "other"]
    step_count = max(1, len(steps.starts))
    for kind in Kind:
        events = timeline.of(kind)
        times, lengths = events["start"], events["length"]
        inside = steps.window.contains(times)
        if kind in (Kind.KERNEL, Kind.COPY, Kind.COMMUNICATION):
            launched = launch_times(timeline, events)
            times = np.where(np.isnan(launched), times, launched)
        elif kind == Kind.OPERATOR:
            lengths = self_times(events)
        phase = np.full(len(events), len(phases))
        for number, phase_spans in enumerate(phases.values()):
            phase[phase_spans.contains(times)] = number
        keys = (events["name"].astype(np.int64) * len(labels) + phase)[inside]
        groups, group_of, counts = np.unique(keys, return_inverse=True, return_counts=True)
        totals = np.bincount(group_of, lengths[inside], len(groups))
        for key, count, total in zip(
            groups.tolist(), counts.tolist(), totals.tolist(), strict=True
        ):
            name, label = timeline.names[key // len(labels)], labels[key % len(labels)]
            calls, ms = count / step_count, total / 1000 / step_count
            activities.append(Activity(kind.name.lower(), name, label, calls, ms))  # type: ignore[arg-type]
    return activities


def _top(activities: list[Activity], step_ms: float) -> list[Top]:
    """Return the longest activities. A name shows its namespace only if it would be ambiguous."""
    merged: dict[str, Top] = {}
    names = {raw: (readable(raw), readable(raw, True)) for raw in {a.name for a in activities}}
    short_name_counts = collections.Counter(short for short, _ in set(names.values()))
    for activity in activities:
        short, qualified = names[activity.name]
        name = qualified if short_name_counts[short] > 1 else short
        top = merged.setdefault(name, Top.model_construct(name=name, count=0, ms=0, percent=0))
        top.count, top.ms = top.count + activity.count, top.ms + activity.ms
        top.percent = 100 * top.ms / (step_ms or 1)
    return sorted(merged.values(), key=lambda top: -top.ms)[:TOP]


def _gpu_figures(timeline: Timeline, lanes: dict[str, Spans]) -> GpuFigures | None:
    """Return the GPU's figures for the whole trace, as Holistic Trace Analysis defines them."""
    compute, copies, communication = lanes["compute"], lanes["copies"], lanes["communication"]
    busy = compute | copies | communication
    if not len(timeline.on_device()) or not busy.length:
        return None
    span = float(busy.ends[-1] - busy.starts[0])
    kernels = timeline.of(Kind.KERNEL, Kind.COMMUNICATION)
    return GpuFigures(
        idle_percent=100 * (1 - busy.length / span),
        compute_percent=100 * compute.length / span,
        copy_percent=100 * copies.length / span,
        communication_percent=100 * communication.length / span,
        overlap_percent=100 * (communication & compute).length / communication.length
        if communication.length
        else None,
        kernels=len(kernels),
        kernel_ms=float(kernels["length"].sum()) / 1000,
        exposed_communication_ms=(communication - compute).length / 1000,
    )


def _lanes(timeline: Timeline, phases: dict[str, Spans]) -> dict[str, Spans]:
    """Return when compute, copies and communication ran: on the GPU if any, else on the host."""
    if len(timeline.on_device()):
        kinds = {"compute": Kind.KERNEL, "copies": Kind.COPY, "communication": Kind.COMMUNICATION}
        return {lane: spans(timeline.of(kind)) for lane, kind in kinds.items()}
    loading = phases.get("data", NOTHING)
    compute = spans(timeline.on_host(r"^aten::|Call CompiledFxGraph")) - loading
    communication = spans(timeline.on_host(r"^(gloo|mpi|ucc):")) - loading
    return {"compute": compute, "copies": NOTHING, "communication": communication}


def _one_step(steps: Steps, phases: dict[str, Spans], lanes: dict[str, Spans]) -> list[Bar]:
    """Return the bars that draw the step of median length."""
    if not len(steps.starts):
        return []
    index = np.argsort(steps.ends - steps.starts)[len(steps.starts) // 2]
    step = Spans(steps.starts[[index]], steps.ends[[index]])
    start, slack = step.starts[0], _MIN_DRAWN_GAP * step.length
    rows = [("phases", name, active) for name, active in phases.items()]
    bars = []
    for lane, name, active in [*rows, *((name, name, active) for name, active in lanes.items())]:
        part = active & step
        joined = Spans.covering(part.starts, part.ends + slack)
        inside = np.searchsorted(joined.starts, part.starts, "right") - 1
        busy = np.bincount(inside, part.ends - part.starts, len(joined.starts))
        for begin, end, us in zip(joined.starts, joined.ends - slack, busy, strict=True):
            times = {"start_ms": (begin - start) / 1000, "end_ms": (end - start) / 1000}
            share = min(1.0, us / (end - begin)) if end > begin else 1.0
            bars.append(Bar(lane=lane, name=name, busy_share=share, **times))
    return bars


def _profile(
    timeline: Timeline, steps: Steps, phases: dict[str, Spans], lanes: dict[str, Spans]
) -> Profile:
    window, on_gpu = steps.window, bool(len(timeline.on_device()))

    def ms(part: Spans) -> float:
        return (part & window).length / 1000 / max(1, len(steps.starts))

    compute, copies, communication = lanes["compute"], lanes["copies"], lanes["communication"]
    idle, loading = window - (compute | copies | communication), phases.get("data", NOTHING)
    gaps = idle - loading if on_gpu else NOTHING
    is_long = gaps.ends - gaps.starts > LONG_GAP_US
    kernels = timeline.of(Kind.KERNEL)
    kernels = kernels[window.contains(kernels["start"])]
    lags = kernels["start"] - launch_times(timeline, kernels)
    lags = lags[~np.isnan(lags)]
    phases_ms = {name: ms(part) for name, part in phases.items()}
    return Profile(
        device="cuda" if on_gpu else "cpu",
        step_ms=ms(window),
        rank=timeline.rank or 0,
        phases_ms={**phases_ms, "other": max(0.0, ms(window) - sum(phases_ms.values()))},
        idle_in_phase_ms={name: ms(part & idle) for name, part in phases.items() if on_gpu},
        compute_ms=ms(compute),
        loader_wait_ms=ms(loading & idle),
        copy_wait_ms=ms(
            spans(timeline.of(Kind.COPY, named="HtoD|DtoH")) - (compute | communication)
        ),
        communication_wait_ms=ms(communication - compute),
        launch_lag_us=median(lags) if len(lags) else None,
        short_gaps_ms=ms(Spans(gaps.starts[~is_long], gaps.ends[~is_long])),
        long_gaps_ms=ms(Spans(gaps.starts[is_long], gaps.ends[is_long])),
        compile_ms=ms(spans(timeline.on_host(COMPILING))),
        activities=_activities(timeline, steps, phases),
        world_size=timeline.world_size or 1,
        live=timeline.live,
        collectives={
            name: (ms(part), ms(part - compute))
            for name, part in by_collective(timeline).items()
            if ms(part)
        },
    )


def summarise(timeline: Timeline, unprofiled: UnprofiledSteps | None = None) -> Summary:
    """Return one rank's figures, scaled to the `unprofiled` steps if those are given."""
    steps = find_steps(timeline)
    phases = find_phases(timeline, steps)
    lanes = _lanes(timeline, phases)
    profile = _profile(timeline, steps, phases, lanes)
    lengths, profiled_ms = (steps.ends - steps.starts) / 1000, profile.step_ms
    if unprofiled and profiled_ms:
        waiting = profile.communication_wait_ms
        scale_to(unprofiled, profile)
        factor = profile.communication_wait_ms / waiting if waiting else 1.0
        profile.collectives = {
            name: (total + (factor - 1) * exposed, factor * exposed)
            for name, (total, exposed) in profile.collectives.items()
        }
    work = [
        activity for activity in profile.activities if activity.kind in ("kernel", "communication")
    ]
    device_ms: dict[str, float] = collections.defaultdict(float)
    for activity in work:
        device_ms[activity.phase] += activity.ms
    operators = profile.find("operator", r"^(?!ProfilerStep|enumerate\(|Optimizer\.)")
    figures = RankFigures(
        rank=profile.rank,
        source=timeline.source,
        steps=steps.marked,
        step_ms=Spread.of(unprofiled.steps_ms if unprofiled else lengths.tolist()),
        traced_ms=steps.window.length / 1000,
        phases_ms=profile.phases_ms,
        gpu_phases_ms=device_ms,
        gpu=_gpu_figures(timeline, lanes),
        compute_ms=profile.compute_ms,
        waiting_ms=profile.communication_wait_ms,
        loader_wait_percent=100 * profile.loader_wait_ms / (profile.step_ms or 1)
        if profile.phases_ms.get("data")
        else None,
        launch_lag_us=profile.launch_lag_us,
        top_kernels=_top(work, profile.step_ms),
        top_operators=_top(operators, profile.step_ms),
        one_step=_one_step(steps, phases, lanes),
        collectives=[
            Collective(name=name, ms=total, exposed_ms=exposed)
            for name, (total, exposed) in profile.collectives.items()
        ],
    )
    events = len(timeline.on_device()) or len(timeline.events)
    return Summary(
        figures,
        profile,
        timeline.gpu,
        profiled_ms,
        has_own_rank=timeline.rank is not None,
        is_training=bool(timeline.matching(_TRAINING).any()),
        is_too_short=not profile.step_ms or (len(lengths) < 2 and events < FEW_EVENTS),
        is_start_up=steps.is_start_up,
        skipped_steps=steps.skipped,
        already_on=timeline.optimizations(),
        lacks_device=profile.device == "cpu" and _ran_on_an_accelerator(timeline),
    )
