"""Measures the work between a training's steps: validation, saving, rollouts and logging.

A lap is the times of one step. A stretch is the laps of one request to the worker. A pause is time
that a lap spends on anything but training.
"""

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

#: This many steps are enough to see work that comes every 500 steps twice.
MAX_OBSERVED_STEPS = 1050
#: Stretches are short, because the last one is lost if the script ends during it.
STRETCH_SECONDS = 0.5
#: This share of the time is reserved for forcing an epoch's end, if the steps do not reach one.
EPOCH_END_SHARE = 0.35
#: To count as a pause, the time between phases must exceed its usual value by these seconds and by
#: this share of a step.
MIN_PAUSE_SECONDS, MIN_PAUSE_SHARE = 0.005, 0.25
#: A shorter pause may be a stall of the machine, and counts only if it recurs regularly.
SURE_PAUSE_SECONDS = 0.05
#: Work in eval mode counts as validation if it spends this share of its time in modules and
#: loaders. With less, it is more likely a rollout.
VALIDATING_SHARE = 0.35
Locate = Callable[[Frame], Where]


@dataclass
class ObservedRun:
    """What was observed on one rank."""

    #: The steps that the worker had taken before the observation began.
    steps_before: int
    steps_per_epoch: int | None
    stretches: list[Watched] = field(default_factory=list)
    #: The steps around the end of an epoch that was cut short on purpose.
    after_epoch: Watched | None = None
    has_cut_epoch: bool = False
    #: Where the script was when the time ran out, if it was in the middle of a long pause.
    overdue: Sample | None = None
    has_ended: bool = False
    #: The worker has answered every request, so it can be sent more.
    can_go_on: bool = False
    #: Samples of the work that followed the last step.
    tail: list[Sample] = field(default_factory=list)

    @property
    def laps(self) -> list[Lap]:
        return [lap for stretch in self.stretches for lap in stretch.laps]

    def usual_gap_and_limit(self) -> tuple[float, float]:
        """Return the median time between a step's phases, and the limit that marks a pause."""
        laps = self.laps
        usual = statistics.median(lap.phases.get("other", 0.0) for lap in laps)
        step = statistics.median(sum(lap.phases.values()) for lap in laps)
        return usual, usual + max(MIN_PAUSE_SECONDS, MIN_PAUSE_SHARE * step, 2 * usual)

    def steps(self) -> list[dict[str, float]]:
        """Return each step's seconds by phase, without the pauses."""
        usual, limit = self.usual_gap_and_limit()
        steps = (lap.phases for lap in self.laps)
        return [
            phases | {"other": usual} if phases.get("other", 0) > limit else phases
            for phases in steps
        ]


def seconds_of(laps: Sequence[Lap]) -> float:
    return sum(sum(lap.phases.values()) + sum(lap.pauses.values()) for lap in laps)


def observe_steps(timed_worker: TimedWorker, steps: int, ends_epoch: bool = False) -> list[Watched]:
    """Run this many steps, and return what each rank observed."""
    worker = timed_worker.worker
    by_rank = worker.ask(
        Watch(steps, ends_epoch), timed_worker.timeouts.seconds(worker.stack, steps)
    )
    timed_worker.steps_taken += steps
    worker.steps_taken += steps
    return by_rank


