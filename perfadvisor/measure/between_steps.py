"""Watches a training for the work between its steps: validation, saving, rollouts and logging."""

import collections
import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from perfadvisor.findings import Outside, Where
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import EPOCH_START, FIRST_BATCH, Lap, decode
from perfadvisor.results.places import place
from perfadvisor.results.time_split import TimeSplit
from perfadvisor.worker.profiling.messages import OVERDUE_FILE, Frame, Sample, Watch, Watched

#: Enough to meet twice what comes every 500 steps.
MOST_STEPS = 1050
#: A script that ends takes its last stretch with it.
STRETCH_SECONDS = 0.5
#: The share of the time that is kept for an epoch's end, if the steps will not come to one.
EPOCH_END_SHARE = 0.35
#: A pause stands out from the usual time between phases by this much, and by this share of a step.
LEAST_PAUSE_SECONDS, LEAST_PAUSE_SHARE = 0.005, 0.25
#: A shorter pause may be a stall of the machine, and counts only if it keeps a rhythm.
SURE_PAUSE_SECONDS = 0.05
#: Work in eval mode with less of its time in modules and loaders is a rollout, or the like.
VALIDATING_SHARE = 0.35
Locate = Callable[[Frame], Where]


@dataclass
class ObservedRun:
    """What one rank has shown."""

    steps_before: int
    steps_per_epoch: int | None
    stretches: list[Watched] = field(default_factory=list)
    #: The steps that followed an epoch which was cut short.
    after_epoch: Watched | None = None
    has_cut_epoch: bool = False
    overdue: Sample | None = None
    has_ended: bool = False
    #: What followed the last step.
    tail: list[Sample] = field(default_factory=list)

    @property
    def laps(self) -> list[Lap]:
        return [lap for stretch in self.stretches for lap in stretch.laps]

    def usual_other(self) -> tuple[float, float]:
        """The median time between a step's phases, and the time from which that is a pause."""
        laps = self.laps
        usual = statistics.median(lap.phases.get("other", 0.0) for lap in laps)
        step = statistics.median(sum(lap.phases.values()) for lap in laps)
        return usual, usual + max(LEAST_PAUSE_SECONDS, LEAST_PAUSE_SHARE * step, 2 * usual)

    def steps(self) -> list[dict[str, float]]:
        """The seconds in each phase, without the pauses."""
        usual, limit = self.usual_other()
        phases = (lap.phases for lap in self.laps)
        return [
            each | {"other": usual} if each.get("other", 0) > limit else each for each in phases
        ]


def seconds_of(laps: Sequence[Lap]) -> float:
    return sum(sum(lap.phases.values()) + sum(lap.pauses.values()) for lap in laps)


def watch_steps(timed: TimedWorker, steps: int, ends_epoch: bool = False) -> list[Watched]:
    worker = timed.worker
    found = worker.ask(Watch(steps, ends_epoch), timed.timeouts.seconds(worker.stack, steps))
    timed.steps_taken += steps
    worker.steps_taken += steps
    return found


