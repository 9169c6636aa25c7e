"""How long each piece of a ladder takes, from what the survey's start and steps took."""

from collections.abc import Sequence
from dataclasses import dataclass

from perfadvisor.measure.stats import MIN_BLOCKS, MIN_PAIRS
from perfadvisor.measure.survey import Survey
from perfadvisor.results.cards import Card

#: Without --budget, the most that a race gets if its steps and starts are short.
SCREEN_SECONDS, RACE_SECONDS = 8.0, 14.0
#: A rung that the user named gets this many times as long.
NAMED_FACTOR = 2.5
#: Some races are precise before their time is up.
USUAL_SHARE = 0.9
#: Compiling takes about this many cold starts of the training, both being Python's and the disk's.
COMPILE_STARTS, MOST_COMPILE_SECONDS = 8, 120
#: The steps of one block of rounds; of warming both sides up; and of one short fresh pair.
BLOCK_STEPS, WARM_UP_STEPS, PAIR_STEPS = 6, 2, 8


@dataclass(frozen=True)
class Cost:
    #: What comes before any timing, or after it.
    fixed: float
    #: The race's least for a verdict on a large gain, and its allowance.
    least: float
    allowed: float

    @property
    def expected(self) -> float:
        return self.fixed + USUAL_SHARE * self.allowed


@dataclass
class Forecast:
    survey: Survey

    @property
    def check_seconds(self) -> float:
        survey = self.survey
        return survey.restart_seconds + (survey.lead_steps + 2) * survey.step_seconds

    @property
    def compile_seconds(self) -> float:
        return min(MOST_COMPILE_SECONDS, COMPILE_STARTS * self.survey.start_seconds)

    def fresh_race(self, is_named: bool = False) -> Cost:
        survey = self.survey
        pair = 2 * survey.restart_seconds + PAIR_STEPS * survey.step_seconds + 0.5
        return Cost(
            0.0, pair, max(RACE_SECONDS * (NAMED_FACTOR if is_named else 1), MIN_PAIRS * pair)
        )

    def rung(self, card: Card, switches: bool, is_named: bool = False) -> Cost:
        fixed = self.check_seconds * (2 if card.computes_in else 1)
        fixed += self.compile_seconds if card.slow_start else 0.0
        if card.choice is None:
            fixed += len(self.survey.answer(card).choices) * (self.check_seconds + 1)
        if not switches:
            race = self.fresh_race(is_named)
            return Cost(fixed, race.least, race.allowed)
        step = self.survey.step_seconds
        usual = SCREEN_SECONDS * (NAMED_FACTOR if is_named else 1)
        slow = (WARM_UP_STEPS + BLOCK_STEPS * (MIN_BLOCKS if is_named else MIN_PAIRS + 1)) * step
        return Cost(fixed, (WARM_UP_STEPS + BLOCK_STEPS) * step + 0.5, max(usual, slow))


def share_of(left: float, own: Cost, later: Sequence[Cost]) -> float:
    """Of the seconds `left` of a budget, those for the race of `own`."""
    every = [own, *later]
    racing = left - sum(cost.fixed for cost in every)
    return max(own.least, racing * own.allowed / sum(cost.allowed for cost in every))