def watch(
    timed_worker: TimedWorker, step_seconds: float, seconds: float, max_steps: int
) -> list[ObservedRun]:
    """Observe the training for up to `seconds` or `max_steps`, and return each rank's record.

    It may cut an epoch short to see what follows it, so the worker cannot be timed afterwards.
    """
    worker, epoch = timed_worker.worker, timed_worker.status.steps_per_epoch
    began = time.monotonic()
    ranks = [ObservedRun(worker.steps_taken, epoch) for _ in timed_worker.statuses]
    first_rank = ranks[0]
    worker.deadline = began + seconds + 2 * step_seconds + STRETCH_SECONDS
    can_cut = bool(
        epoch and timed_worker.status.script and timed_worker.status.script.of_kind("loader")
    )
    try:
        while (taken := len(laps := first_rank.laps)) < max_steps:
            can_cut &= not any(EPOCH_START in lap.pauses for lap in laps)
            left = began + seconds * (1 - EPOCH_END_SHARE * can_cut) - time.monotonic()
            seconds_per_step = seconds_of(laps) / taken if taken else step_seconds
            if left < seconds_per_step and taken:
                break
            # The first stretches are short, since a long pause may yet show that the pace is far
            # slower.
            steps = min(
                min(left, STRETCH_SECONDS) / seconds_per_step, max_steps - taken, 8 + taken // 2
            )
            for rank, stretch in zip(
                ranks, observe_steps(timed_worker, max(1, int(steps))), strict=True
            ):
                rank.stretches.append(stretch)
        if can_cut and not any(EPOCH_START in lap.pauses for lap in first_rank.laps):
            first_rank.has_cut_epoch = True
            # One step may not reach the epoch's end, since a loader's wrapper may be a batch ahead.
            first_rank.after_epoch = observe_steps(timed_worker, 3, ends_epoch=True)[0]
        first_rank.can_go_on = True
    except OutOfTime:
        # The worker writes this file only during a long pause, and may be halfway through it.
        with contextlib.suppress(OSError, ValueError):
            first_rank.overdue = decode(
                (worker.processes.folder / OVERDUE_FILE).read_bytes(), Sample
            )
    except WorkerFailed as failure:
        first_rank.has_ended = failure.fault.kind == "finished" and not first_rank.has_cut_epoch
        if not (first_rank.has_cut_epoch or worker.stack):
            timed_worker.timeouts.learn_step_limit(failure)
    return ranks


@dataclass
class _Event:
    """One occurrence of a pause."""

    step: int
    seconds: float
    ends_epoch: bool
    samples: list[Sample]


def _events(
    stretch: Watched, first_step: int, usual: float, limit: float
) -> Iterator[tuple[str, _Event]]:
    """Yield each pause of the stretch with its kind, which is "" if the worker named none."""
    by_lap = collections.defaultdict(list)
    for sample in stretch.samples:
        by_lap[sample.lap, sample.pause_kind].append(sample)
    for number, lap in enumerate(stretch.laps):
        parts = dict(lap.pauses)
        if epoch_start := parts.pop(EPOCH_START, 0.0) + parts.pop(FIRST_BATCH, 0.0):
            parts[EPOCH_START] = epoch_start
        if lap.phases.get("other", 0.0) > limit:
            parts[""] = lap.phases["other"] - usual
        for kind, seconds in parts.items():
            yield (
                kind,
                _Event(first_step + number, seconds, bool(epoch_start), by_lap[number, kind]),
            )


def _costliest_lines(samples: Sequence[Sample], locate: Locate) -> list[tuple[Where, float]]:
    """Return the user's lines that take most of the sampled time, each with its share.

    It descends the call stack until the time is spread over several lines.
    """
    stacks = [
        ([locate(frame) for frame in sample.stack if frame.is_own], sample.seconds)
        for sample in samples
    ]
    total = sum(seconds for _, seconds in stacks)
    lines: list[tuple[Where, float]] = []
    while stacks := [(stack, seconds) for stack, seconds in stacks if stack]:
        shares: dict[Where, float] = collections.defaultdict(float)
        for stack, seconds in stacks:
            shares[stack[0]] += seconds / total
        if lines and sum(shares.values()) < 0.5:
            break
        lines = sorted(shares.items(), key=lambda item: -item[1])[:3]
        if lines[0][1] < 0.9:
            break
        stacks = [(stack[1:], seconds) for stack, seconds in stacks if stack[0] == lines[0][0]]
    return [(where, share) for where, share in lines if share >= 0.1] or lines[:1]


def _without_stalls(events: Sequence[_Event]) -> list[_Event]:
    """Drop the short pauses that do not recur regularly, since they may be machine stalls."""
    steps = {event.step for event in events}
    gaps = collections.Counter(b.step - a.step for a, b in itertools.pairwise(events))
    gap, count = gaps.most_common(1)[0] if gaps else (0, 0)
    is_regular = gap > 1 and count >= max(2, len(events) / 3)
    return [
        event
        for event in events
        if event.seconds >= SURE_PAUSE_SECONDS
        or (is_regular and steps & {event.step - gap, event.step + gap})
    ]


def _period(events: Sequence[_Event], run: ObservedRun) -> float | None:
    """Return every how many steps the pause comes, or None if it came only once, early on."""
    count, observed_steps, last = len(events), len(run.laps), events[-1]
    if count > 1:
        # Their mean distance alone would be too short if they came in one burst.
        return max((last.step - events[0].step) / (count - 1), observed_steps / (count + 1))
    if last.ends_epoch and run.steps_per_epoch:
        return run.steps_per_epoch
    since_the_start = run.steps_before + last.step
    return since_the_start if since_the_start > observed_steps - last.step else None


