"""Turns timed rounds into a confidence interval and a verdict. All functions are pure.

A round is one timed block of the baseline and one of the candidate. A pair is a fresh baseline
process and a fresh candidate process. The pair is the unit of evidence, since the rounds inside it
cannot show the variance between processes. When one process runs both stacks, that variance
cancels, and a group of rounds takes the place of a pair.

Everything is computed on logarithms, so that 2× and 0.5× are equally far from 1.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from perfadvisor.results.base import Interval, Verdict
from perfadvisor.results.timing import Round

MIN_PAIRS = 3
#: `faster` and `slower` need the whole interval beyond this.
THRESHOLD = math.log(1.02)
#: `no_change` needs the whole interval within this.
NO_CHANGE_LIMIT = math.log(1.05)
#: A gain of this size must not be missed.
LARGE_GAIN = math.log(1.1)
#: At this half-width or less, no verdict can be `unclear`.
SURE_WIDTH = (NO_CHANGE_LIMIT - THRESHOLD) / 2
#: This is added to the half-width of an in-process benchmark. Even in one process, the two stacks
#: can differ by chance in how their memory is laid out.
IN_PROCESS_MARGIN = 0.005
#: The largest difference in speed that has been seen between two identical processes.
MAX_PROCESS_GAP = math.log(1.18)
#: One pair can prove a larger effect than that, if it has this many rounds or if the step times of
#: its rounds add up to this many milliseconds.
OBVIOUS_ROUNDS, OBVIOUS_MS = 6, 1000
#: Even one round can prove that one stack is this many times slower than the other.
FAR_SLOWER = 3
#: From this many pairs on, the highest and the lowest are left out. Otherwise one stall of the
#: machine could cost a benchmark its verdict.
TRIM_FROM_PAIRS = 8
#: The standard deviation to assume when there are too few values to measure it. `MAX_PROCESS_GAP`
#: is about twice this.
ASSUMED_SPREAD = 0.09


def _t_quantile(degrees_of_freedom: int) -> float:
    """Return Student's t for a two-sided 95% interval."""
    # At the top of the module, this import would add half a second to every `perfadvisor run`.
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


@dataclass(frozen=True)
class Estimate:
    """A speedup with its 95% interval, both as logarithms."""

    log_speedup: float
    half_width: float
    #: The number of pairs or, in one process, of groups of rounds.
    pairs: int
    #: Every round shows the effect, and it is too large to be variance between processes.
    is_obvious: bool = False
    #: The baseline and the candidate ran in one process.
    switched: bool = False

    @property
    def is_far_slower(self) -> bool:
        return self.is_obvious and self.log_speedup < -math.log(FAR_SLOWER)

    @property
    def interval(self) -> Interval:
        low, high = self.log_speedup - self.half_width, self.log_speedup + self.half_width
        return Interval(value=math.exp(self.log_speedup), low=math.exp(low), high=math.exp(high))

    @property
    def verdict(self) -> Verdict:
        if self.pairs < MIN_PAIRS and not self.is_obvious:
            return "unclear"
        return verdict_of(self.log_speedup, self.half_width)

    @property
    def may_hide_a_gain(self) -> bool:
        return self.verdict == "unclear" and self.log_speedup + self.half_width > LARGE_GAIN

    @property
    def why_unclear(self) -> str:
        if self.pairs < MIN_PAIRS:
            units = "groups of rounds" if self.switched else "pairs of processes"
            return f"a change of this size needs {MIN_PAIRS} {units}, and it had {self.pairs}"
        width, needed = math.expm1(self.half_width), math.expm1(_settling_width(self))
        return f"its interval is ±{width:.1%}, and needs to be ±{needed:.1%}"


def verdict_of(log_speedup: float, half_width: float) -> Verdict:
    if log_speedup - half_width > THRESHOLD:
        return "faster"
    if log_speedup + half_width < -THRESHOLD:
        return "slower"
    return "no_change" if abs(log_speedup) + half_width <= NO_CHANGE_LIMIT + 1e-12 else "unclear"


def verdict_of_interval(interval: Interval) -> Verdict:
    return verdict_of(math.log(interval.value), math.log(interval.high / interval.value))


def by_pair(rounds: Sequence[Round]) -> list[list[Round]]:
    return [list(group) for _, group in itertools.groupby(rounds, key=lambda round_: round_.pair)]


def _pair_estimate(rounds: Sequence[Round]) -> tuple[float, float]:
    """Return one pair's log speedup, and the variance that comes from its rounds alone."""
    reference = statistics.fmean(round_.reference_ms for round_ in rounds)
    candidate = statistics.fmean(round_.candidate_ms for round_ in rounds)
    reference_work = statistics.fmean(round_.reference_work or 1 for round_ in rounds)
    candidate_work = statistics.fmean(round_.candidate_work or 1 for round_ in rounds)
    # To first order, a ratio's relative error is its numerator's minus its denominator's.
    residuals = [
        (round_.reference_ms / reference - (round_.reference_work or 1) / reference_work)
        - (round_.candidate_ms / candidate - (round_.candidate_work or 1) / candidate_work)
        for round_ in rounds
    ]
    variance = (
        statistics.variance(residuals) / len(residuals) if len(residuals) > 1 else ASSUMED_SPREAD**2
    )
    return math.log(reference / reference_work / (candidate / candidate_work)), variance


