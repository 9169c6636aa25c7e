"""The ladder's policy: what is tried, what is kept, and what is recommended."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from perfadvisor.measure import stats
from perfadvisor.measure.budget import Budget, as_flag
from perfadvisor.measure.policy import prospects, recommending
from perfadvisor.measure.policy.forecast import Cost, Forecast, share_of
from perfadvisor.measure.policy.levels import Levels
from perfadvisor.measure.policy.recommending import WORTH_OF_MEMORY, is_hopeful, is_proven
from perfadvisor.measure.policy.trials import Trials
from perfadvisor.measure.race import Outcome
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.base import Interval
from perfadvisor.results.cards import Card, stack_label
from perfadvisor.results.races import Figures, LadderResult, Rung

LONE_BASELINE_SECONDS = 3
#: The first rung says what it shows so far, if it takes longer than this.
PATIENCE_SECONDS = 8
#: Few races go on for more than this many times their usual time, whatever the budget.
AMPLE = 3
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

    def __post_init__(self) -> None:
        self.forecast = Forecast(self.trials.survey)
        self.trials.levels = Levels(self.result.rungs[1:], self.cards)
        self._wait: Budget | None = None
        self._is_script = self.trials.runner.target.kind == "script"
        done = {rung.name for rung in self.result.rungs[1:]}
        self._waiting = [card for card in self.cards if card.name not in done]

    def climb(self) -> None:
        """Go on from the rungs that `result` already has."""
        self._wanted = self.seconds_wanted()
        self._races = len(self._costs_ahead())
        self._try_all()
        with contextlib.suppress(OutOfTime):
            self._check_together()
        self._recommend_so_far()
        with contextlib.suppress(OutOfTime):
            self._confirm()
            self._measure_lone_baseline()
        self.trials.runner.rest()
        self.result.complete = True

    def only_check(self) -> list[Card]:
        """Nothing is timed, so nothing is recommended. Returns those that passed."""
        for card in self.cards:
            if self.trials.survey.settles(card):
                rung = self.trials.settled(card)
            elif blocked := self._blocked(card):
                rung = Rung(name=card.name, verdict="unavailable", reason=blocked)
            else:
                card = card.choosing(
                    card.choice or next(iter(self.trials.survey.answer(card).choices), None)
                )
                rung = self._only_checked(card)
            self.result.rungs.append(rung)
            self.on_rung(rung)
        self.keep_all = True
        with contextlib.suppress(OutOfTime):
            self._check_together()
        self.result.total_of, self.result.complete = [], True
        return self.kept()

    def _only_checked(self, card: Card) -> Rung:
        try:
            if isinstance(vetted := self.trials.vet(card, self.kept()), Rung):
                return vetted
        except OutOfTime:
            return Rung(name=card.name, verdict="unclear", reason="not checked: no time was left")
        rung = Rung(name=card.name, verdict="unclear", kept=True, reason="checked, but not timed")
        rung.choice, rung.numerics = card.choice, self.trials.checked[card.name].judgement.answer
        return rung

    # Time

    def _cost(self, card: Card) -> Cost:
        switches = self.trials.runner.switch_plan([], [card]) is not None
        return self.forecast.rung(card, switches)

    def _will_race(self, card: Card) -> bool:
        return not (self.trials.survey.settles(card) or self._why_left_out(card))

    def _costs_ahead(self) -> list[Cost]:
        """Of the waiting rungs, the total, and what follows that."""
        racing = list(filter(self._will_race, self._waiting))
        raced = [rung for rung in self.result.rungs if rung.speedup]
        is_lone_race = len(racing) == 1 and not raced and not self.trials.survey.switches(racing[0])
        totals = self.later_races + bool((racing or raced) and not is_lone_race)
        return [*map(self._cost, racing), *[self.forecast.fresh_race()] * totals]

    def seconds_left(self) -> float:
        expected = sum(cost.expected for cost in self._costs_ahead()) or LONE_BASELINE_SECONDS
        if not self.budget.strict:
            return expected
        # Races take what a budget gives them, unless they are precise sooner.
        room = self.trials.runner.timeouts.deadline - self.budget.began - self.budget.spent()
        least = min(room, self.seconds_for_a_verdict())
        return max(least, min(AMPLE * expected, self.budget.left()))

    def seconds_wanted(self) -> float:
        """The budget under which nothing is cut short."""
        return self.budget.spent() + sum(c.fixed + c.allowed for c in self._costs_ahead())

    def seconds_for_a_verdict(self) -> float:
        costs = map(self._cost, filter(self._will_race, self._waiting))
        return min((cost.fixed + cost.least for cost in costs), default=0.0)

    def _budget_for(self, cost: Cost, later: Sequence[Cost], is_named: bool = False) -> Budget:
        if not self.budget.strict:
            return Budget(cost.allowed, strict=False, is_thorough=is_named)
        # What cannot be afforded at all claims no share.
        later = [each for each in later if each.fixed + each.least < self.budget.left()]
        return Budget(share_of(self.budget.left(), cost, later), strict=True)

    def _no_time(self, card: Card) -> Rung:
        reason = f"not measured: no time was left; every rung would need {as_flag(self._wanted)}"
        return Rung(name=card.name, verdict="unclear", choice=card.choice, reason=reason)

    # The rungs

    def _phases(self) -> dict[str, float]:
        figures = self.trials.levels.of(self.kept())
        return (figures and figures.phases_ms) or self.trials.survey.phases

    def _why_left_out(self, card: Card) -> str | None:
        is_required = any(card in prerequisites(other, self.cards) for other in self.cards)
        if card.name in self.named or not self._is_script or is_required:
            return None
        return prospects.too_slow(card, self.trials.survey) or prospects.too_short(
            card, self._phases()
        )

    def _next_card(self) -> Card:
        if not (self.may_reorder and self._is_script):
            return self._waiting[0]
        free = [
            card
            for card in self._waiting
            if not any(other.is_among([*card.after, *card.requires]) for other in self._waiting)
        ]
        phases, survey = self._phases(), self.trials.survey
        # The first verdict is quickest in one process. What compiles would do so again for each
        # later rung, and a short phase may yet matter once the others have shrunk.
        is_first = not any(rung.speedup for rung in self.result.rungs)
        return min(
            free,
            key=lambda card: (
                not survey.settles(card),
                card.slow_start,
                bool(self._why_left_out(card)),
                is_first and not survey.switches(card),
                -prospects.likely_gain(card, phases),
            ),
        )

    def _try_all(self) -> None:
        while self._waiting:
            self.on_seconds_left(self.seconds_left())
            self._waiting.remove(card := self._next_card())
            try:
                rung = self._try(card)
            except OutOfTime:
                rung = self._no_time(card)
            self.result.rungs.append(rung)
            if self.each:
                self._keep_the_best_rivals()
            self._finish(rung)

    def _finish(self, rung: Rung) -> None:
        self._wait = None
        if figures := self.trials.levels.of([]):
            self._set_baseline(figures)
        self._recommend_so_far()
        self.on_rung(rung)

    def _sorted(self, stack: Sequence[Card]) -> list[Card]:
        by_name = {card.name: card for card in stack}
        return [by_name[card.name] for card in self.cards if card.name in by_name]

    def _rung_of(self, card: Card) -> Rung:
        return next(rung for rung in self.result.rungs[1:] if rung.name == card.name)

    def kept(self) -> list[Card]:
        kept = {rung.name: rung.choice for rung in self.result.rungs[1:] if rung.kept}
        return [c.choosing(kept[c.name]) for c in self.cards if c.name in kept]

    def _without(self, stack: Sequence[Card], gone: Sequence[Card]) -> list[Card]:
        names = {card.name for card in gone}
        return [c for c in stack if not names & {e.name for e in (c, *prerequisites(c, stack))}]

    def _clear_of(self, new: Sequence[Card]) -> list[Card]:
        kept = self.kept()
        return self._without(kept, [c for c in kept if any(map(c.conflicts_with, new))])

    def _blocked(self, card: Card) -> str | None:
        for needed in prerequisites(card, self.cards):
            rung = self._rung_of(needed)
            if not rung.kept and rung.verdict != "already_on":
                return f"it requires {needed.name}, which was not kept"
        return None

    def _try(self, card: Card) -> Rung:
        if self.trials.survey.settles(card):
            return self.trials.settled(card)
        if blocked := self._blocked(card):
            return Rung(name=card.name, verdict="unavailable", reason=blocked)
        if self._why_left_out(card):
            self._read_phases()
        if reason := self._why_left_out(card):
            return Rung(name=card.name, verdict="unavailable", reason=reason, left_out=True)
        cost, later = self._cost(card), self._costs_ahead()
        is_first = not any(rung.speedup for rung in self.result.rungs)
        # The first is tried whatever the forecast says, since the deadline still holds.
        if self.budget.lacks(cost.fixed + cost.least) and not is_first:
            raise OutOfTime
        self._wait = Budget(PATIENCE_SECONDS, strict=False) if is_first else None
        self.trials.runner.on_estimate = lambda found: self._tell_early(card, found)
        kept, below = self.kept(), self._clear_of([card])
        if self.each:
            kept = below = prerequisites(card, [*kept, card])
        stack, is_named = self._sorted([*below, card]), card.name in self.named
        budget = self._budget_for(cost, later, is_named)
        has_choices = card.choice is None and bool(self.trials.survey.answer(card).choices)
        if not has_choices and (outcome := self.trials.screen(card, kept, stack, budget)):
            return self._screened(card, kept, stack, outcome)
        if isinstance(vetted := self.trials.vet(card, below), Rung):
            return vetted
        stack = self._sorted([*below, vetted])
        budget = self._budget_for(Cost(0, cost.least, cost.allowed), later, is_named)
        raced = self.trials.race(vetted, kept, stack, budget, may_switch=has_choices)
        return self._challenge(vetted, kept, stack, *raced)

    def _tell_early(self, card: Card, found: stats.Estimate, soon: float = 0.0) -> None:
        if self._wait and self._wait.left() < soon and found.verdict != "unclear":
            self._wait = None
            self.on_early(card, found)

    def _read_phases(self) -> None:
        """The survey's may not do: its loader had time to prefetch while it was being recorded."""
        if self.trials.levels.of(self.kept()) is None:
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
        self._tell_early(card, found, soon=self.forecast.check_seconds)
        # Our own compilers are checked on the stack that they would join, which compiles once.
        alone = not (card.slow_start and card.is_built_in)
        if not alone:
            winners = self._winners(is_hopeful)
            below = [c for c in below if c in winners or c.is_among([*card.after, *card.requires])]
        try:
            if isinstance(vetted := self.trials.vet(card, below, alone), Rung):
                return vetted
        except OutOfTime:
            rung, _ = self.trials.rung(card, old, new, outcome)
            rung.verdict, rung.pays_back_after_steps = "unclear", None
            rung.say_first(f"its numerics were not checked in time; give {as_flag(self._wanted)}")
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
            self._unkeep(rival, f"{card.name} took its place")
        return rung

    def _judge(self, rung: Rung, outcome: Outcome, has_rivals: bool) -> None:
        is_suspect = self._is_script and rung.verdict == "unclear" and not is_hopeful(rung)
        is_harmless = self.keep_all or not (rung.verdict == "slower" or is_suspect)
        rung.kept = rung.verdict == "faster" or (is_harmless and not has_rivals)
        if rung.goal == "memory":
            saved = rung.memory_saved or 0.0
            rung.kept = self.keep_all or saved >= WORTH_OF_MEMORY
            rung.say_first(f"it saves {saved:.0%} of the peak memory" if saved > 0 else _NO_SAVING)
        elif rung.verdict == "unclear":
            rung.say_first(self._what_would_settle(outcome))

    def _what_would_settle(self, outcome: Outcome) -> str:
        """With the --budget under which every race gets the time that this one needs."""
        more = self._races * outcome.lacking_seconds
        if not self.budget.strict:
            more += self._wanted - self.budget.spent()
        return f"{outcome.estimate.lack}; {self.budget.advice(max(more, outcome.lacking_seconds))}"

    def _keep_the_best_rivals(self) -> None:
        """So that the total is of a stack that can run."""

        def speedup(card: Card) -> float:
            interval = self._rung_of(card).speedup
            return interval.value if interval else 0.0

        winners: list[Card] = []
        for card in sorted(self.kept(), key=speedup, reverse=True):
            if rival := next((other for other in winners if card.conflicts_with(other)), None):
                self._unkeep(card, f"it conflicts with {rival.name}, which was kept")
            else:
                winners.append(card)

    # The recommendation

    def _winners(self, wins: Callable[[Rung], bool]) -> list[Card]:
        return recommending.stack_of(self.kept(), self.result.rungs[1:], wins)

    def _finalists(self) -> list[Card]:
        return self.kept() if self.keep_all else self._winners(is_hopeful)

    def _check_together(self) -> None:
        """Rungs that pass alone can still be wrong together: drop the one that breaks the stack."""
        while len(kept := self._finalists()) > 1:
            self.trials.on_activity("checking the numerics of the whole stack")
            self.result.total_numerics = None
            culprit = None
            for end in range(len(kept), 1, -1):
                try:
                    judgement = self.trials.check(kept[:end]).judgement
                except OutOfTime:
                    if culprit is None:
                        raise
                    break
                except WorkerFailed as failure:
                    culprit = kept[end - 1], "failed", str(failure)
                    self._rung_of(kept[end - 1]).log = self.trials.save_log(
                        kept[end - 1].name, failure.output
                    )
                    continue
                if end == len(kept):
                    self.result.total_numerics = judgement.answer
                if judgement.answer != "differs":
                    break
                culprit = kept[end - 1], "changes_results", judgement.reason or ""
            if culprit is None:
                return
            self._drop(*culprit, below=kept[: kept.index(culprit[0])])
        self.result.total_numerics = self._rung_of(kept[0]).numerics if kept else None

    def _drop(self, card: Card, verdict: str, cause: str, below: Sequence[Card]) -> None:
        rung = self._rung_of(card)
        self._unkeep(card, f"together with {', '.join(c.name for c in below)}: {cause}")
        if verdict == "failed":
            rung.verdict = "failed"
        else:
            rung.verdict, rung.numerics = "changes_results", "differs"

    def _unkeep(self, card: Card, reason: str) -> None:
        rung = self._rung_of(card)
        rung.kept, rung.reason = False, reason
        for other in self.kept():
            if card.name in (needed.name for needed in prerequisites(other, self.cards)):
                self._unkeep(other, f"it requires {card.name}, which was dropped")

    def _recommend_so_far(self) -> None:
        """What holds if the ladder ends now: the proven rungs, and the product of their gains."""
        result, stack = self.result, self._winners(is_proven)
        result.recommended = [card.name for card in stack]
        result.total_of = list(result.recommended)
        result.total, result.total_verdict = Interval(value=1, low=1, high=1), "no_change"
        result.total_figures, result.total_rounds = None, []
        result.total_is_measured, result.total_reason = not stack, None
        if stack:
            gains = [gain for card in stack if (gain := self._rung_of(card).speedup)]
            result.total = recommending.product(gains) if self._gains_multiply(stack) else None
            result.total_verdict = stats.verdict_of_interval(result.total) if result.total else None

    def _gains_multiply(self, stack: Sequence[Card]) -> bool:
        below = {name for card in stack for name in self._rung_of(card).on_top_of}
        has_replaced = not below <= {card.name for card in self.kept()}
        return not has_replaced and (not self.each or len(stack) == 1)

    def _lone_race(self) -> Rung | None:
        """The only race, if it can stand for the total."""
        raced = [rung for rung in self.result.rungs if rung.speedup]
        if len(raced) != 1 or not raced[0].kept:
            return None
        return None if raced[0].switched and self._finalists() else raced[0]

    def _confirm(self) -> None:
        """The total: what would be recommended against the baseline, in fresh processes."""
        result, finalists, proven = self.result, self._finalists(), self._winners(is_proven)
        if rung := self._lone_race():
            result.total, result.total_verdict = rung.speedup, rung.verdict
            result.total_of, result.total_rounds = [rung.name], rung.rounds
            result.total_is_measured = True
        elif finalists:
            self._race_total(finalists)
            is_doubted = result.total_verdict != "faster" and not self.keep_all
            if is_doubted and proven and proven != finalists:
                self._fall_back_on(proven)

    def _fall_back_on(self, proven: list[Card]) -> None:
        """Until this smaller stack has had its own check and race, the first total stands."""
        result = self.result
        if result.total and recommending.refutes(result.total, result.total_verdict or "unclear"):
            result.recommended = []
        try:
            answer = self.trials.check(proven).judgement.answer
        except WorkerFailed:
            answer = "differs"
        if answer == "differs":
            result.recommended = []
            result.warnings.append(f"{stack_label(proven)} does not pass the check by itself.")
            return
        self._race_total(proven)
        if result.total_verdict != "changes_results":
            result.total_numerics = answer

    def _race_total(self, stack: list[Card]) -> None:
        result, cost = self.result, self.forecast.fresh_race()
        if self.budget.lacks(cost.least):
            raise OutOfTime
        self.on_seconds_left(cost.expected * (1 + self.later_races))
        self.trials.on_activity("total: measuring")
        try:
            outcome = self.trials.runner.race(
                [], stack, self._budget_for(cost, [cost] * self.later_races)
            )
        except WorkerFailed as failure:
            log = self.trials.save_log("total", failure.output)
            result.total, result.total_verdict, result.recommended = None, "failed", []
            result.total_of, result.total_is_measured = [card.name for card in stack], True
            result.warnings.append(f"The total could not be measured: {failure}. Log: {log}")
            return
        self.trials.level([], stack, outcome)
        found = outcome.estimate
        result.total, result.total_verdict = found.interval, found.verdict
        result.total_of, result.total_is_measured = [card.name for card in stack], True
        result.total_rounds = outcome.rounds
        result.total_figures = outcome.reference, outcome.candidate
        if outcome.diverged:
            result.total_verdict, result.total_numerics = "changes_results", "differs"
            result.warnings.append("The whole stack's weights became NaN or infinite.")
        is_unclear = result.total_verdict == "unclear"
        result.total_reason = self._what_would_settle(outcome) if is_unclear else None
        result.recommended = [card.name for card in self._confirmed(stack, found.interval)]

    def _confirmed(self, stack: list[Card], total: Interval) -> list[Card]:
        verdict = self.result.total_verdict
        if verdict is None or verdict == "changes_results":
            return []
        winners = self._winners(is_hopeful if verdict == "faster" else is_proven)
        if winners == stack and recommending.refutes(total, verdict):
            return self._winners(lambda rung: rung.goal == "memory" and is_proven(rung))
        return winners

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
