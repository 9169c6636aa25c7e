"""From rounds to an interval and a verdict. Pure functions.

The unit of evidence is a fresh pair of processes: rounds inside one pair cannot see a process's
own luck. Everything is computed on logarithms, so that 2× and 0.5× are equally far from 1.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from perfadvisor.results.base import Interval, Verdict
from perfadvisor.results.races import Round

MIN_PAIRS = 3
#: `faster` and `slower` need the whole interval beyond this.
THRESHOLD = math.log(1.02)
#: `no_change` needs the whole interval within this.
SMALL = math.log(1.05)
#: Measuring stops at this half-width, at which no verdict can be `unclear`.
ENOUGH = (SMALL - THRESHOLD) / 2
#: This many times slower in every round, no luck explains it, and one pair is enough: given this
#: many rounds, or steps that add up to this long.
FAR_SLOWER, FAR_SLOWER_ROUNDS, FAR_SLOWER_MS = 3, 6, 1000
#: From this many pairs on, the highest and the lowest are set aside: one stall of the machine
#: would otherwise cost a whole race its verdict.
TRIM_FROM_PAIRS = 8
#: Stands in for the spread between processes until three pairs can measure it. Identical
#: processes have differed by up to 18%, about two such deviations.
ASSUMED_LUCK = 0.09


@dataclass(frozen=True)
class Estimate:
    log_speedup: float
    half_width: float
    pairs: int
    #: Several times slower in every single round.
    is_far_slower: bool = False

    @property
    def interval(self) -> Interval:
        low, high = self.log_speedup - self.half_width, self.log_speedup + self.half_width
        return Interval(value=math.exp(self.log_speedup), low=math.exp(low), high=math.exp(high))

    @property
    def is_precise(self) -> bool:
        """The stopping rule looks at the width alone: stopping on significance inflates errors."""
        return self.pairs >= MIN_PAIRS and self.half_width <= ENOUGH

    @property
    def verdict(self) -> Verdict:
        if self.pairs < MIN_PAIRS:
            return "slower" if self.is_far_slower else "unclear"
        return verdict_of(self.log_speedup, self.half_width)


def verdict_of(log_speedup: float, half_width: float) -> Verdict:
    if log_speedup - half_width > THRESHOLD:
        return "faster"
    if log_speedup + half_width < -THRESHOLD:
        return "slower"
    return "no_change" if abs(log_speedup) + half_width <= SMALL + 1e-12 else "unclear"


def by_pair(rounds: Sequence[Round]) -> list[list[Round]]:
    return [list(group) for _, group in itertools.groupby(rounds, key=lambda round_: round_.pair)]


def _pair_estimate(rounds: Sequence[Round]) -> tuple[float, float]:
    """One pair's log speedup, and the variance that its rounds alone give it."""
    reference = statistics.fmean(each.reference_ms for each in rounds)
    candidate = statistics.fmean(each.candidate_ms for each in rounds)
    gaps = [each.reference_ms / reference - each.candidate_ms / candidate for each in rounds]
    variance = statistics.variance(gaps) / len(gaps) if len(gaps) > 1 else ASSUMED_LUCK**2
    return math.log(reference / candidate), variance


def half_width(values: Sequence[float], floor: float = 0.0) -> float:
    """Of the 95% interval for the mean of `values`, whose variance is at least `floor`."""
    count = len(values)
    variance = max(statistics.variance(values) if count > 1 else 0.0, floor)
    if count < MIN_PAIRS:
        return 1.96 * math.sqrt((variance + ASSUMED_LUCK**2) / count)
    return float(stdtrit(count - 1, 0.975)) * math.sqrt(variance / count)


def _is_far_slower(rounds: Sequence[Round]) -> bool:
    """Beside a CPU hog a few rounds can stall a hundredfold, so a mean would not do."""
    best = min(each.candidate_ms for each in rounds)
    usual = statistics.median(each.reference_ms for each in rounds)
    spent_ms = sum(each.candidate_ms for each in rounds)
    enough = spent_ms >= FAR_SLOWER_MS or len(rounds) >= FAR_SLOWER_ROUNDS
    return enough and best > FAR_SLOWER * usual


def estimate(rounds: Sequence[Round]) -> Estimate:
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
    mean, width = statistics.fmean(speedups), half_width(speedups, floor)
    return Estimate(mean, width, count, _is_far_slower(rounds) and mean + width < -THRESHOLD)


def pairs_to_settle(found: Estimate) -> int:
    """About how many pairs would give a verdict, if the estimate and the noise stay as they are."""
    if found.pairs < MIN_PAIRS:
        return 2 * MIN_PAIRS
    size = abs(found.log_speedup)
    needed = max(ENOUGH, size - THRESHOLD, SMALL - size)
    deviation = found.half_width * math.sqrt(found.pairs) / float(stdtrit(found.pairs - 1, 0.975))
    pairs = max(found.pairs + 1, math.floor((1.96 * deviation / needed) ** 2))
    while float(stdtrit(pairs - 1, 0.975)) * deviation / math.sqrt(pairs) > needed:
        pairs += 1
    return pairs
