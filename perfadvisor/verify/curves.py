"""Decides whether a loss curve is further from the baseline's than the baseline's reruns are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from perfadvisor.results.base import Numerics
from perfadvisor.results.verify import Curves

Losses = Sequence[float | None]
Values = NDArray[np.float64]
#: The curves are compared by their means over about this many windows, of at least so many steps.
WINDOWS, MIN_WINDOW_STEPS = 100, 4
#: A difference must last this many windows, since a correct run has spikes of its own.
LASTING_WINDOWS = 3
MIN_STEPS = LASTING_WINDOWS * MIN_WINDOW_STEPS
#: The tolerance is MARGIN times the reruns' distance from the baseline, averaged over this many
#: windows on each side.
MARGIN, NEARBY_WINDOWS = 4.0, 2
#: The tolerance also includes these shares of the loss itself, and of the range that it covers.
LOSS_SHARE, RANGE_SHARE = 0.01, 0.001
#: A difference in the last windows has no time to last, so it must be this many tolerances.
END_MARGIN = 3.0


@dataclass(frozen=True)
class Comparison:
    answer: Numerics
    reason: str | None = None
    first_step: int | None = None
    curves: Curves | None = None


def _first_not_finite(losses: Losses) -> int:
    """Return the first step whose loss is NaN or infinite, or the length if there is none."""
    broken = (
        step for step, loss in enumerate(losses) if loss is not None and not np.isfinite(loss)
    )
    return next(broken, len(losses))


def _means(values: Values, starts: NDArray[np.int64]) -> Values:
    sums: Values = np.add.reduceat(values, starts, axis=-1)
    return sums / np.diff([*starts, values.shape[-1]])


def _tolerance(baseline: Values, reruns: Values, size: Values) -> Values:
    squares = ((reruns - baseline) ** 2).mean(axis=0)
    nearby = [
        squares[max(0, i - NEARBY_WINDOWS) : i + NEARBY_WINDOWS + 1].mean()
        for i in range(len(squares))
    ]
    # A few reruns can meet the baseline by chance, so the whole run's spread sets a minimum.
    usual = np.median(np.sqrt(squares) / np.maximum(size, 1e-30))
    spread = np.maximum(np.sqrt(nearby), usual * size)
    allowed: Values = MARGIN * spread + LOSS_SHARE * size + RANGE_SHARE * np.ptp(baseline)
    return allowed


def _first_lasting(gaps: Values, tolerance: Values) -> int | None:
    """Return the first window from which the gap stays beyond the tolerance, in one direction."""
    direction = np.sign(gaps) * (np.abs(gaps) > tolerance)
    for window in np.flatnonzero(direction):
        stretch = direction[window : window + LASTING_WINDOWS]
        ends_far_off = abs(gaps[-1]) > END_MARGIN * tolerance[-1]
        if (stretch == direction[window]).all() and (
            len(stretch) == LASTING_WINDOWS or ends_far_off
        ):
            return int(window)
    return None


def _compare_values(runs: Sequence[Losses], length: int) -> Comparison:
    """Compare the first `length` steps. `runs` are the baseline, the candidate and the reruns."""
    steps = [step for step in range(length) if all(run[step] is not None for run in runs)]
    if len(steps) < MIN_STEPS:
        return Comparison(
            "unclear",
            f"only {len(steps)} steps had a loss in every run, and at least {MIN_STEPS} are needed",
        )
    values = np.array([[run[step] for step in steps] for run in runs], dtype=np.float64)
    width = max(MIN_WINDOW_STEPS, len(steps) // WINDOWS)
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
        shown = min(window + LASTING_WINDOWS, len(starts)) - 1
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
    baseline_runs = [baseline, *reruns]
    baseline_end = min(map(_first_not_finite, baseline_runs))
    candidate_end = _first_not_finite(candidate)
    comparison = _compare_values([baseline, candidate, *reruns], min(baseline_end, candidate_end))
    if comparison.answer == "differs":
        return comparison
    if candidate_end < min(baseline_end, len(candidate)):
        return Comparison(
            "differs",
            f"the loss is not finite at step {candidate_end}",
            candidate_end,
            comparison.curves,
        )
    if any(_first_not_finite(run) < len(run) for run in baseline_runs):
        reason = f"the baseline's own loss is not finite at step {baseline_end}"
        return Comparison("unclear", reason, None, comparison.curves)
    if len(candidate) != len(baseline) and all(len(run) == len(baseline) for run in reruns):
        reason = f"it takes {len(candidate)} steps, but the baseline always takes {len(baseline)}"
        return Comparison("differs", reason, min(baseline_end, candidate_end), comparison.curves)
    return comparison
