"""From rounds to an interval and a verdict. Pure functions.

The unit of evidence is a fresh pair of processes: rounds inside one pair cannot see a process's
own luck. Where both sides share one process, that luck cancels, and a block of rounds stands for
a pair. Everything is computed on logarithms, so that 2× and 0.5× are equally far from 1.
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
SMALL = math.log(1.05)
#: A gain that must not be missed.
LARGE = math.log(1.1)
#: At this half-width or less, no verdict can be `unclear`.
SURE_WIDTH = (SMALL - THRESHOLD) / 2
#: Added to the half-width in one process, whose two sides can still differ in their memory's luck.
IN_PROCESS_MARGIN = 0.005
#: The most by which two identical processes have differed.
MAX_PROCESS_GAP = math.log(1.18)
#: Beyond that luck one pair is enough: given this many rounds, or steps that add up to this long.
OBVIOUS_ROUNDS, OBVIOUS_MS = 6, 1000
#: This many times slower, even one round is.
FAR_SLOWER = 3
#: From this many pairs on, the highest and the lowest are set aside: one stall of the machine
#: would otherwise cost a whole race its verdict.
TRIM_FROM_PAIRS = 8
#: Stands in for a spread that too few values cannot show. `MAX_PROCESS_GAP` is about two of these.
ASSUMED_SPREAD = 0.09


def _t_quantile(freedom: int) -> float:
    """For a 95% interval. SciPy's import would add half a second to every `perfadvisor run`."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


@dataclass(frozen=True)
class Estimate:
    log_speedup: float
    half_width: float
    pairs: int
    #: Every round says the same, by more than any luck.
    is_obvious: bool = False
    #: Both sides ran in one process.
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
        return self.verdict == "unclear" and self.log_speedup + self.half_width > LARGE

    @property
    def why_unclear(self) -> str:
        """Why it is `unclear`."""
        if self.pairs < MIN_PAIRS:
            units = "blocks of rounds" if self.switched else "fresh pairs"
            return f"a change of this size needs {MIN_PAIRS} {units}, and it had {self.pairs}"
        width, needed = math.expm1(self.half_width), math.expm1(_settling_width(self))
        return f"its interval is ±{width:.1%}, and needs to be ±{needed:.1%}"


def verdict_of(log_speedup: float, half_width: float) -> Verdict:
    if log_speedup - half_width > THRESHOLD:
        return "faster"
    if log_speedup + half_width < -THRESHOLD:
        return "slower"
    return "no_change" if abs(log_speedup) + half_width <= SMALL + 1e-12 else "unclear"


def verdict_of_interval(interval: Interval) -> Verdict:
    return verdict_of(math.log(interval.value), math.log(interval.high / interval.value))


def by_pair(rounds: Sequence[Round]) -> list[list[Round]]:
    return [list(group) for _, group in itertools.groupby(rounds, key=lambda round_: round_.pair)]


def _pair_estimate(rounds: Sequence[Round]) -> tuple[float, float]:
    """One pair's log speedup, and the variance that its rounds alone give it."""
    reference = statistics.fmean(each.reference_ms for each in rounds)
    candidate = statistics.fmean(each.candidate_ms for each in rounds)
    before = statistics.fmean(each.reference_work or 1 for each in rounds)
    after = statistics.fmean(each.candidate_work or 1 for each in rounds)
    # A ratio of sums varies as its numerator does, less its denominator.
    gaps = [
        (each.reference_ms / reference - (each.reference_work or 1) / before)
        - (each.candidate_ms / candidate - (each.candidate_work or 1) / after)
        for each in rounds
    ]
    variance = statistics.variance(gaps) / len(gaps) if len(gaps) > 1 else ASSUMED_SPREAD**2
    return math.log(reference / before / (candidate / after)), variance


def half_width(values: Sequence[float], floor: float = 0.0) -> float:
    """Of the 95% interval for the mean of `values`, whose variance is at least `floor`."""
    count = len(values)
    variance = max(statistics.variance(values) if count > 1 else 0.0, floor)
    if count < MIN_PAIRS:
        return 1.96 * math.sqrt((variance + ASSUMED_SPREAD**2) / count)
    return _t_quantile(count - 1) * math.sqrt(variance / count)


def _is_obvious(rounds: Sequence[Round]) -> bool:
    """Beside a CPU hog a few rounds can stall a hundredfold, so a mean would not do."""
    sides = (
        [each.reference_ms / (each.reference_work or 1) for each in rounds],
        [each.candidate_ms / (each.candidate_work or 1) for each in rounds],
    )
    fast, slow = sorted(sides, key=statistics.fmean)
    spent_ms = sum(each.reference_ms + each.candidate_ms for each in rounds)
    enough = spent_ms >= OBVIOUS_MS or len(rounds) >= OBVIOUS_ROUNDS
    least = math.exp(MAX_PROCESS_GAP) if len(rounds) > 1 else FAR_SLOWER
    return enough and min(slow) > least * statistics.median(fast)


def _half_width_of_rounds(rounds: Sequence[Round]) -> float:
    """Two rounds say little of their own spread, so the assumed one counts as two more."""
    pairs = by_pair(rounds)
    seen = sum(_pair_estimate(pair)[1] * len(pair) * (len(pair) - 1) for pair in pairs)
    freedom = len(rounds) - len(pairs) + 2
    variance = (seen + 2 * ASSUMED_SPREAD**2) / freedom
    return _t_quantile(freedom) * math.sqrt(variance / len(rounds))


def estimate(rounds: Sequence[Round], switched: bool = False, is_final: bool = False) -> Estimate:
    """`is_final` if the clock has ended the race, so no narrow interval was waited for."""
    pairs = sorted(map(_pair_estimate, by_pair(rounds)))
    count = len(pairs)
    trimmed = count >= TRIM_FROM_PAIRS
    speedups, variances = zip(*(pairs[1:-1] if trimmed else pairs), strict=True)
    # A few pairs can agree by chance, and stopping on width would select for that. They cannot
    # truly agree better than their own rounds allow.
    floor = statistics.fmean(variances)
    if trimmed:  # Tukey and McLaughlin: the spread is that of the winsorized pairs
        winsorized = statistics.variance([speedups[0], *speedups, speedups[-1]])
        floor = max(floor, winsorized * (count - 1) / (count - 3))
    if count < MIN_PAIRS:
        width = math.hypot(MAX_PROCESS_GAP, _half_width_of_rounds(rounds))
    elif is_final and not trimmed:
        # The floor is known from all rounds, so it need not be widened as if from a few pairs.
        of_rounds = _t_quantile(max(count - 1, len(rounds) - count)) * math.sqrt(floor / count)
        width = max(half_width(speedups), of_rounds)
    else:
        width = math.hypot(half_width(speedups, floor), IN_PROCESS_MARGIN if switched else 0.0)
    return Estimate(statistics.fmean(speedups), width, count, _is_obvious(rounds), switched)


def _settling_width(found: Estimate) -> float:
    size = abs(found.log_speedup)
    return max(SURE_WIDTH, size - THRESHOLD, SMALL - size)


def pairs_to_settle(found: Estimate) -> int:
    """About how many pairs would give a verdict, if the estimate and the noise stay as they are."""
    if found.pairs < MIN_PAIRS:
        return 2 * MIN_PAIRS
    needed = _settling_width(found)
    deviation = found.half_width * math.sqrt(found.pairs) / _t_quantile(found.pairs - 1)
    pairs = max(found.pairs + 1, math.floor((1.96 * deviation / needed) ** 2))
    while _t_quantile(pairs - 1) * deviation / math.sqrt(pairs) > needed:
        pairs += 1
    return pairs
