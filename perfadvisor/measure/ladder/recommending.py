"""Decides from the rungs which stack to recommend. All functions are pure."""

import math
from collections.abc import Callable, Sequence

from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.base import Interval, Verdict
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Rung

#: An optimization whose goal is memory must save this share of the peak.
MIN_MEMORY_SAVING = 0.05
#: An unclear rung must measure above this to be promising. One that does nothing measures above 1
#: half of the time.
MIN_PROMISING_SPEEDUP = 1.02
#: Below this speedup, the time that a rung saves in one phase has probably moved to another.
NEAR_ONE = 0.97


def wins_by_memory(rung: Rung) -> bool:
    is_as_fast = bool(rung.speedup and rung.speedup.value > NEAR_ONE and rung.verdict != "slower")
    counts = rung.goal == "memory" or (rung.goal == "both" and is_as_fast)
    return counts and (rung.memory_saved or 0) >= MIN_MEMORY_SAVING


def is_proven(rung: Rung) -> bool:
    return wins_by_memory(rung) or (rung.goal != "memory" and rung.verdict == "faster")


def looks_faster(rung: Rung) -> bool:
    """Whether the step looks faster or, if it is too noisy to tell, the rung's own phase does."""
    speedup = rung.speedup
    return bool(
        speedup
        and (
            speedup.value > MIN_PROMISING_SPEEDUP
            or (rung.phase_saving and speedup.value > NEAR_ONE)
        )
    )


def is_promising(rung: Rung) -> bool:
    return is_proven(rung) or (rung.verdict == "unclear" and looks_faster(rung))


def is_kept(rung: Rung, keep_all: bool, is_script: bool, replaces_others: bool) -> bool:
    """Whether the later rungs are timed on top of this one. It need not be recommended."""
    if rung.goal == "memory":
        return keep_all or wins_by_memory(rung)
    is_suspect = is_script and rung.verdict == "unclear" and not is_promising(rung)
    does_no_harm = keep_all or not (rung.verdict == "slower" or is_suspect)
    return rung.verdict == "faster" or (does_no_harm and not replaces_others)


def stack_of(
    kept: Sequence[PluginInfo], rungs: Sequence[Rung], wins: Callable[[Rung], bool]
) -> list[PluginInfo]:
    """Return the kept plugins whose rung `wins`, with the ones that they need."""
    by_name = {rung.name: rung for rung in rungs}
    winners = [plugin for plugin in kept if wins(by_name[plugin.name])]
    needed = [other for plugin in winners for other in prerequisites(plugin, kept)]
    # A rung may act only on top of one that it comes `after`, as persistent workers need workers.
    enablers = [plugin for plugin in kept if by_name[plugin.name].verdict != "slower"]
    needed += [other for plugin in winners for other in enablers if other.is_among(plugin.after)]
    return [plugin for plugin in kept if plugin in winners or plugin in needed]


def product(intervals: Sequence[Interval]) -> Interval:
    """Multiply speedups from independent benchmarks, and combine their intervals."""
    value = math.prod(interval.value for interval in intervals)
    width = math.hypot(*(math.log(interval.high / interval.value) for interval in intervals))
    return Interval(value=value, low=value / math.exp(width), high=value * math.exp(width))


def refutes(total: Interval, verdict: Verdict) -> bool:
    """Whether the measured total speaks against the gain that the rungs showed."""
    return total.value <= 1 or (verdict == "no_change" and total.low <= 1)