def _outside(kind: str, events: Sequence[_Event], period: float, locate: Locate) -> Outside:
    """Summarize the pauses of one kind."""
    samples = [sample for event in events for sample in event.samples]
    in_torch = sum(sample.seconds for sample in samples if sample.in_torch)
    if kind == "validation" and in_torch < VALIDATING_SHARE * sum(
        sample.seconds for sample in samples
    ):
        kind = kind if events[0].ends_epoch else ""
    lines, name = _costliest_lines(samples, locate), kind or "periodic"
    seconds = statistics.fmean(event.seconds for event in events)
    where = lines[0][0] if lines else None
    return Outside(name, seconds, max(1, period), len(events), where, tuple(lines))  # type: ignore[arg-type]


def _missed_epoch_end(run: ObservedRun) -> bool:
    laps = [*run.laps, *(run.after_epoch.laps if run.after_epoch else ())]
    saw_an_end = run.has_ended or any(EPOCH_START in lap.pauses for lap in laps)
    return bool(run.steps_per_epoch) and not saw_an_end


def _unseen(run: ObservedRun) -> str:
    """Describe, for the user, the work that the observation may have missed."""
    laps = run.laps
    if run.has_ended:
        return "what the script does after its last steps"
    unseen = f"work that comes less often than every {len(laps):,} steps"
    if run.overdue:
        return f"the rest of the work that was running when the time ran out, and {unseen}"
    if _missed_epoch_end(run):
        return f"an epoch's end, and {unseen}"
    return f"{unseen}, unless it follows every epoch" if run.after_epoch else unseen


def locator(copied_under: str = "") -> Locate:
    """Return a function that maps a frame in the script's copy to the user's own file and line."""
    cache: dict[tuple[str, int], Where] = {}

    def locate(frame: Frame) -> Where:
        if (key := (frame.file, frame.line)) not in cache:
            cache[key] = place(frame.file.removeprefix(copied_under), frame.line, frame.function)
        return cache[key]

    return locate


def split_time(run: ObservedRun, locate: Locate) -> TimeSplit | None:
    """Split the run's time into its steps and the work between them. None if no step was seen."""
    if not (laps := run.laps):
        return None
    by_kind: dict[str, list[_Event]] = collections.defaultdict(list)
    first_step, usual_and_limit = 0, run.usual_gap_and_limit()
    for stretch in run.stretches:
        for kind, event in _events(stretch, first_step, *usual_and_limit):
            by_kind[kind].append(event)
        first_step += len(stretch.laps)
    by_kind[""] = _without_stalls(by_kind[""])
    for kind in {sample.pause_kind for sample in run.tail}:
        samples = [sample for sample in run.tail if sample.pause_kind == kind]
        if (seconds := sum(sample.seconds for sample in samples)) >= SURE_PAUSE_SECONDS:
            by_kind[EPOCH_START if kind == FIRST_BATCH else kind].append(
                _Event(first_step, seconds, False, samples)
            )
    by_kind = {kind: events for kind, events in by_kind.items() if events}
    outside = [
        _outside(kind, events, period, locate)
        for kind, events in by_kind.items()
        if (period := _period(events, run))
    ]
    epoch = run.steps_per_epoch or 1
    if run.after_epoch:
        for kind, event in _events(run.after_epoch, first_step, *usual_and_limit):
            if event.ends_epoch and kind not in by_kind and (kind or _without_stalls([event])):
                outside.append(_outside(kind, [event], epoch, locate))
    if (overdue := run.overdue) and overdue.pause_kind not in by_kind:
        event = _Event(first_step, overdue.seconds, run.has_cut_epoch, [overdue])
        kind = EPOCH_START if overdue.pause_kind == FIRST_BATCH else overdue.pause_kind
        period = epoch if run.has_cut_epoch else run.steps_before + first_step
        outside.append(replace(_outside(kind, [event], period, locate), is_finished=False))
    step_ms = 1000 * statistics.fmean(sum(phases.values()) for phases in run.steps())
    return TimeSplit(
        steps_watched=len(laps),
        seconds_watched=seconds_of(laps),
        step_ms=step_ms,
        steps_percent=100 * step_ms / (step_ms + sum(work.ms_a_step for work in outside)),
        outside=sorted(outside, key=lambda work: -work.ms_a_step),
        unseen=_unseen(run),
        missed_epoch_end=_missed_epoch_end(run),
    )
