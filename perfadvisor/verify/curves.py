"""Is a loss curve further from the baseline's than its own reruns are? Pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from perfadvisor.results.base import Numerics
from perfadvisor.results.verify import Curves

Losses = Sequence[float | None]
Values = NDArray[np.float64]
#: The curves are compared by their means over about this many windows, of at least so many steps.
WINDOWS, NARROWEST = 100, 4
#: A difference must last this many windows, since a correct run has spikes of its own.
LASTING = 3
FEWEST_STEPS = LASTING * NARROWEST
#: The candidate may be this many times as far off as the reruns are, in so many windows around.
MARGIN, AROUND = 4.0, 2
#: And further, by these shares of the loss itself, and of all the ground that it covers.
OF_THE_LOSS, OF_THE_RANGE = 0.01, 0.001
#: At the very end there is no time to last, so it takes this many times the tolerance.
GROSS = 3.0


@dataclass(frozen=True)
class Comparison:
    answer: Numerics
    reason: str | None = None
    first_step: int | None = None
    curves: Curves | None = None


def _first_broken(losses: Losses) -> int:
    broken = (
        step for step, loss in enumerate(losses) if loss is not None and not np.isfinite(loss)
    )
    return next(broken, len(losses))


def _means(values: Values, starts: NDArray[np.int64]) -> Values:
    sums: Values = np.add.reduceat(values, starts, axis=-1)
    return sums / np.diff([*starts, values.shape[-1]])


def _tolerance(baseline: Values, reruns: Values, size: Values) -> Values:
    squares = ((reruns - baseline) ** 2).mean(axis=0)
    near = [squares[max(0, at - AROUND) : at + AROUND + 1].mean() for at in range(len(squares))]
    # A few reruns can cross the baseline together by chance, so the whole run has a say too.
    usual = np.median(np.sqrt(squares) / np.maximum(size, 1e-30))
    spread = np.maximum(np.sqrt(near), usual * size)
    allowed: Values = MARGIN * spread + OF_THE_LOSS * size + OF_THE_RANGE * np.ptp(baseline)
    return allowed


def _first_lasting(gaps: Values, tolerance: Values) -> int | None:
    side = np.sign(gaps) * (np.abs(gaps) > tolerance)
    for window in np.flatnonzero(side):
        stretch = side[window : window + LASTING]
        is_gross = abs(gaps[-1]) > GROSS * tolerance[-1]
        if (stretch == side[window]).all() and (len(stretch) == LASTING or is_gross):
            return int(window)
    return None


def _compare_values(runs: Sequence[Losses], length: int) -> Comparison:
    """`runs` are the baseline, the candidate and the reruns."""
    steps = [step for step in range(length) if all(run[step] is not None for run in runs)]
    if len(steps) < FEWEST_STEPS:
        return Comparison(
            "unclear",
            f"{len(steps)} steps had a loss in every run, and at least {FEWEST_STEPS} are needed",
        )
    values = np.array([[run[step] for step in steps] for run in runs], dtype=np.float64)
    width = max(NARROWEST, len(steps) // WINDOWS)
    starts = np.arange(len(steps) // width) * width
    means, size = _means(values, starts), _means(np.abs(values[0]), starts)
    tolerance = _tolerance(means[0], means[2:], size)
    baseline, candidate, *reruns = means.tolist()
    curves = Curves(
        steps=[steps[start] for start in starts],
        baseline=baseline,
        candidate=candidate,
        reruns=reruns,
        tolerance=tolerance.tolist(),
    )
    if (window := _first_lasting(means[1] - means[0], tolerance)) is not None:
        beyond = np.abs(values[1] - values[0])[starts[window] :] > tolerance[window]
        step = steps[starts[window] + int(beyond.argmax())]
        shown = min(window + LASTING, len(starts)) - 1
        reason = (
            f"the loss leaves the baseline's at step {step}: by step {curves.steps[shown]} it is "
            f"{candidate[shown]:.4g}, where the baseline has {baseline[shown]:.4g} ± "
            f"{tolerance[shown]:.2g}"
        )
        return Comparison("differs", reason, step, curves)
    if np.median(tolerance) > max(np.median(size), np.ptp(np.percentile(baseline, [5, 95]))):
        reason = "the baseline's reruns are so far apart that twice the loss would pass too"
        return Comparison("unclear", reason, None, curves)
    return Comparison("same", None, None, curves)


def compare(baseline: Losses, candidate: Losses, reruns: Sequence[Losses]) -> Comparison:
    own = [baseline, *reruns]
    sound, broken = min(map(_first_broken, own)), _first_broken(candidate)
    found = _compare_values([baseline, candidate, *reruns], min(sound, broken))
    if found.answer == "differs":
        return found
    if broken < min(sound, len(candidate)):
        return Comparison(
            "differs", f"the loss is not finite at step {broken}", broken, found.curves
        )
    if any(_first_broken(run) < len(run) for run in own):
        reason = f"the baseline's own loss is not finite at step {sound}"
        return Comparison("unclear", reason, None, found.curves)
    if len(candidate) != len(baseline) and all(len(run) == len(baseline) for run in reruns):
        reason = f"it takes {len(candidate)} steps, and the baseline always {len(baseline)}"
        return Comparison("differs", reason, min(sound, broken), found.curves)
    return found
