"""Finds a timeline's steps and phases, and leaves out the steps that are start-up."""

from dataclasses import dataclass

import numpy as np

from perfadvisor.advisor.spans import NOTHING, Spans, Times
from perfadvisor.advisor.timeline import Events, Kind, Timeline, ends, median, spans

#: The first pattern that a trace matches marks its steps. perfadvisor's own comes first, since it
#: always covers a whole step.
_STEP_NAMES = (
    r"^iteration \d+$",
    r"^ProfilerStep[#*]",
    r"(?i)^(train(ing)?[ _-]?)?(step|iter|iteration|batch)[ _#:=-]*\d*$",
)
#: Where two phases overlap, the time goes to the one that is listed first.
_PHASE_NAMES = {
    "data": r"^enumerate\(DataLoader\)|(?i:^\W*(data|data[ _]?load(er|ing)?|load[ _]data)\W*$)",
    "zero_grad": r"^Optimizer\.zero_grad#|^zero_grad$",
    "backward": r"^autograd::engine|Backward\d*$|AccumulateGrad$|(?i:^\W*backward\W*$)",
    "forward": r"^DistributedDataParallel\.forward$|(?i:^\W*forward\W*$)",
    "optimizer": r"^Optimizer\.step#|(?i:^\W*optimizer([ ._]step)?\W*$)",
    "compute": r"^compute$",
}
_IN_ORDER = ("data", "zero_grad", "forward", "backward", "optimizer", "compute")
COMPILING = r"compile_inner|entire_(frame|backward)_compile|\(dynamo_timed\)$"
_SETTING_UP = r"^(cuda|cu|hip)(Malloc|Free|\w+Alloc|\w+Create|Module(Load|Get)|Library)"
ALLOCATING = r"^(cuda|cu|hip)(Malloc|Free|MemAlloc|MemFree)"
#: Allocation is steady if every step makes this share of the busiest step's allocator calls.
STEADY_SHARE = 0.8
#: A launch that takes this long is loading its kernel, if the GPU is idle meanwhile.
SLOW_LAUNCH_US = 5000
#: A step is start-up if it spends more than this share on setup. Steady steps spend almost none.
START_UP_SHARE = 0.25
#: A last step below this share of the usual length is only the profiler being stopped.
STUB_SHARE = 0.1


@dataclass
class Steps:
    #: The number of marked steps, including start-up steps and a stub at the end.
    marked: int
    starts: Times
    ends: Times
    #: The time that the figures are taken from.
    window: Spans
    thread: int | None = None
    skipped: int = 0
    is_start_up: bool = False


def launch_times(timeline: Timeline, work: Events) -> Times:
    """Return when the host launched each piece of GPU work, or NaN if the trace does not say."""
    calls = timeline.of(Kind.CALL)
    calls = calls.compress(calls["correlation"] != 0)
    if not len(calls):
        return np.full(len(work), np.nan)
    calls = calls.take(np.argsort(calls["correlation"], kind="stable"))
    launches = calls.take(np.searchsorted(calls["correlation"], work["correlation"]), mode="clip")
    return np.where(launches["correlation"] == work["correlation"], launches["start"], np.nan)


def _marks(timeline: Timeline) -> Events:
    """Return the ranges that mark steps. If any lie in a PROFILE range, return only those."""
    for pattern in _STEP_NAMES:
        if len(marks := timeline.on_host(pattern)):
            marks = marks[marks["thread"] == np.bincount(marks["thread"]).argmax()]
            marks = marks[
                np.r_[True, marks["start"][1:] >= np.maximum.accumulate(ends(marks))[:-1] - 1]
            ]
            measured = spans(timeline.on_host("^PROFILE$")).contains(marks["start"])
            return np.asarray(marks[measured] if measured.any() else marks)
    return marks


def _between_updates(timeline: Timeline) -> Events:
    """Infer unmarked steps: each ends with the last optimizer step after a backward pass."""
    updates = timeline.on_host(r"^Optimizer\.step#")
    passes = np.searchsorted(timeline.on_host(_PHASE_NAMES["backward"])["start"], ends(updates))
    if passes.any():
        updates = updates[np.r_[passes[1:] > passes[:-1], True]]
    if len(updates) < 2:
        return updates[:0]
    finishes = np.maximum.accumulate(ends(updates))
    updates["start"] = np.r_[0, finishes[:-1]]
    updates["length"] = finishes - updates["start"]
    return updates


