"""The ladder's policy: each rung in turn is timed, checked, and kept or dropped."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass

from perfadvisor.measure import stats
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.policy.conclusion import Compare, Conclusion
from perfadvisor.measure.policy.forecast import Cost
from perfadvisor.measure.policy.levels import Levels
from perfadvisor.measure.policy.recommending import is_hopeful, wins_by_memory
from perfadvisor.measure.policy.schedule import LONE_BASELINE_SECONDS, Schedule
from perfadvisor.measure.policy.standing import Standing
from perfadvisor.measure.policy.trials import Trials
from perfadvisor.measure.race import Outcome
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.cards import Card
from perfadvisor.results.races import Figures, LadderResult, Rung

#: The first rung says what it shows so far, if it takes longer than this.
PATIENCE_SECONDS = 8
_NO_SAVING = "it saves no memory"


@dataclass
class Ladder:
    result: LadderResult
    cards: list[Card]
    trials: Trials
    budget: Budget
    keep_all: bool = False
    #: Each rung stands on the baseline, with only what it requires.
    each: bool = False
    #: Those that the user asked for by name, which are never left out.
    named: Collection[str] = ()
    #: The user gave no order, so on a script the likeliest go first.
    may_reorder: bool = False
    #: Races that follow the total, for which some of the budget must be left.
    later_races: int = 0
    on_rung: Callable[[Rung], None] = lambda rung: None
    #: What the first rung shows so far, if its final word is a while off.
    on_early: Callable[[Card, stats.Estimate], None] = lambda card, estimate: None
    on_seconds_left: Callable[[float], None] = lambda seconds: None
    #: Times a stack as it would be handed over, where that is more than turning its plugins on.
    compare: Compare | None = None

    def __post_init__(self) -> None:
        others = {rung.name for rung in self.result.rungs if rung.another_training}
        for card in (card for card in self.cards if card.name in others):  # before a resume
            card.changes = "batches"
        self.trials.levels = Levels(self.result.rungs[1:], self.cards)
        self.standing = Standing(self.result, self.cards)
        self.schedule = Schedule(
            self.standing, self.trials, self.budget, self.named, self.may_reorder, self.later_races
        )
        self.conclusion = Conclusion(
            self.standing,
            self.schedule,
            self.keep_all,
            self.each,
            self.on_seconds_left,
            self.compare,
        )
        self._wait: Budget | None = None

    def seconds_left(self) -> float:
        return self.schedule.seconds_left()

    def climb(self) -> None:
        """Go on from the rungs that `result` already has."""
        self.schedule.begin()
        self._try_all()
        with contextlib.suppress(OutOfTime):
            self.conclusion.check_together()
        self.conclusion.recommend_so_far()
        with contextlib.suppress(OutOfTime):
            self.conclusion.confirm()
            self._measure_lone_baseline()
        self.trials.runner.rest()
        self.result.complete = True

    def only_check(self) -> list[Card]:
        """Nothing is timed, so nothing is recommended. Returns those that passed."""
        for card in self.cards:
            if self.trials.survey.settles(card):
                rung = self.trials.settled(card)
            elif blocked := self.standing.blocked(card):
                rung = Rung(name=card.name, verdict="unavailable", reason=blocked)
            else:
                card = card.choosing(
                    card.choice or next(iter(self.trials.survey.answer(card).choices), None)
                )
                rung = self._only_checked(card)
            self.result.rungs.append(rung)
            self.on_rung(rung)
        self.conclusion.keep_all = True
        with contextlib.suppress(OutOfTime):
            self.conclusion.check_together()
        self.result.total_of, self.result.complete = [], True
        return self.standing.kept()

    def _only_checked(self, card: Card) -> Rung:
        try:
            if isinstance(vetted := self.trials.vet(card, self.standing.kept()), Rung):
                return vetted
        except OutOfTime:
            return Rung(name=card.name, verdict="unclear", reason="not checked: no time was left")
        rung = Rung(name=card.name, verdict="unclear", kept=True, reason="checked, but not timed")
        rung.choice, rung.numerics = card.choice, self.trials.checked[card.name].judgement.answer
        return rung

    def _try_all(self) -> None:
        while self.schedule.waiting:
            self.on_seconds_left(self.seconds_left())
            self.schedule.waiting.remove(card := self.schedule.next_card())
            try:
                rung = self._try(card)
            except OutOfTime:
                rung = self.schedule.no_time(card)
            self.result.rungs.append(rung)
            if self.each:
                self.standing.keep_the_best_rivals()
            self._finish(rung)

    def _finish(self, rung: Rung) -> None:
        self._wait = None
        if figures := self.trials.levels.of([]):
            self._set_baseline(figures)
        self.conclusion.recommend_so_far()
        self.on_rung(rung)

    def _try(self, card: Card) -> Rung:
        if self.trials.survey.settles(card):
            return self.trials.settled(card)
        if blocked := self.standing.blocked(card):
            return Rung(name=card.name, verdict="unavailable", reason=blocked)
        if self.schedule.why_left_out(card):
            self._read_phases()
        if reason := self.schedule.why_left_out(card):
            return Rung(name=card.name, verdict="unavailable", reason=reason, left_out=True)
        cost, later = self.schedule.cost(card), self.schedule.costs_ahead(after=card)
        is_first = not any(rung.speedup for rung in self.result.rungs)
        # The first is tried whatever the forecast says, since the deadline still holds.
        if self.budget.lacks(cost.fixed + cost.least) and not is_first:
            raise OutOfTime
        self._wait = Budget(PATIENCE_SECONDS, strict=False) if is_first else None
        self.trials.runner.on_estimate = lambda found: self._tell_early(card, found)
        if card.choice is None and len(choices := self.trials.survey.answer(card).choices) == 1:
            card = card.choosing(choices[0])
        kept, below = self.standing.kept(), self.standing.clear_of([card])
        if self.each:
            kept = below = prerequisites(card, [*kept, card])
        stack = self.standing.in_order([*below, card])
        budget = self.schedule.budget_for(cost, later, card)
        has_choices = card.choice is None and bool(self.trials.survey.answer(card).choices)
        if not has_choices and (outcome := self.trials.screen(card, kept, stack, budget)):
            return self._screened(card, kept, stack, outcome)
        if isinstance(vetted := self.trials.vet(card, below), Rung):
            return vetted
        stack = self.standing.in_order([*below, vetted])
        budget = self.schedule.budget_for(Cost(0, cost.least, cost.allowed), later, card)
        raced = self.trials.race(vetted, kept, stack, budget, may_switch=has_choices)
        return self._challenge(vetted, kept, stack, *raced)

    def _tell_early(self, card: Card, found: stats.Estimate, soon: float = 0.0) -> None:
        if self._wait and self._wait.left() < soon and found.verdict != "unclear":
            self._wait = None
            self.on_early(card, found)

    def _read_phases(self) -> None:
        """The survey's may not do: its loader had time to prefetch while it was being recorded."""
        if self.trials.levels.of(self.standing.kept()) is None:
            self._measure_lone_baseline()

    def _screened(self, card: Card, old: list[Card], new: list[Card], outcome: Outcome) -> Rung:
        """It was timed first, since that needs no start, and the check of a loser may be dear."""
        found, below = outcome.estimate, [each for each in new if each is not card]
        is_dear = found.is_far_slower or card.slow_start
        is_lost = found.verdict != "faster" and not (self.keep_all or card.name in self.named)
        if is_dear and is_lost:
            rung = self._challenge(card, old, new, *self.trials.rung(card, old, new, outcome))
            rung.kept = False
            return rung
        self._tell_early(card, found, soon=self.schedule.forecast.check_seconds)
        # Our own compilers are checked on the stack that they would join, which compiles once.
        alone = not (card.slow_start and card.is_built_in)
        if not alone:
            winners = self.standing.winners(is_hopeful)
            below = [c for c in below if c in winners or c.is_among([*card.after, *card.requires])]
        try:
            if isinstance(vetted := self.trials.vet(card, below, alone), Rung):
                return vetted
        except OutOfTime:
            rung, _ = self.trials.rung(card, old, new, outcome)
            rung.verdict, rung.pays_back_after_steps = "unclear", None
            advice = self.schedule.suggest(self.schedule.wanted)
            rung.say_first(f"its numerics were not checked in time; {advice}")
            return rung
        return self._challenge(card, old, new, *self.trials.rung(card, old, new, outcome))

    def _challenge(
        self, card: Card, old: list[Card], new: list[Card], rung: Rung, outcome: Outcome | None
    ) -> Rung:
        """If the `new` stack won its race, the rivals that it leaves out are no longer kept."""
        if outcome is None:
            return rung
        rivals = [each for each in old if each not in new]
        self._judge(rung, outcome, has_rivals=bool(rivals))
        if rivals:
            rung.say_first(f"measured in place of {', '.join(each.name for each in rivals)}")
        for rival in rivals if rung.kept else ():
            self.standing.unkeep(rival, f"{card.name} took its place")
        return rung

    def _judge(self, rung: Rung, outcome: Outcome, has_rivals: bool) -> None:
        is_suspect = self.schedule.is_script and rung.verdict == "unclear" and not is_hopeful(rung)
        is_harmless = self.keep_all or not (rung.verdict == "slower" or is_suspect)
        rung.kept = rung.verdict == "faster" or (is_harmless and not has_rivals)
        if rung.goal == "memory":
            rung.kept = self.keep_all or wins_by_memory(rung)
        elif rung.verdict == "unclear":
            rung.say_first(self.schedule.what_would_settle(outcome))
        if rung.goal != "speed":
            saved = rung.memory_saved or 0.0
            rung.say_first(f"it saves {saved:.0%} of the peak memory" if saved > 0 else _NO_SAVING)

    def _measure_lone_baseline(self) -> None:
        """With no rung to race, the baseline's row would be only the survey's first reading."""
        trials, seconds = self.trials, LONE_BASELINE_SECONDS
        if trials.levels.of([]) is None and not self.budget.lacks(seconds):
            trials.on_activity("baseline: measuring")
            with contextlib.suppress(WorkerFailed):
                outcome = trials.runner.screen([], [], Budget(seconds, strict=True))
                outcome = outcome or trials.runner.race([], [], Budget(seconds, strict=True))
                trials.level([], [], outcome)
                self._set_baseline(outcome.reference)

    def _set_baseline(self, figures: Figures) -> None:
        self.result.rungs[0] = self.result.rungs[0].model_copy(update=dict(figures))
