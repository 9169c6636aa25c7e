"""The stopping rule of an A/B benchmark: a pure function, which is asked after every pair.

Stopping as soon as a verdict appears would raise the rate of false verdicts. So a benchmark stops
when its interval is narrow, when the answer is far beyond doubt, or when its time is up.
"""

import enum
from dataclasses import dataclass

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.stats import (
    MAX_PROCESS_GAP,
    MIN_PAIRS,
    NO_CHANGE_LIMIT,
    SURE_WIDTH,
    THRESHOLD,
    TRIM_FROM_PAIRS,
    Estimate,
)

#: For a large effect, a half-width of this share of the effect is precise enough, up to a maximum.
PRECISE_SHARE, MAX_PRECISE_WIDTH = 0.2, 0.03
#: Groups of rounds in one process are closer in time than pairs of processes, so more must agree.
MIN_GROUPS = 6
#: A gain is beyond doubt if it clears the threshold by this many half-widths.
CLEAR_WIDTHS = 2
#: Once the half-width is this small, an `unclear` verdict no longer hides a large gain.
REVEALS_LARGE_GAIN = 0.04
#: Another pair, or in one process another group of rounds, is expensive above these seconds.
EXPENSIVE_PAIR_SECONDS, EXPENSIVE_GROUP_SECONDS = 10, 1.5
#: Without --budget, an unclear benchmark may get this many times its time again, up to a maximum.
#: Without the maximum, a ladder on a script that starts slowly would take an hour.
EXTENSION, MAX_EXTENSION_SECONDS = 2.0, 40


class Action(enum.Enum):
    CONTINUE = enum.auto()
    STOP = enum.auto()
    #: Add `extension_seconds` to the deadline, and continue.
    EXTEND = enum.auto()
    #: Stop. Only the clock decided that, so the interval needs no allowance for early stopping.
    STOP_AT_DEADLINE = enum.auto()


@dataclass(frozen=True)
class TimeLeft:
    #: Until the benchmark's deadline. It is negative once that has passed.
    seconds: float
    #: The least that one more pair would take.
    pair_seconds: float
    is_extended: bool = False


def extension_seconds(budget: Budget) -> float:
    return min(EXTENSION * budget.seconds, MAX_EXTENSION_SECONDS)


def is_precise(estimate: Estimate) -> bool:
    """Whether the interval is far narrower than a verdict needs."""
    effect = abs(estimate.log_speedup)
    wanted = max(SURE_WIDTH, min(PRECISE_SHARE * effect, MAX_PRECISE_WIDTH))
    if effect > MAX_PROCESS_GAP:
        wanted = max(wanted, PRECISE_SHARE**2 * effect)
    has_enough = estimate.pairs >= (MIN_GROUPS if estimate.switched else MIN_PAIRS)
    return has_enough and estimate.half_width <= wanted


def is_clear(estimate: Estimate) -> bool:
    """Whether there is a gain beyond doubt, or more pairs could not show one."""
    is_a_gain = estimate.log_speedup - CLEAR_WIDTHS * estimate.half_width > THRESHOLD
    most = estimate.log_speedup + estimate.half_width
    is_none = most < THRESHOLD or (most < NO_CHANGE_LIMIT and estimate.log_speedup < THRESHOLD)
    return (estimate.pairs >= MIN_PAIRS or estimate.is_obvious) and (is_a_gain or is_none)


def _deserves_extension(estimate: Estimate, budget: Budget) -> bool:
    if budget.strict or budget.seconds <= 0 or estimate.verdict != "unclear":
        return False
    return budget.is_thorough or (budget.may_gain_much and estimate.may_hide_a_gain)


def _has_enough_pairs(estimate: Estimate, budget: Budget, is_expensive: bool) -> bool:
    """Whether it may stop at the deadline. A budget that the user gave is always kept."""
    # In one process, a stall can use up the time of the very groups that would let it be trimmed.
    fewest = TRIM_FROM_PAIRS if estimate.switched and not is_expensive else MIN_PAIRS
    return budget.strict or estimate.pairs >= fewest


def next_action(estimate: Estimate, time_left: TimeLeft, budget: Budget) -> Action:
    is_out_of_time = time_left.pair_seconds > time_left.seconds
    limit = EXPENSIVE_GROUP_SECONDS if estimate.switched else EXPENSIVE_PAIR_SECONDS
    is_expensive = time_left.pair_seconds > limit

    # There is only one extension, since each further look at the verdict would add to the errors.
    if is_out_of_time and not time_left.is_extended and _deserves_extension(estimate, budget):
        return Action.EXTEND
    if (
        time_left.is_extended
        and not budget.is_thorough
        and estimate.half_width < REVEALS_LARGE_GAIN
    ):
        return Action.STOP
    if is_out_of_time and _has_enough_pairs(estimate, budget, is_expensive):
        return Action.STOP_AT_DEADLINE if budget.ends_when_clear else Action.STOP
    # Giving up on a gain cannot cause a false one, and so small a gain is not worth an overrun.
    if is_out_of_time and budget.ends_when_clear and estimate.log_speedup < NO_CHANGE_LIMIT:
        return Action.STOP
    if is_precise(estimate) or estimate.is_far_slower:
        return Action.STOP
    if budget.ends_when_clear and is_clear(estimate):
        return Action.STOP
    # An obvious effect has its verdict from fewer pairs. More would only narrow its interval.
    has_early_verdict = estimate.pairs < MIN_PAIRS and estimate.verdict != "unclear"
    if has_early_verdict and (is_out_of_time or (is_expensive and not budget.ends_when_clear)):
        return Action.STOP
    return Action.CONTINUE
