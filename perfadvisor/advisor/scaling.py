"""Takes the profiler's own cost out of a profile, by steps that were timed without it."""

from dataclasses import dataclass, replace

import numpy as np

from perfadvisor.advisor.spans import Times
from perfadvisor.findings import Profile

#: Recording an operator costs about as much as this many calls of a line tracer.
OPERATOR_EVENTS = 4
#: No such call costs more. What is slower beyond that is the machine, and is so for all alike.
_MOST_MS_AN_EVENT = 0.002
_MOST_OF_AN_ITEM = 0.8


@dataclass
class UnprofiledSteps:
    steps_ms: list[float]
    phases_ms: dict[str, float]
    page_faults: float
    page_fault_ms: float


def discounted(ms: Times, events: Times, total: float) -> Times:
    """Adds up to `total`. Time is taken first from whatever was recorded most often."""
    each = min(_MOST_MS_AN_EVENT, max(0.0, ms.sum() - total) / (events.sum() or 1))
    left = ms - np.minimum(_MOST_OF_AN_ITEM * ms, each * events)
    return np.asarray(left * total / (left.sum() or 1))


def _scale_operators(profile: Profile, phases: dict[str, float]) -> None:
    activities = list(profile.activities)
    for phase, traced in profile.phases_ms.items():
        own = [n for n, a in enumerate(activities) if (a.kind, a.phase) == ("operator", phase)]
        ms, counts = (
            np.array([getattr(activities[n], key) for n in own]) for key in ("ms", "count")
        )
        # Half of an operator's cost falls outside it, in the rest of the phase.
        ms, counts = np.r_[ms, max(0.0, traced - ms.sum())], np.r_[counts, counts.sum()]
        scaled = discounted(ms, counts * OPERATOR_EVENTS / 2, phases[phase])
        for number, each in zip(own, scaled.tolist(), strict=False):
            activities[number] = replace(activities[number], ms=each)
    profile.activities = activities


def scale_to(plain: UnprofiledSteps, profile: Profile) -> None:
    step_ms = sum(plain.phases_ms.values())
    ratio = step_ms / profile.step_ms
    if profile.device == "cpu":
        phases = dict.fromkeys(profile.phases_ms, 0.0) | plain.phases_ms
        profile.loader_wait_ms = phases.get("data", 0.0)
        profile.compute_ms *= ratio
        profile.communication_wait_ms *= ratio
    else:  # kernels take as long as ever, so the profiler's cost is all in the gaps between them
        phases = {name: ratio * ms for name, ms in profile.phases_ms.items()}
        idle = profile.short_gaps_ms + profile.long_gaps_ms
        profile.loader_wait_ms = max(profile.loader_wait_ms, plain.phases_ms.get("data", 0.0))
        waits = profile.loader_wait_ms + profile.copy_wait_ms + profile.communication_wait_ms
        kept = min(1.0, max(0.0, step_ms - profile.compute_ms - waits) / (idle or 1))
        # Any other difference is one of the steps themselves, such as longer batches.
        profile.compute_ms = max(0.0, step_ms - waits - kept * idle)
        profile.short_gaps_ms *= kept
        profile.long_gaps_ms *= kept
        profile.idle_in_phase_ms = {
            name: profile.loader_wait_ms if name == "data" else kept * ms
            for name, ms in profile.idle_in_phase_ms.items()
        }
    _scale_operators(profile, phases)
    profile.step_ms, profile.phases_ms = step_ms, phases
    profile.compile_ms = min(profile.compile_ms, step_ms)
    faults = {"page_faults": plain.page_faults, "page_fault_ms": plain.page_fault_ms}
    profile.live = {**profile.live, **faults}
