import math

import pytest

from perfadvisor.measure.benchmark.stopping import Action, TimeLeft, next_action
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.stats import Estimate

IN_TIME, LATE = TimeLeft(seconds=60, pair_seconds=2), TimeLeft(seconds=1, pair_seconds=2)
USUAL, GIVEN = Budget(14, strict=False), Budget(14, strict=True)
UNTIL_CLEAR = Budget(14, strict=False, may_gain_much=False, ends_when_clear=True)


def estimate(speedup, half_width, pairs=3, **more):
    return Estimate(math.log(speedup), half_width, pairs, **more)


@pytest.mark.parametrize(
    ("found", "time_left", "budget", "action"),
    [
        # A verdict alone is no reason to stop, but a narrow interval is.
        (estimate(1.1, 0.06), IN_TIME, USUAL, Action.CONTINUE),
        (estimate(1.1, 0.01), IN_TIME, USUAL, Action.STOP),
        (estimate(1.1, 0.01, switched=True), IN_TIME, USUAL, Action.CONTINUE),
        (estimate(0.2, 0.5, pairs=1, is_obvious=True), IN_TIME, USUAL, Action.STOP),
        # Only a budget that the user gave ends it before it has three pairs.
        (estimate(0.9, 0.15, pairs=2), LATE, USUAL, Action.CONTINUE),
        (estimate(0.9, 0.15, pairs=2), LATE, GIVEN, Action.STOP),
        # It is extended once, if it may hide a large gain.
        (estimate(1.05, 0.1), LATE, USUAL, Action.EXTEND),
        (estimate(1.05, 0.1), LATE, GIVEN, Action.STOP),
        (estimate(1.05, 0.1), TimeLeft(1, 2, is_extended=True), USUAL, Action.STOP),
        (estimate(1.03, 0.035), TimeLeft(60, 2, is_extended=True), USUAL, Action.STOP),
        # `optimize` asks only whether there is a gain.
        (estimate(1.3, 0.1), IN_TIME, UNTIL_CLEAR, Action.STOP),
        (estimate(1.15, 0.1), IN_TIME, UNTIL_CLEAR, Action.CONTINUE),
        (estimate(1.15, 0.1), LATE, UNTIL_CLEAR, Action.STOP_AT_DEADLINE),
        (estimate(1.15, 0.2, pairs=2), LATE, UNTIL_CLEAR, Action.CONTINUE),
        (estimate(1.03, 0.2, pairs=2), LATE, UNTIL_CLEAR, Action.STOP),
    ],
)
def test_when_a_benchmark_stops(found, time_left, budget, action):
    assert next_action(found, time_left, budget) is action
