"""Switches an optimization on for a few steps, where a trace cannot say what it would gain."""

import math
import re
import statistics
import time
from pathlib import Path

from perfadvisor.advisor.live.study import Trial
from perfadvisor.measure.side import Side
from perfadvisor.measure.whole_run import watch_steps
from perfadvisor.protocol import Answer, Status, Switch
from perfadvisor.results.cards import Card

TRIAL_SECONDS, _TURN_SECONDS = 1.8, 0.12
#: Of each side: in a turn, in all, and before a trial that shows no gain is given up.
_MOST_IN_A_TURN, _FEWEST_STEPS, _ENOUGH_STEPS = 4, 2, 12
#: So few steps cannot tell a smaller share from luck, whatever their own spread is.
_LUCK = 0.05
_PHASES = ("forward", "backward")


def is_worth_a_trial(card: Card, answer: Answer, status: Status) -> bool:
    """Those that act on the two passes. On a GPU, the kernels' names tell without one."""
    if not (card.is_built_in and answer.switches and "script" in card.default_for):
        return False
    if card.slow_start or card.goal != "speed" or not set(card.saves) & set(_PHASES):
        return False
    if status.device == "cuda":
        return card.changes == "nothing"
    # Without the instructions, one step in 16 bits could take a minute.
    return not card.computes_in or bool(re.search(r"bf16\b", Path("/proc/cpuinfo").read_text()))


def _turn(side: Side, specs: list[Card], steps: int) -> list[float]:
    side.worker.ask(Switch([card.spec for card in specs]), side.timeouts.seconds(specs))
    laps = watch_steps(side, steps)[0].laps
    return [sum(lap.phases.get(name, 0.0) for name in _PHASES) for lap in laps]


def try_briefly(side: Side, card: Card, step_seconds: float) -> Trial | None:
    """None unless it seems to gain."""
    steps = max(1, min(_MOST_IN_A_TURN, round(_TURN_SECONDS / step_seconds)))
    until = time.monotonic() + TRIAL_SECONDS
    _turn(side, [card], 1)  # which sets up its kernels
    on: list[float] = []
    off: list[float] = []
    while len(on) < _FEWEST_STEPS or (time.monotonic() < until and len(on) < 3 * _ENOUGH_STEPS):
        on += _turn(side, [card], steps)
        off += _turn(side, [], steps)
        is_behind = len(on) >= _ENOUGH_STEPS and statistics.median(on) > statistics.median(off)
        if is_behind or min(on) > 2 * max(off):
            return None
    usual = statistics.median(off)
    saved = 1 - statistics.median(on) / usual
    spread = math.hypot(statistics.stdev(on), statistics.stdev(off)) / usual
    error = max(_LUCK / 2, spread / math.sqrt(len(on)))
    return Trial(saved, min(1.0, saved + _LUCK + 2 * error), len(on)) if saved > error else None
