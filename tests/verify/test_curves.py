import math

import numpy as np
import pytest

from perfadvisor.verify.curves import compare
from perfadvisor.verify.verifier import whole_speedup

STEPS = np.arange(1000)
FALLING = 0.3 + 2 * np.exp(-STEPS / 200)


def run(seed, noise=0.02, drift=0.0):
    """Each step's own noise, and a chaotic part that wanders."""
    generator = np.random.default_rng(seed)
    wander = np.cumsum(generator.normal(0, drift, len(STEPS)))
    return FALLING * np.exp(generator.normal(0, noise, len(STEPS)) + wander)


def judged(candidate, reruns=5, first=0, **noise):
    own = [list(run(first + seed, **noise)) for seed in range(1 + reruns)]
    return compare(own[0], list(candidate), own[1:])


@pytest.mark.parametrize("drift", [0, 0.001])
def test_a_run_like_the_reruns_is_hardly_ever_called_different(drift):
    answers = [
        judged(run(n + 9, drift=drift), first=n, drift=drift).answer for n in range(0, 2000, 10)
    ]
    assert answers.count("same") >= 198


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_a_late_change_is_found_at_its_step(factor):
    found = judged(run(9) * np.where(STEPS >= 600, factor, 1))
    assert found.answer == "differs" and 600 <= found.first_step < 610
    assert f"at step {found.first_step}" in found.reason


def test_one_spike_is_no_difference_unless_the_run_ends_in_it():
    assert judged(run(9) * np.where(STEPS // 10 == 50, 3, 1)).answer == "same"
    assert judged(run(9) * np.where(STEPS >= 990, 3, 1)).first_step == 990


def test_nan_and_an_early_end_differ_at_their_step():
    assert judged(np.where(STEPS >= 3, math.nan, run(9))).first_step == 3
    found = judged(run(9)[:700])
    assert (found.answer, found.first_step) == ("differs", 700)


def test_a_baseline_that_cannot_judge_gives_unclear():
    broken = [1.0] * 50 + [math.inf] * 50
    assert "not finite at step 50" in compare(broken, broken, [broken] * 2).reason
    assert "at least 12" in compare([1.0] * 5, [1.0] * 5, [[1.0] * 5] * 2).reason
    assert compare([None] * 99, [None] * 99, [[None] * 99] * 2).answer == "unclear"
    assert judged(run(9, noise=3), noise=3).answer == "unclear"


def test_one_whole_run_shows_only_a_gain_beyond_the_variance_between_processes():
    assert whole_speedup([10, 10, 10], 8.7).verdict == "unclear"
    assert whole_speedup([19, 10, 10], 6).verdict == "unclear"
    found = whole_speedup([11, 10, 9.9], 5)
    assert (found.verdict, found.interval.value) == ("faster", pytest.approx(2))
