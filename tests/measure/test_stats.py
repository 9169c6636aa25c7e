import math
import random

import pytest
from helpers import make_rounds
from hypothesis import given
from hypothesis import strategies as st

from perfadvisor.measure import stats
from perfadvisor.measure.benchmark.stopping import is_precise

times = st.floats(0.01, 1e4)
pairs = st.lists(st.lists(st.tuples(times, times), min_size=1, max_size=6), min_size=1, max_size=6)


def test_the_interval_is_students_over_pairs():
    found = stats.estimate(make_rounds([[(100, ms)] * 2 for ms in (80, 90, 100)]))
    assert found.interval.model_dump() == pytest.approx(
        {"value": 1.1157, "low": 0.8455, "high": 1.4723}, abs=1e-3
    )


def test_step_times_are_means_because_loader_workers_deliver_in_bursts():
    found = stats.estimate(make_rounds([[(60, 116), (60, 2), (60, 2), (60, 120)]] * 3))
    assert found.interval.value == pytest.approx(1)


def test_one_lucky_pair_proves_nothing_however_steady_its_rounds():
    assert stats.estimate(make_rounds([[(118, 100)] * 500] * 2)).verdict == "unclear"


def test_a_large_gain_is_settled_by_one_pair_if_every_round_shows_it():
    assert stats.estimate(make_rounds([[(1205, 660), (1190, 640)]])).verdict == "faster"
    assert stats.estimate(make_rounds([[(1205, 660)]])).verdict == "unclear"
    assert stats.estimate(make_rounds([[(200, 100)] * 40 + [(100, 100)]])).verdict == "unclear"


def test_a_rung_several_times_slower_is_settled_by_one_pair():
    assert stats.estimate(make_rounds([[(400, 7000)]])).verdict == "slower"


def test_rounds_that_stall_beside_a_cpu_hog_are_not_taken_for_that():
    assert stats.estimate(make_rounds([[(7, 7), (7, 400), (8, 300)] * 4])).verdict == "unclear"
    assert stats.estimate(make_rounds([[(6, 300), (6, 280)]])).verdict == "unclear"


def test_one_stalled_pair_among_many_does_not_cost_the_verdict():
    steady = [[(100, 110 + number / 10)] * 2 for number in range(9)]
    found = stats.estimate(make_rounds([*steady, [(100, 110), (300, 110)]]))
    assert found.verdict == "slower" and is_precise(found)


def test_pairs_that_agree_by_chance_do_not_narrow_the_interval():
    assert not is_precise(stats.estimate(make_rounds([[(100, 80), (100, 120)]] * 3)))


@given(pairs)
def test_swapping_the_sides_mirrors_the_interval(data):
    found = stats.estimate(make_rounds(data))
    mirrored = stats.estimate(make_rounds([[(b, a) for a, b in pair] for pair in data]))
    assert found.interval.low <= found.interval.value <= found.interval.high
    assert found.interval.low == pytest.approx(1 / mirrored.interval.high)


@given(pairs, st.floats(0.1, 10))
def test_drift_that_hits_both_sides_of_a_pair_changes_nothing(data, drift):
    drifted = [[(a * drift, b * drift) for a, b in data[0]], *data[1:]]
    before, after = (stats.estimate(make_rounds(each)) for each in (data, drifted))
    assert after.log_speedup == pytest.approx(before.log_speedup, abs=1e-9)
    assert after.half_width == pytest.approx(before.half_width, abs=1e-6)


@given(st.floats(-1, 1), st.floats(0, 0.5), st.integers(1, 30))
def test_a_verdict_agrees_with_its_interval(speedup, width, count):
    found = stats.Estimate(speedup, width, count)
    interval = found.interval
    if found.verdict == "faster":
        assert interval.low > 1.02 and count >= 3
    if found.verdict == "slower":
        assert interval.high < 1 / 1.02
    if found.verdict == "no_change":
        assert interval.low >= 1 / 1.0501 and interval.high <= 1.0501
    if is_precise(found):
        assert found.verdict != "unclear"
    if found.verdict == "unclear":
        assert stats.pairs_to_settle(found) > count


@given(st.floats(-0.07, 0.07), st.floats(-0.07, 0.07), st.floats(0, 0.1))
def test_a_small_effect_does_not_stop_a_benchmark_sooner(one, other, width):
    assert is_precise(stats.Estimate(one, width, 3)) == is_precise(stats.Estimate(other, width, 3))


@pytest.mark.parametrize(("spread", "noise"), [(0.005, 0.03), (0.01, 0.03), (0.03, 0.03), (0, 0.2)])
def test_stopping_early_keeps_the_error_rate(spread, noise):
    generator = random.Random(0)
    covered = wrong = 0
    for _ in range(300):
        rounds = []
        for pair in range(12):
            level = math.exp(generator.gauss(0, spread))
            times = [(100, 100 * level * (1 + generator.gauss(0, noise))) for _ in range(8)]
            rounds += make_rounds([*[[]] * pair, times])
            if is_precise(found := stats.estimate(rounds)):
                break
        covered += found.interval.low <= 1 <= found.interval.high
        wrong += found.verdict in ("faster", "slower")
    assert covered >= 0.9 * 300
    assert wrong <= 300 / 50
