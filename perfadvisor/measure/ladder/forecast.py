"""How long each piece of a ladder takes, from what the survey's start and steps took."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.stats import MIN_PAIRS
from perfadvisor.results.plugin_info import PluginInfo

#: Without --budget, the most that a race gets if its steps and starts are short.
IN_PROCESS_SECONDS, CROSS_PROCESS_SECONDS = 8.0, 14.0
#: Some races are precise before their time is up, and some get more.
USUAL_SHARE = 1.15
#: Of any race. It also has one pair or block, however long that takes.
FEWEST_SECONDS = 1.5
#: Compiling is mostly Python's work, as a start is: these seconds, and this many cold starts.
COMPILE_SECONDS, COMPILE_STARTS, MOST_COMPILE_SECONDS = 20, 4, 120
#: The steps of one block of rounds; of warming both sides up; and of one short fresh pair.
GROUP_STEPS, WARM_UP_STEPS, PAIR_STEPS = 6, 2, 8


@dataclass(frozen=True)
class TimeNeeded:
    #: What comes before any timing, or after it.
    fixed: float
    #: The race's least for a verdict on a large gain, and its allowance.
    least: float
    allowed: float

    @property
    def expected(self) -> float:
        return self.fixed + USUAL_SHARE * self.allowed


def check_seconds(discovery: Discovery) -> float:
    return discovery.restart_seconds + (discovery.lead_steps + 2) * discovery.step_seconds


def compile_seconds(discovery: Discovery) -> float:
    return min(MOST_COMPILE_SECONDS, COMPILE_SECONDS + COMPILE_STARTS * discovery.start_seconds)


def cross_process(discovery: Discovery) -> TimeNeeded:
    pair = 2 * discovery.restart_seconds + PAIR_STEPS * discovery.step_seconds + 0.5
    return TimeNeeded(0.0, pair, max(CROSS_PROCESS_SECONDS, MIN_PAIRS * pair))


def rung(discovery: Discovery, plugin: PluginInfo, in_process: bool) -> TimeNeeded:
    check = check_seconds(discovery)
    fixed = check * (2 if plugin.computes_in else 1)
    fixed += compile_seconds(discovery) if plugin.slow_start else 0.0
    if plugin.choice is None:
        fixed += len(discovery.answer(plugin).choices) * (check + 1)
    if not in_process:
        return replace(cross_process(discovery), fixed=fixed)
    group, warm_up = GROUP_STEPS * discovery.step_seconds, WARM_UP_STEPS * discovery.step_seconds
    allowed = max(IN_PROCESS_SECONDS, warm_up + (MIN_PAIRS + 1) * group)
    return TimeNeeded(fixed, warm_up + group + 0.5, allowed)


def share_of(left: float, own: TimeNeeded, later: Sequence[TimeNeeded]) -> float:
    """Of the seconds `left` of a budget, those for the race of `own`."""
    every = [own, *later]
    racing = left - sum(cost.fixed for cost in every)
    return max(FEWEST_SECONDS, racing * own.allowed / sum(cost.allowed for cost in every))