def watch(
    timed: TimedWorker, step_seconds: float, seconds: float, most_steps: int
) -> list[ObservedRun]:
    """Of each rank. It leaves the worker of no more use."""
    worker, epoch, began = timed.worker, timed.status.steps_per_epoch, time.monotonic()
    ranks = [ObservedRun(worker.steps_taken, epoch) for _ in timed.statuses]
    own, worker.deadline = ranks[0], began + seconds + 2 * step_seconds
    can_cut = bool(epoch and timed.status.script and timed.status.script.of_kind("loader"))
    try:
        while (taken := len(laps := own.laps)) < most_steps:
            can_cut &= not any(EPOCH_START in lap.pauses for lap in laps)
            left = began + seconds * (1 - EPOCH_END_SHARE * can_cut) - time.monotonic()
            pace = seconds_of(laps) / taken if taken else step_seconds
            if left < pace and taken:
                break
            # Few at first, since a long pause may yet show that the pace is far slower.
            steps = min(min(left, STRETCH_SECONDS) / pace, most_steps - taken, 8 + taken // 2)
            for rank, stretch in zip(ranks, watch_steps(timed, max(1, int(steps))), strict=True):
                rank.stretches.append(stretch)
        if can_cut and not any(EPOCH_START in lap.pauses for lap in own.laps):
            own.has_cut_epoch = True
            # A loader's wrapper may be a batch ahead.
            own.after_epoch = watch_steps(timed, 3, ends_epoch=True)[0]
    except OutOfTime:
        with contextlib.suppress(OSError, ValueError):
            own.overdue = decode((worker.processes.folder / OVERDUE_FILE).read_bytes(), Sample)
    except WorkerFailed as failure:
        own.has_ended = failure.fault.kind == "finished" and not own.has_cut_epoch
        if not (own.has_cut_epoch or worker.stack):
            timed.timeouts.learn_length(failure)
    return ranks


@dataclass
class _Event:
    step: int
    seconds: float
    ends_epoch: bool
    samples: list[Sample]


def _events(
    stretch: Watched, first: int, usual: float, limit: float
) -> Iterator[tuple[str, _Event]]:
    by_lap = collections.defaultdict(list)
    for sample in stretch.samples:
        by_lap[sample.lap, sample.pause_kind].append(sample)
    for number, lap in enumerate(stretch.laps):
        parts = dict(lap.pauses)
        if starting := parts.pop(EPOCH_START, 0.0) + parts.pop(FIRST_BATCH, 0.0):
            parts[EPOCH_START] = starting
        if lap.phases.get("other", 0.0) > limit:
            parts[""] = lap.phases["other"] - usual
        for kind, seconds in parts.items():
            yield kind, _Event(first + number, seconds, bool(starting), by_lap[number, kind])


def _guilty_lines(samples: Sequence[Sample], locate: Locate) -> list[tuple[Where, float]]:
    """Goes down the calls until the time is spread over several lines."""
    stacks = [
        ([locate(frame) for frame in each.stack if frame.is_own], each.seconds) for each in samples
    ]
    total = sum(seconds for _, seconds in stacks)
    found: list[tuple[Where, float]] = []
    while stacks := [(stack, seconds) for stack, seconds in stacks if stack]:
        shares: dict[Where, float] = collections.defaultdict(float)
        for stack, seconds in stacks:
            shares[stack[0]] += seconds / total
        if found and sum(shares.values()) < 0.5:
            break
        found = sorted(shares.items(), key=lambda each: -each[1])[:3]
        if found[0][1] < 0.9:
            break
        stacks = [(stack[1:], seconds) for stack, seconds in stacks if stack[0] == found[0][0]]
    return [(where, share) for where, share in found if share >= 0.1] or found[:1]


def _without_stalls(events: Sequence[_Event]) -> list[_Event]:
    steps = {event.step for event in events}
    gaps = collections.Counter(b.step - a.step for a, b in itertools.pairwise(events))
    gap, count = gaps.most_common(1)[0] if gaps else (0, 0)
    has_rhythm = gap > 1 and count >= max(2, len(events) / 3)
    return [
        event
        for event in events
        if event.seconds >= SURE_PAUSE_SECONDS
        or (has_rhythm and steps & {event.step - gap, event.step + gap})
    ]


def _period(events: Sequence[_Event], watching: ObservedRun) -> float | None:
    """None for what came once, early, and never again."""
    count, watched, last = len(events), len(watching.laps), events[-1]
    if count > 1:  # not by their distance alone, which is short in a burst
        return max((last.step - events[0].step) / (count - 1), watched / (count + 1))
    if last.ends_epoch and watching.steps_per_epoch:
        return watching.steps_per_epoch
    since_the_start = watching.steps_before + last.step
    return since_the_start if since_the_start > watched - last.step else None


def _outside(kind: str, events: Sequence[_Event], period: float, locate: Locate) -> Outside:
    samples = [sample for event in events for sample in event.samples]
    in_torch = sum(each.seconds for each in samples if each.in_torch)
    if kind == "validation" and in_torch < VALIDATING_SHARE * sum(e.seconds for e in samples):
        kind = kind if events[0].ends_epoch else ""
    lines, named = _guilty_lines(samples, locate), kind or "periodic"
    seconds = statistics.fmean(event.seconds for event in events)
    where = lines[0][0] if lines else None
    return Outside(named, seconds, max(1, period), len(events), where, tuple(lines))  # type: ignore[arg-type]


def _unseen(watching: ObservedRun) -> str:
    laps = watching.laps
    if watching.has_ended:
        return "what the script does after its last steps"
    unseen = f"work that comes less often than every {len(laps):,} steps"
    after = watching.after_epoch.laps if watching.after_epoch else []
    saw_an_end = any(EPOCH_START in lap.pauses for lap in [*laps, *after])
    if watching.overdue:
        return f"the end of the work that was going on when the time ran out, and {unseen}"
    if watching.steps_per_epoch and not saw_an_end:
        return f"an epoch's end, and {unseen}"
    return f"{unseen}, unless it follows every epoch" if after else unseen


def locator(copied_under: str = "") -> Locate:
    known: dict[tuple[str, int], Where] = {}

    def locate(frame: Frame) -> Where:
        if (key := (frame.file, frame.line)) not in known:
            known[key] = place(frame.file.removeprefix(copied_under), frame.line, frame.function)
        return known[key]

    return locate


def split_time(watching: ObservedRun, locate: Locate) -> TimeSplit | None:
    if not (laps := watching.laps):
        return None
    by_kind: dict[str, list[_Event]] = collections.defaultdict(list)
    first, pausing = 0, watching.usual_other()
    for stretch in watching.stretches:
        for kind, event in _events(stretch, first, *pausing):
            by_kind[kind].append(event)
        first += len(stretch.laps)
    by_kind[""] = _without_stalls(by_kind[""])
    for kind in {sample.pause_kind for sample in watching.tail}:
        own = [sample for sample in watching.tail if sample.pause_kind == kind]
        if (seconds := sum(each.seconds for each in own)) >= SURE_PAUSE_SECONDS:
            by_kind[EPOCH_START if kind == FIRST_BATCH else kind].append(
                _Event(first, seconds, False, own)
            )
    by_kind = {kind: events for kind, events in by_kind.items() if events}
    outside = [
        _outside(kind, events, period, locate)
        for kind, events in by_kind.items()
        if (period := _period(events, watching))
    ]
    epoch = watching.steps_per_epoch or 1
    for kind, event in (
        _events(watching.after_epoch, first, *pausing) if watching.after_epoch else ()
    ):
        if event.ends_epoch and kind not in by_kind and (kind or _without_stalls([event])):
            outside.append(_outside(kind, [event], epoch, locate))
    if (late := watching.overdue) and late.pause_kind not in by_kind:
        event = _Event(first, late.seconds, watching.has_cut_epoch, [late])
        kind = EPOCH_START if late.pause_kind == FIRST_BATCH else late.pause_kind
        period = epoch if watching.has_cut_epoch else watching.steps_before + first
        outside.append(replace(_outside(kind, [event], period, locate), is_finished=False))
    step_ms = 1000 * statistics.fmean(sum(each.values()) for each in watching.steps())
    return TimeSplit(
        steps_watched=len(laps),
        seconds_watched=seconds_of(laps),
        step_ms=step_ms,
        steps_percent=100 * step_ms / (step_ms + sum(each.ms_a_step for each in outside)),
        outside=sorted(outside, key=lambda each: -each.ms_a_step),
        unseen=_unseen(watching),
    )
