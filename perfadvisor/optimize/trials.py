"""Brief trials, which only choose the stack. Nothing that they time is reported, or confirms it."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.survey import Survey
from perfadvisor.measure.turns import Pace, Turn
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.results.cards import Card

TRIAL_SECONDS, TURN_SECONDS = 2.5, 0.1
FEWEST_ROUNDS, MOST_ROUNDS = 2, 12
#: Each side's first step after a switch, and the fewest rounds.
FEWEST_STEPS = 1 + 2 * FEWEST_ROUNDS


def _seconds(turn: Turn, card: Card) -> float:
    """Of the phases that it acts on, since the others only add noise."""
    phases = card.saves if card.is_built_in and "data" not in card.saves else None
    own = sum(turn.phases.get(name, 0.0) for name in phases) if phases else turn.seconds
    return own / turn.steps


@dataclass
class Trials:
    runner: Runner
    survey: Survey

    def switches(self, stack: Sequence[Card]) -> bool:
        return all(self.survey.switches(card) and not card.slow_start for card in stack)

    def cost(self, card: Card) -> float:
        """In seconds."""
        step, restart = self.survey.step_seconds, self.survey.restart_seconds
        if self.switches([card]):
            return max(TRIAL_SECONDS, FEWEST_STEPS * step)
        return 2 * restart + max(TRIAL_SECONDS, 12 * step)

    def share_saved(self, below: Sequence[Card], card: Card) -> float:
        """Of a step. Raises `WorkerFailed`."""
        if not self.switches([card]):
            budget = Budget(self.cost(card), strict=True)
            return 1 - 1 / self.runner.race(below, [*below, card], budget).estimate.interval.value
        below = [each for each in below if self.switches([each])]
        while True:
            try:
                return self._switched(below, card)
            except WorkerFailed as failure:
                self.runner.rest()
                if not self.runner.timeouts.learn_length(failure):
                    raise

    def _switched(self, below: list[Card], card: Card) -> float:
        steps = round(TURN_SECONDS / self.survey.step_seconds)
        pace = Pace(max(1, min(steps, self.runner.timeouts.step_limit // 8)))
        first = self.runner.resident(1 + 2 * FEWEST_ROUNDS * pace.steps)
        off, on = (replace(first, stack=s, warm_up=[], turns=[]) for s in (below, [*below, card]))
        on.turn(Pace(1), lead_in_after_switch=False)  # which sets up its kernels
        until = time.monotonic() + TRIAL_SECONDS
        for number in range(MOST_ROUNDS):
            has_room = first.has_room_for(replace(pace, steps=2 * pace.steps))
            if number and (not has_room or (number >= FEWEST_ROUNDS and time.monotonic() > until)):
                break
            # On, off, off, on: a drift then favours neither.
            for side in (off, on) if number % 2 else (on, off):
                side.turns.append(side.turn(pace, lead_in_after_switch=False))
            if _seconds(on.turns[-1], card) > 3 * _seconds(off.turns[-1], card):
                break
        before, after = (statistics.median(_seconds(t, card) for t in s.turns) for s in (off, on))
        return (before - after) / statistics.median(turn.step_seconds for turn in off.turns)