def half_width(values: Sequence[float], min_variance: float = 0.0) -> float:
    """Return the half-width of the 95% interval for the mean of `values`."""
    count = len(values)
    variance = max(statistics.variance(values) if count > 1 else 0.0, min_variance)
    if count < MIN_PAIRS:
        return 1.96 * math.sqrt((variance + ASSUMED_SPREAD**2) / count)
    return _t_quantile(count - 1) * math.sqrt(variance / count)


def _is_obvious(rounds: Sequence[Round]) -> bool:
    """Whether every round of the slower stack is far slower than the faster stack's median.

    A mean would not do: on a busy CPU, a few rounds can stall a hundredfold.
    """
    times = (
        [round_.reference_ms / (round_.reference_work or 1) for round_ in rounds],
        [round_.candidate_ms / (round_.candidate_work or 1) for round_ in rounds],
    )
    fast, slow = sorted(times, key=statistics.fmean)
    spent_ms = sum(round_.reference_ms + round_.candidate_ms for round_ in rounds)
    has_enough = spent_ms >= OBVIOUS_MS or len(rounds) >= OBVIOUS_ROUNDS
    min_ratio = math.exp(MAX_PROCESS_GAP) if len(rounds) > 1 else FAR_SLOWER
    return has_enough and min(slow) > min_ratio * statistics.median(fast)


def _half_width_of_rounds(rounds: Sequence[Round]) -> float:
    """Return the half-width from the variance between rounds alone.

    A few rounds say little about their own variance, so `ASSUMED_SPREAD` counts as two more rounds.
    """
    pairs = by_pair(rounds)
    sum_of_squares = sum(_pair_estimate(pair)[1] * len(pair) * (len(pair) - 1) for pair in pairs)
    freedom = len(rounds) - len(pairs) + 2
    variance = (sum_of_squares + 2 * ASSUMED_SPREAD**2) / freedom
    return _t_quantile(freedom) * math.sqrt(variance / len(rounds))


def estimate(rounds: Sequence[Round], switched: bool = False, is_final: bool = False) -> Estimate:
    """Estimate the candidate's speedup from the rounds so far.

    `switched` means that one process ran both stacks. `is_final` means that the deadline ended the
    benchmark, so the interval needs no allowance for stopping when it happened to be narrow.
    """
    pairs = sorted(map(_pair_estimate, by_pair(rounds)))
    count = len(pairs)
    trimmed = count >= TRIM_FROM_PAIRS
    speedups, variances = zip(*(pairs[1:-1] if trimmed else pairs), strict=True)
    # A few pairs can agree by chance, and stopping on a narrow interval would favour those cases.
    # The true variance between pairs cannot be less than that caused by their own rounds.
    min_variance = statistics.fmean(variances)
    if trimmed:  # Tukey and McLaughlin: the spread is that of the winsorized pairs
        winsorized = statistics.variance([speedups[0], *speedups, speedups[-1]])
        min_variance = max(min_variance, winsorized * (count - 1) / (count - 3))
    if count < MIN_PAIRS:
        width = math.hypot(MAX_PROCESS_GAP, _half_width_of_rounds(rounds))
    elif is_final and not trimmed:
        # The minimum variance comes from all rounds, so it has their degrees of freedom.
        width_from_rounds = _t_quantile(max(count - 1, len(rounds) - count)) * math.sqrt(
            min_variance / count
        )
        width = max(half_width(speedups), width_from_rounds)
    else:
        width = math.hypot(
            half_width(speedups, min_variance), IN_PROCESS_MARGIN if switched else 0.0
        )
    return Estimate(statistics.fmean(speedups), width, count, _is_obvious(rounds), switched)


def _settling_width(estimate: Estimate) -> float:
    """Return the half-width at which this speedup would get a clear verdict."""
    size = abs(estimate.log_speedup)
    return max(SURE_WIDTH, size - THRESHOLD, NO_CHANGE_LIMIT - size)


def pairs_to_settle(current: Estimate) -> int:
    """Return about how many pairs would give a verdict, if the speedup and noise stay the same."""
    if current.pairs < MIN_PAIRS:
        return 2 * MIN_PAIRS
    needed = _settling_width(current)
    deviation = current.half_width * math.sqrt(current.pairs) / _t_quantile(current.pairs - 1)
    pairs = max(current.pairs + 1, math.floor((1.96 * deviation / needed) ** 2))
    while _t_quantile(pairs - 1) * deviation / math.sqrt(pairs) > needed:
        pairs += 1
    return pairs
