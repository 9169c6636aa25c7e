"""Predicts how long each part of a ladder takes, from the discovery run's start and step times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from perfadvisor.measure.benchmark.cross_process import EPOCH_BLOCK_SECONDS, MIN_ROUNDS
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.stats import MIN_PAIRS
from perfadvisor.results.plugin_info import PluginInfo

#: Without --budget, a benchmark gets this long, unless its steps or starts are slow.
IN_PROCESS_SECONDS, CROSS_PROCESS_SECONDS = 8.0, 14.0
#: A benchmark takes this many times its allowance on average: some end early, and some are
#: extended.
USUAL_SHARE = 1.15
#: Every benchmark gets at least this long. It also gets one pair or group, however long that takes.
MIN_BENCHMARK_SECONDS = 1.5
#: Compiling takes these seconds plus this many cold starts, up to a maximum. It scales with the
#: start, since both are mostly Python's work.
COMPILE_SECONDS, COMPILE_STARTS, MAX_COMPILE_SECONDS = 20, 4, 120
#: The steps in one group of rounds, in warming both stacks up, and in one short pair of processes.
GROUP_STEPS, WARM_UP_STEPS, PAIR_STEPS = 6, 2, 8


@dataclass(frozen=True)
class TimeNeeded:
    """The predicted seconds for one rung, or for the total."""

    #: The work outside the benchmark: checking, compiling, and choosing a value.
    fixed: float
    #: The least that the benchmark needs for a verdict on a large gain.
    least: float
    #: What the benchmark gets when the user gave no budget.
    allowed: float

    @property
    def expected(self) -> float:
        return self.fixed + USUAL_SHARE * self.allowed


def check_seconds(discovery: Discovery) -> float:
    return discovery.restart_seconds + (discovery.lead_steps + 2) * discovery.step_seconds


def compile_seconds(discovery: Discovery) -> float:
    return min(MAX_COMPILE_SECONDS, COMPILE_SECONDS + COMPILE_STARTS * discovery.start_seconds)


def cross_process(discovery: Discovery) -> TimeNeeded:
    status, steps = discovery.statuses[0], PAIR_STEPS
    epoch = status.steps_per_epoch or 0
    if status.loader_workers and epoch * discovery.step_seconds < EPOCH_BLOCK_SECONDS:
        steps += 2 * MIN_ROUNDS * epoch  # every timed block is then a whole epoch
    pair = 2 * discovery.restart_seconds + steps * discovery.step_seconds + 0.5
    return TimeNeeded(0.0, pair, max(CROSS_PROCESS_SECONDS, MIN_PAIRS * pair))


def rung(discovery: Discovery, plugin: PluginInfo, in_process: bool) -> TimeNeeded:
    check = check_seconds(discovery)
    fixed = check * (2 if plugin.computes_in else 1)
    fixed += compile_seconds(discovery) if plugin.slow_start else 0.0
    fixed += len(discovery.timed_choices(plugin)) * (check + 1)
    if not in_process:
        return replace(cross_process(discovery), fixed=fixed)
    group, warm_up = GROUP_STEPS * discovery.step_seconds, WARM_UP_STEPS * discovery.step_seconds
    allowed = max(IN_PROCESS_SECONDS, warm_up + (MIN_PAIRS + 1) * group)
    return TimeNeeded(fixed, warm_up + group + 0.5, allowed)


def share_of(left: float, current: TimeNeeded, later: Sequence[TimeNeeded]) -> float:
    """Return how many of the seconds `left` go to the `current` benchmark."""
    costs = [current, *later]
    for_benchmarks = left - sum(cost.fixed for cost in costs)
    return max(
        MIN_BENCHMARK_SECONDS,
        for_benchmarks * current.allowed / sum(cost.allowed for cost in costs),
    )