def _with_their_gaps(timeline: Timeline, marks: Events) -> Events:
    """Extend each step back over the gap before it, and drop steps that follow a pause.

    perfadvisor's range opens at a step's first torch call, but the code before that call belongs to
    the step too. An unusually long gap is a pause, such as a validation.
    """
    opened = timeline.on_host("^PROFILE$")["start"]
    before = np.r_[opened[0] if len(opened) else marks["start"][0], ends(marks)[:-1]]
    gaps = (marks["start"] - before).clip(min=0)
    is_usual = gaps <= 3 * np.sort(gaps)[(len(gaps) - 1) // 2] + median(marks["length"]) / 2
    marks = marks.copy()
    marks["start"] -= gaps
    marks["length"] += gaps
    return marks.compress(is_usual)


def _setting_up(timeline: Timeline) -> Spans:
    """Return when the GPU was idle while the host allocated, created handles or loaded kernels."""
    launches = timeline.of(Kind.CALL, named="Launch")
    slow = spans(launches[launches["length"] > SLOW_LAUNCH_US])
    return (spans(timeline.of(Kind.CALL, named=_SETTING_UP)) | slow) - spans(timeline.on_device())


def _bounds(timeline: Timeline, marks: Events) -> tuple[Times, Times]:
    """Return the starts and ends of the steps.

    A step lasts until the next one begins, and until the GPU has finished what the step launched.
    """
    starts, finishes = marks["start"].copy(), ends(marks)
    is_followed = starts[1:] - finishes[:-1] < marks["length"][:-1]  # false across a validation
    is_followed &= not timeline.live
    finishes[:-1] = np.where(is_followed, starts[1:], finishes[:-1])
    work = timeline.on_device()
    launched = launch_times(timeline, work)
    step = np.searchsorted(starts, launched, "right") - 1
    inside = (step >= 0) & (launched < finishes[step])
    np.maximum.at(finishes, step[inside], ends(work)[inside])
    finishes = np.maximum.accumulate(finishes)
    queued_until = _end_of_earlier_work(work, launched, starts[0])
    starts = np.maximum(starts, np.r_[min(queued_until, finishes[0]), finishes[:-1]])
    return starts, finishes


def _end_of_earlier_work(work: Events, launched: Times, first_step: float) -> float:
    """Return when the GPU finished the work that was launched before the first step.

    That includes work launched before the trace began. None of it belongs to a step.
    """
    if not (in_steps := launched >= first_step).any():
        return -np.inf
    is_earlier = (launched < first_step) | (
        np.isnan(launched) & (work["start"] < work["start"][in_steps].min())
    )
    return float(ends(work)[is_earlier].max(initial=-np.inf))


def _allocates_steadily(timeline: Timeline, marks: Events) -> bool:
    """Whether every step allocates about as often.

    Allocations die down during start-up, so steady ones are a problem of the training itself.
    """
    calls = np.sort(timeline.of(Kind.CALL, named=ALLOCATING)["start"])
    counts = np.searchsorted(calls, ends(marks)) - np.searchsorted(calls, marks["start"])
    later = counts[1:] if len(counts) > 2 else counts
    return len(later) > 1 and bool(later.min() > STEADY_SHARE * later.max())


def find_steps(timeline: Timeline) -> Steps:
    marks, setting_up = _marks(timeline), _setting_up(timeline)
    compiling = spans(timeline.on_host(COMPILING))

    def is_start_up(start: float, end: float, is_first: bool) -> bool:
        # Compiling in a later step, or in a run that was warmed up, is a recompile.
        busy = setting_up | compiling if is_first and not timeline.live else setting_up
        step = Spans(np.array([start]), np.array([end]))
        return (busy & step).length > START_UP_SHARE * step.length

    if is_unmarked := not len(marks):
        work = timeline.on_device() if len(timeline.on_device()) else timeline.events
        start, end = work["start"].min(initial=np.inf), ends(work).max(initial=0)
        window = Spans.covering(np.array([start]), np.array([end]))
        whole = Steps(
            0, np.empty(0), np.empty(0), window, is_start_up=is_start_up(start, end, True)
        )
        marks = _between_updates(timeline)
        if not len(marks) or (whole.is_start_up and not _allocates_steadily(timeline, marks)):
            return whole
    marked = len(marks)
    if is_unmarked:
        marks = marks[1:] if marked > 2 else marks  # the first step's start is unknown
    elif timeline.live:
        marks = _with_their_gaps(timeline, marks)
    if len(marks) > 1 and marks["length"][-1] < STUB_SHARE * median(marks["length"][:-1]):
        marks = marks[:-1]
    starts, finishes = _bounds(timeline, marks)
    if _allocates_steadily(timeline, marks):
        setting_up -= spans(timeline.of(Kind.CALL, named=ALLOCATING))
    first = 0
    while first < min(len(marks), 10) and is_start_up(starts[first], finishes[first], first == 0):
        first += 1
    only_start_up = first == len(marks)
    starts, finishes = (times[0 if only_start_up else first :] for times in (starts, finishes))
    window, thread = Spans.covering(starts, finishes), int(marks["thread"][0])
    return Steps(marked, starts, finishes, window, thread, first, only_start_up)


def find_phases(timeline: Timeline, steps: Steps) -> dict[str, Spans]:
    phases, claimed = {}, NOTHING
    for phase, pattern in _PHASE_NAMES.items():
        events = timeline.on_host(pattern)
        if phase == "data" and steps.thread is not None:  # another thread's wait stalls no step
            events = events[events["thread"] == steps.thread]
        if (unclaimed := spans(events) - claimed).length:
            phases[phase], claimed = unclaimed, claimed | unclaimed
    return {phase: phases[phase] for phase in _IN_ORDER if phase in phases}
