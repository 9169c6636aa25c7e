"""How long each piece of a ladder takes, from what the survey's start and steps took."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from perfadvisor.measure.stats import MIN_PAIRS
from perfadvisor.measure.survey import Survey
from perfadvisor.results.cards import Card

#: Without --budget, the most that a race gets if its steps and starts are short.
SCREEN_SECONDS, RACE_SECONDS = 8.0, 14.0
#: Some races are precise before their time is up, and some get more.
USUAL_SHARE = 1.15
#: Of any race. It also has one pair or block, however long that takes.
FEWEST_SECONDS = 1.5
#: Compiling is mostly Python's work, as a start is: these seconds, and this many cold starts.
COMPILE_SECONDS, COMPILE_STARTS, MOST_COMPILE_SECONDS = 20, 4, 120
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
        return min(
            MOST_COMPILE_SECONDS, COMPILE_SECONDS + COMPILE_STARTS * self.survey.start_seconds
        )

    def fresh_race(self) -> Cost:
        survey = self.survey
        pair = 2 * survey.restart_seconds + PAIR_STEPS * survey.step_seconds + 0.5
        return Cost(0.0, pair, max(RACE_SECONDS, MIN_PAIRS * pair))

    def rung(self, card: Card, switches: bool) -> Cost:
        fixed = self.check_seconds * (2 if card.computes_in else 1)
        fixed += self.compile_seconds if card.slow_start else 0.0
        if card.choice is None:
            fixed += len(self.survey.answer(card).choices) * (self.check_seconds + 1)
        if not switches:
            return replace(self.fresh_race(), fixed=fixed)
        block, warm_up = (
            steps * self.survey.step_seconds for steps in (BLOCK_STEPS, WARM_UP_STEPS)
        )
        return Cost(
            fixed, warm_up + block + 0.5, max(SCREEN_SECONDS, warm_up + (MIN_PAIRS + 1) * block)
        )


def share_of(left: float, own: Cost, later: Sequence[Cost]) -> float:
    """Of the seconds `left` of a budget, those for the race of `own`."""
    every = [own, *later]
    racing = left - sum(cost.fixed for cost in every)
    return max(FEWEST_SECONDS, racing * own.allowed / sum(cost.allowed for cost in every))
