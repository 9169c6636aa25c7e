"""Which rung comes next, which is not worth its time, and how long each may take."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from perfadvisor.measure.budget import Budget, rounded_up
from perfadvisor.measure.policy import prospects
from perfadvisor.measure.policy.forecast import Cost, Forecast, share_of
from perfadvisor.measure.policy.standing import Standing
from perfadvisor.measure.policy.trials import Trials
from perfadvisor.measure.race import Outcome
from perfadvisor.measure.stats import LARGE
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.cards import Card
from perfadvisor.results.races import Rung

LONE_BASELINE_SECONDS = 3
#: Few races go on for more than this many times their usual time, whatever the budget.
AMPLE = 3


@dataclass
class Schedule:
    standing: Standing
    trials: Trials
    budget: Budget
    named: Collection[str]
    may_reorder: bool
    later_races: int

    def __post_init__(self) -> None:
        self.forecast = Forecast(self.trials.survey)
        self.is_script = self.trials.runner.target.kind == "script"
        done = {rung.name for rung in self.standing.result.rungs[1:]}
        self.waiting = [card for card in self.standing.cards if card.name not in done]

    def begin(self) -> None:
        """Notes the whole plan, from which an `unclear` rung's advice is worked out."""
        self.wanted, self.races = self.seconds_wanted(), len(self.costs_ahead())

    def cost(self, card: Card) -> Cost:
        switches = self.trials.runner.switch_plan([], [card]) is not None
        return self.forecast.rung(card, switches)

    def _will_race(self, card: Card) -> bool:
        return not (self.trials.survey.settles(card) or self.why_left_out(card))

    def costs_ahead(self, after: Card | None = None) -> list[Cost]:
        """Of the waiting rungs, the total, and what follows that. `after` is about to race."""
        waiting = list(filter(self._will_race, self.waiting))
        racing = [*waiting, *filter(None, [after])]
        raced = [rung for rung in self.standing.result.rungs if rung.speedup]
        is_lone_race = len(racing) == 1 and not raced and not self.trials.survey.switches(racing[0])
        totals = self.later_races + bool((racing or raced) and not is_lone_race)
        return [*map(self.cost, waiting), *[self.forecast.fresh_race()] * totals]

    def seconds_left(self) -> float:
        expected = sum(cost.expected for cost in self.costs_ahead()) or LONE_BASELINE_SECONDS
        if not self.budget.strict:
            return expected
        # Races take what a budget gives them, unless they are precise sooner.
        room = self.trials.runner.timeouts.deadline - self.budget.began - self.budget.spent()
        least = min(room, self.seconds_for_a_verdict())
        return max(least, min(AMPLE * expected, self.budget.left()))

    def seconds_wanted(self) -> float:
        """The budget under which nothing is cut short."""
        return self.budget.spent() + sum(c.fixed + c.allowed for c in self.costs_ahead())

    def seconds_for_a_verdict(self) -> float:
        costs = map(self.cost, filter(self._will_race, self.waiting))
        return min((cost.fixed + cost.least for cost in costs), default=0.0)

    def budget_for(self, cost: Cost, later: Sequence[Cost], card: Card | None = None) -> Budget:
        if not self.budget.strict:
            own = Budget(cost.allowed, strict=False)
            if card:
                own.is_thorough = card.name in self.named
                most = prospects.most_saved(card, self._phases())
                own.may_gain_much = most > -math.expm1(-LARGE)
            return own
        # What cannot be afforded at all claims no share.
        later = [each for each in later if each.fixed + each.least < self.budget.left()]
        return Budget(share_of(self.budget.left(), cost, later), strict=True)

    def no_time(self, card: Card) -> Rung:
        # The plan may have been too hopeful, and a budget that has just failed is no advice.
        wanted = self.wanted if self.wanted > self.budget.seconds else 2 * self.budget.seconds
        reason = f"not measured: no time was left; {self.suggest(wanted)}"
        return Rung(name=card.name, verdict="unclear", choice=card.choice, reason=reason)

    def what_would_settle(self, outcome: Outcome) -> str:
        """With the --budget under which every race gets the time that this one needs."""
        more = self.races * outcome.lacking_seconds
        if not self.budget.strict:
            more += self.wanted - self.budget.spent()
        so_far = max(self.budget.seconds, self.budget.spent())
        advice = self.suggest(so_far + max(more, outcome.lacking_seconds))
        return f"{outcome.estimate.lack}; {advice}"

    def suggest(self, seconds: float) -> str:
        """The result names one budget, the largest that any rung needs."""
        result = self.standing.result
        result.suggested_budget = max(result.suggested_budget or 0, rounded_up(seconds))
        return "it needs a larger --budget"

    def _phases(self) -> dict[str, float]:
        figures = self.trials.levels.of(self.standing.kept())
        return (figures and figures.phases_ms) or self.trials.survey.phases

    def why_left_out(self, card: Card) -> str | None:
        is_required = any(
            card in prerequisites(other, self.standing.cards) for other in self.standing.cards
        )
        if card.name in self.named or not self.is_script or is_required:
            return None
        survey, phases = self.trials.survey, self._phases()
        share, steps = prospects.likely_share(card, phases), self.standing.result.total_steps
        return (
            prospects.too_slow(card, survey)
            or prospects.too_short(card, phases)
            or prospects.cannot_pay_back(card, survey, share, steps)
        )

    def next_card(self) -> Card:
        if not (self.may_reorder and self.is_script):
            return self.waiting[0]
        free = [
            card
            for card in self.waiting
            if not any(other.is_among([*card.after, *card.requires]) for other in self.waiting)
        ]
        phases, survey = self._phases(), self.trials.survey
        # The first verdict is quickest in one process. What compiles would do so again for each
        # later rung, and a short phase may yet matter once the others have shrunk.
        is_first = not any(rung.speedup for rung in self.standing.result.rungs)
        return min(
            free,
            key=lambda card: (
                not survey.settles(card),
                card.slow_start,
                bool(self.why_left_out(card)),
                is_first and not survey.switches(card),
                -prospects.likely_gain(card, phases),
            ),
        )
