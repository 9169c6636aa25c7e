"""Brief trials, which only choose the stack. Nothing that they time is reported, or confirms it."""

import statistics
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.survey import Survey
from perfadvisor.measure.turns import Pace, Turn
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.results.cards import Card

TRIAL_SECONDS, TURN_SECONDS = 2.5, 0.1
FEWEST_ROUNDS, MOST_ROUNDS = 2, 12
#: Fewer rounds cannot show their own spread, and the two sides get different batches.
ROUNDS_FOR_A_SPREAD, SPREAD_OF_BATCHES = 3, 0.25
#: Each side's first step after a switch, and the fewest rounds.
FEWEST_STEPS = 1 + 2 * FEWEST_ROUNDS


class Reading(NamedTuple):
    """A share of the step that was saved, and its standard error."""

    share: float
    error: float

    def weighed_with(self, guess: float) -> float:
        """A few noisy steps must not overrule a likely gain. Guesses are high, and very rough."""
        trust = guess**2 / (guess**2 + self.error**2) if guess and self.error else 1.0
        return trust * self.share + (1 - trust) * guess / 2


def _saved(before: Sequence[Turn], after: Sequence[Turn], changed: Sequence[Card]) -> float:
    """Seconds of a step. Phases that the change does not act on would only add noise."""

    def saved_in(phases: Collection[str]) -> float:
        def seconds(turn: Turn) -> float:
            return sum(each for name, each in turn.phases.items() if name in phases) / turn.steps

        return statistics.median(map(seconds, before)) - statistics.median(map(seconds, after))

    in_all = saved_in({name for turn in (*before, *after) for name in turn.phases})
    if not all(card.is_built_in and card.saves for card in changed):
        return in_all
    phases = {name for card in changed for name in card.saves}
    # Loading in the background may take from the other phases what it saves in its own.
    return min(saved_in(phases), in_all) if "data" in phases else saved_in(phases)


@dataclass
class Trials:
    runner: Runner
    survey: Survey
    #: The two stacks of each trial so far.
    made: list[tuple[list[Card], list[Card]]] = field(default_factory=list)

    def switches(self, stack: Sequence[Card]) -> bool:
        return all(self.survey.switches(card) and not card.slow_start for card in stack)

    def cost(self, changed: Sequence[Card]) -> float:
        """In seconds."""
        survey, step = self.survey, self.survey.step_seconds
        if self.switches(changed):
            return max(TRIAL_SECONDS, FEWEST_STEPS * step)
        is_cold = any(card.is_tried for card in changed)
        start = survey.start_seconds if is_cold else survey.restart_seconds
        return 2 * start + max(TRIAL_SECONDS, 12 * step)

    def share_saved(self, before: list[Card], after: list[Card]) -> Reading:
        """Raises `WorkerFailed`."""
        self.made.append((before, after))
        changed = [card for card in (*before, *after) if (card in before) != (card in after)]
        if not self.switches(changed):
            budget = Budget(self.cost(changed), strict=True)
            found = self.runner.race(before, after, budget).estimate
            return Reading(1 - 1 / found.interval.value, found.half_width / 2)
        stacks = [[card for card in stack if self.switches([card])] for stack in (before, after)]
        while True:
            try:
                return self._switched(stacks, changed)
            except WorkerFailed as failure:
                self.runner.rest()
                if not self.runner.timeouts.learn_length(failure):
                    raise

    def _switched(self, stacks: list[list[Card]], changed: list[Card]) -> Reading:
        steps = round(TURN_SECONDS / self.survey.step_seconds)
        pace = Pace(max(1, min(steps, self.runner.timeouts.step_limit // 8)))
        first = self.runner.resident(1 + 2 * FEWEST_ROUNDS * pace.steps)
        off, on = (replace(first, stack=s, warm_up=[], turns=[]) for s in stacks)
        on.turn(Pace(1), lead_in_after_switch=False)  # which sets up its kernels
        until = time.monotonic() + TRIAL_SECONDS
        for number in range(MOST_ROUNDS):
            has_room = first.has_room_for(replace(pace, steps=2 * pace.steps))
            if number and (not has_room or (number >= FEWEST_ROUNDS and time.monotonic() > until)):
                break
            # On, off, off, on: a drift then favours neither.
            for side in (off, on) if number % 2 else (on, off):
                side.turns.append(side.turn(pace, lead_in_after_switch=False))
            if on.turns[-1].step_seconds > 3 * max(turn.step_seconds for turn in off.turns):
                break
        step = statistics.median(turn.step_seconds for turn in off.turns)
        rounds = [
            _saved([a], [b], changed) / step for a, b in zip(off.turns, on.turns, strict=True)
        ]
        is_few = len(rounds) < ROUNDS_FOR_A_SPREAD
        spread = SPREAD_OF_BATCHES if is_few else statistics.stdev(rounds)
        return Reading(_saved(off.turns, on.turns, changed) / step, spread / len(rounds) ** 0.5)
