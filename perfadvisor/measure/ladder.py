"""The ladder's policy: what is tried, what is kept, and what is recommended."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.race import Outcome
from perfadvisor.measure.runner import Survey
from perfadvisor.measure.stats import MIN_PAIRS
from perfadvisor.measure.trials import WORTH_OF_MEMORY, Trials
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.base import Interval, Verdict
from perfadvisor.results.cards import Card
from perfadvisor.results.races import Figures, LadderResult, Rung

#: The total's share of the budget, counted in rungs.
TOTAL_SHARE = 0.8
LONE_BASELINE_SECONDS = 12
SECONDS_TO_COMPILE = 90
_NO_SAVING = "it saves no memory"
#: The default budget for each rung that can run, and for the total. Five rungs on two CPU cores
#: then take under 5 minutes, or 8 with several ranks.
SECONDS_PER_RUNG = 52
SECONDS_PER_RUNG_WITH_RANKS = 84


def default_seconds(survey: Survey, cards: Sequence[Card], later_races: int = 0) -> float:
    raced = [card for card in cards if not survey.settles(card)]
    races = len(raced)
    compiling = SECONDS_TO_COMPILE * sum(card.slow_start for card in raced)
    usual = SECONDS_PER_RUNG if len(survey.statuses) == 1 else SECONDS_PER_RUNG_WITH_RANKS
    least = (MIN_PAIRS + 1) * (survey.start_seconds + 6 * survey.step_seconds)
    return compiling + max(usual, least) * (later_races + (races + 1 if races != 1 else 1.1))


def recommend(rungs: Sequence[Rung], total: Verdict | None) -> list[str]:
    """The `faster` rungs and, if only the total proves them, the `unclear` ones."""
    if total in ("failed", "changes_results"):
        return []
    verdicts = ("faster", "unclear") if total == "faster" else ("faster",)
    return [
        r.name
        for r in rungs
        if r.kept and r.verdict in verdicts and r.speedup and r.speedup.high > 1
    ]


@dataclass
class Ladder:
    result: LadderResult
    cards: list[Card]
    trials: Trials
    budget: Budget
    keep_all: bool = False
    #: Each rung stands on the baseline, with only what it requires.
    each: bool = False
    #: Races that follow the total, for which some of the budget must be left.
    later_races: int = 0
    on_rung: Callable[[Rung], None] = lambda rung: None

    def climb(self) -> None:
        """Go on from the rungs that `result` already has."""
        self._try_all()
        self._check_together()
        self._measure_total()
        self._measure_lone_baseline()
        self._recommend()
        self.result.complete = True

    def _try_all(self) -> None:
        done = {rung.name for rung in self.result.rungs[1:]}
        self._waiting = [card for card in self.cards if card.name not in done]
        self._races = sum(not self.trials.survey.settles(card) for card in self._waiting)
        self._races += sum(rung.speedup is not None for rung in self.result.rungs)
        while self._waiting:
            rung = self._try(self._waiting.pop(0))
            self.result.rungs.append(rung)
            self._pool_baseline()
            self.on_rung(rung)
        if self.each:
            self._keep_the_best_rivals()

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
        kept, below = self.kept(), self._clear_of([card])
        if self.each:
            kept = below = prerequisites(card, [*kept, card])
        vetted = self.trials.vet(card, below)
        if isinstance(vetted, Rung):
            return vetted
        return self._challenge(vetted, kept, [*below, vetted], self._budget_for_race())

    def _race(
        self, card: Card, old: list[Card], new: list[Card], budget: Budget
    ) -> tuple[Rung, Outcome | None]:
        return self.trials.race(card, old, new, budget)

    def _challenge(self, card: Card, old: list[Card], new: list[Card], budget: Budget) -> Rung:
        """If the `new` stack wins its race, the rivals that it leaves out are no longer kept."""
        rung, outcome = self._race(card, old, new, budget)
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
        is_harmless = self.keep_all or rung.verdict != "slower"
        rung.kept = rung.verdict == "faster" or (is_harmless and not has_rivals)
        if rung.goal == "memory":
            saved = rung.memory_saved or 0.0
            rung.kept = self.keep_all or saved >= WORTH_OF_MEMORY
            rung.say_first(f"it saves {saved:.0%} of the peak memory" if saved > 0 else _NO_SAVING)
        elif rung.verdict == "unclear":
            rung.say_first(self._what_would_settle(outcome))

    def _what_would_settle(self, outcome: Outcome) -> str:
        """The --budget under which every race gets the time that this one needs."""
        return self.budget.advice((self._races + TOTAL_SHARE) * outcome.lacking_seconds)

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

    def _budget_for_race(self) -> Budget:
        later = sum(not self.trials.survey.settles(card) for card in self._waiting)
        if self._races == 1:  # this race is also the total
            return self.budget.portion(1 + self.later_races)
        shares = 1 + later + TOTAL_SHARE + self.later_races
        return self.budget.portion(shares, reserved=(later + 1) * self.trials.check_seconds)

    def _pool_baseline(self) -> None:
        """The baseline's row is the mean of every race that it ran in."""
        raced = [r.reference for r in self.result.rungs if r.reference and not r.on_top_of]
        if self.result.total_figures:
            raced.append(self.result.total_figures[0])
        if raced:
            self._set_baseline(Figures.mean(raced))

    def _check_together(self) -> None:
        """Rungs that pass alone can still be wrong together: drop the one that breaks the stack."""
        while len(kept := self.kept()) > 1:
            self.trials.on_activity("checking the numerics of the whole stack")
            culprit = None
            for end in range(len(kept), 1, -1):
                try:
                    judgement = self.trials.runner.check(kept[:end]).judgement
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

    def _may_reuse_race(self) -> bool:
        """If it was baseline against final stack, and not picked from several."""
        return sum(rung.speedup is not None for rung in self.result.rungs) == 1

    def _measure_total(self) -> None:
        result, kept = self.result, self.kept()
        raced = [rung for rung in result.rungs if rung.speedup]
        if not kept:
            result.total, result.total_verdict = Interval(value=1, low=1, high=1), "no_change"
        elif self._may_reuse_race():
            result.total, result.total_verdict = raced[0].speedup, raced[0].verdict
            result.total_rounds = raced[0].rounds
        else:
            self.trials.on_activity("total: measuring")
            try:
                outcome = self.trials.runner.race(
                    [], kept, self.budget.portion(1 + self.later_races)
                )
            except WorkerFailed as failure:
                log = self.trials.save_log("total", failure.output)
                result.total_verdict = "failed"
                result.warnings.append(f"The total could not be measured: {failure}. Log: {log}")
                return
            result.total, result.total_verdict = outcome.estimate.interval, outcome.estimate.verdict
            result.total_rounds = outcome.rounds
            result.total_figures = outcome.reference, outcome.candidate
            if outcome.diverged:
                result.total_verdict, result.total_numerics = "changes_results", "differs"
                result.warnings.append("The whole stack's weights became NaN or infinite.")
            elif result.total_verdict == "unclear":
                result.total_reason = self._what_would_settle(outcome)
            self._pool_baseline()

    def _measure_lone_baseline(self) -> None:
        """With no rung to race, the baseline's row would be only the survey's first reading."""
        if not any(rung.reference for rung in self.result.rungs):
            self.trials.on_activity("baseline: measuring")
            seconds = min(self.budget.left(), LONE_BASELINE_SECONDS)
            with contextlib.suppress(WorkerFailed):
                outcome = self.trials.runner.race([], [], Budget(seconds, strict=True))
                self._set_baseline(Figures.mean([outcome.reference, outcome.candidate]))

    def _set_baseline(self, figures: Figures) -> None:
        self.result.rungs[0] = self.result.rungs[0].model_copy(update=dict(figures))

    def _recommend(self) -> None:
        kept = self.kept()
        names = recommend(self.result.rungs[1:], self.result.total_verdict)
        for card in kept if self.result.total_verdict not in ("failed", "changes_results") else ():
            if card.goal == "memory" and (self._rung_of(card).memory_saved or 0) >= WORTH_OF_MEMORY:
                names.append(card.name)
        needed = {p.name for card in kept if card.name in names for p in prerequisites(card, kept)}
        # What a rung comes after may be what lets it act, as workers do for persistent workers.
        helpers = [card for card in kept if self._rung_of(card).verdict != "slower"]
        needed |= {h.name for c in kept if c.name in names for h in helpers if h.is_among(c.after)}
        self.result.recommended = [card.name for card in kept if card.name in {*names, *needed}]
