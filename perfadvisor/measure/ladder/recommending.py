"""From the rungs to the stack that is recommended. Pure functions."""

import math
from collections.abc import Callable, Sequence

from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.base import Interval, Verdict
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Rung

#: An optimization whose goal is memory must save this share of the peak.
WORTH_OF_MEMORY = 0.05
#: Any rung that does nothing reads above 1 half of the time.
WORTH_CARRYING = 1.02
#: Below this speedup, the time that a phase saves has likely gone to another.
NEAR_ONE = 0.97


def wins_by_memory(rung: Rung) -> bool:
    is_as_fast = bool(rung.speedup and rung.speedup.value > NEAR_ONE and rung.verdict != "slower")
    counts = rung.goal == "memory" or (rung.goal == "both" and is_as_fast)
    return counts and (rung.memory_saved or 0) >= WORTH_OF_MEMORY


def is_proven(rung: Rung) -> bool:
    return wins_by_memory(rung) or (rung.goal != "memory" and rung.verdict == "faster")


def looks_faster(rung: Rung) -> bool:
    """By the whole step or, where that is too noisy to say, by the phase that it acts on."""
    speedup = rung.speedup
    return bool(
        speedup
        and (speedup.value > WORTH_CARRYING or (rung.phase_saving and speedup.value > NEAR_ONE))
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
    """The kept cards whose rung `wins`, with what they need."""
    by_name = {rung.name: rung for rung in rungs}
    winners = [plugin for plugin in kept if wins(by_name[plugin.name])]
    needed = [each for plugin in winners for each in prerequisites(plugin, kept)]
    # What a rung comes after may be what lets it act, as workers do for persistent workers.
    helpers = [plugin for plugin in kept if by_name[plugin.name].verdict != "slower"]
    needed += [each for plugin in winners for each in helpers if each.is_among(plugin.after)]
    return [plugin for plugin in kept if plugin in winners or plugin in needed]


def product(intervals: Sequence[Interval]) -> Interval:
    """Of speedups from separate races."""
    value = math.prod(each.value for each in intervals)
    width = math.hypot(*(math.log(each.high / each.value) for each in intervals))
    return Interval(value=value, low=value / math.exp(width), high=value * math.exp(width))


def refutes(total: Interval, verdict: Verdict) -> bool:
    return total.value <= 1 or (verdict == "no_change" and total.low <= 1)
