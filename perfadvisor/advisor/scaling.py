"""Removes the profiler's overhead from a profile, using steps that were timed without it."""

from dataclasses import dataclass, replace

import numpy as np

from perfadvisor.advisor.spans import Times
from perfadvisor.findings import Profile

#: Recording an operator costs about as much as this many calls of a line tracer.
OPERATOR_EVENTS = 4
#: One tracer call costs at most this. Any further slowdown is the machine's, and affects all alike.
_MAX_MS_PER_EVENT = 0.002
_MAX_OVERHEAD_SHARE = 0.8


@dataclass
class UnprofiledSteps:
    steps_ms: list[float]
    phases_ms: dict[str, float]
    page_faults: float
    page_fault_ms: float


def discounted(ms: Times, events: Times, total: float) -> Times:
    """Scale the times in `ms` to add up to `total`.

    The overhead is subtracted first, in proportion to each item's number of recorded `events`.
    """
    ms_per_event = min(_MAX_MS_PER_EVENT, max(0.0, ms.sum() - total) / (events.sum() or 1))
    remaining = ms - np.minimum(_MAX_OVERHEAD_SHARE * ms, ms_per_event * events)
    return np.asarray(remaining * total / (remaining.sum() or 1))


def _scale_operators(profile: Profile, phases: dict[str, float]) -> None:
    activities = list(profile.activities)
    for phase, traced_ms in profile.phases_ms.items():
        indices = [n for n, a in enumerate(activities) if (a.kind, a.phase) == ("operator", phase)]
        ms, counts = (
            np.array([getattr(activities[n], key) for n in indices]) for key in ("ms", "count")
        )
        # Half of the overhead of recording an operator falls outside it, in the rest of the phase.
        ms, counts = np.r_[ms, max(0.0, traced_ms - ms.sum())], np.r_[counts, counts.sum()]
        scaled = discounted(ms, counts * OPERATOR_EVENTS / 2, phases[phase])
        for number, scaled_ms in zip(indices, scaled.tolist(), strict=False):
            activities[number] = replace(activities[number], ms=scaled_ms)
    profile.activities = activities


def scale_to(unprofiled: UnprofiledSteps, profile: Profile) -> None:
    """Change `profile` in place, so that its times add up to those of the unprofiled steps."""
    step_ms = sum(unprofiled.phases_ms.values())
    ratio = step_ms / profile.step_ms
    if profile.device == "cpu":
        phases = dict.fromkeys(profile.phases_ms, 0.0) | unprofiled.phases_ms
        profile.loader_wait_ms = phases.get("data", 0.0)
        profile.compute_ms *= ratio
        profile.communication_wait_ms *= ratio
    else:  # the profiler does not slow kernels, so its overhead is all in the gaps between them
        phases = {name: ratio * ms for name, ms in profile.phases_ms.items()}
        idle = profile.short_gaps_ms + profile.long_gaps_ms
        profile.loader_wait_ms = max(profile.loader_wait_ms, unprofiled.phases_ms.get("data", 0.0))
        waits = profile.loader_wait_ms + profile.copy_wait_ms + profile.communication_wait_ms
        idle_share = min(1.0, max(0.0, step_ms - profile.compute_ms - waits) / (idle or 1))
        # Any remaining difference comes from the steps themselves, such as longer batches.
        profile.compute_ms = max(0.0, step_ms - waits - idle_share * idle)
        profile.short_gaps_ms *= idle_share
        profile.long_gaps_ms *= idle_share
        profile.idle_in_phase_ms = {
            name: profile.loader_wait_ms if name == "data" else idle_share * ms
            for name, ms in profile.idle_in_phase_ms.items()
        }
    _scale_operators(profile, phases)
    profile.step_ms, profile.phases_ms = step_ms, phases
    profile.compile_ms = min(profile.compile_ms, step_ms)
    faults = {"page_faults": unprofiled.page_faults, "page_fault_ms": unprofiled.page_fault_ms}
    profile.live = {**profile.live, **faults}
