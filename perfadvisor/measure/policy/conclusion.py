"""A ladder's ending: the whole stack's check, its total, and what is recommended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from perfadvisor.measure import stats
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.policy import recommending
from perfadvisor.measure.policy.recommending import is_hopeful, is_proven
from perfadvisor.measure.policy.schedule import Schedule
from perfadvisor.measure.policy.standing import Standing
from perfadvisor.measure.race import Outcome
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.results.base import Interval
from perfadvisor.results.cards import Card, stack_label
from perfadvisor.results.races import Rung

Compare = Callable[[list[Card], Budget], Outcome]


@dataclass
class Conclusion:
    standing: Standing
    schedule: Schedule
    keep_all: bool
    each: bool
    on_seconds_left: Callable[[float], None]
    compare: Compare | None = None

    def __post_init__(self) -> None:
        self.result, self.trials = self.standing.result, self.schedule.trials

    def _finalists(self) -> list[Card]:
        return self.standing.kept() if self.keep_all else self.standing.winners(is_hopeful)

    def check_together(self) -> None:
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
                    self.standing.rung_of(kept[end - 1]).log = self.trials.save_log(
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
        self.result.total_numerics = self.standing.rung_of(kept[0]).numerics if kept else None

    def _drop(self, card: Card, verdict: str, cause: str, below: Sequence[Card]) -> None:
        rung = self.standing.rung_of(card)
        self.standing.unkeep(card, f"together with {', '.join(c.name for c in below)}: {cause}")
        if verdict == "failed":
            rung.verdict = "failed"
        else:
            rung.verdict, rung.numerics = "changes_results", "differs"

    def recommend_so_far(self) -> None:
        """What holds if the ladder ends now: the proven rungs, and the product of their gains."""
        result, stack = self.result, self.standing.winners(is_proven)
        if len(stack) > 1 and not self.trials.has_passed_together(stack):
            # Each has passed only by itself, so only one of them can be recommended.
            proven = filter(is_proven, map(self.standing.rung_of, stack))
            best = max(proven, key=lambda rung: rung.speedup.value if rung.speedup else 0)
            stack = self.standing.winners(lambda rung: rung is best)
        result.recommended = [card.name for card in stack]
        result.total_of = list(result.recommended)
        result.total, result.total_verdict = Interval(value=1, low=1, high=1), "no_change"
        result.total_figures, result.total_rounds = None, []
        result.total_is_measured, result.total_reason = not stack, None
        if stack:
            gains = [gain for card in stack if (gain := self.standing.rung_of(card).speedup)]
            result.total = recommending.product(gains) if self._gains_multiply(stack) else None
            result.total_verdict = stats.verdict_of_interval(result.total) if result.total else None

    def _gains_multiply(self, stack: Sequence[Card]) -> bool:
        below = {name for card in stack for name in self.standing.rung_of(card).on_top_of}
        has_replaced = not below <= {card.name for card in self.standing.kept()}
        return not has_replaced and (not self.each or len(stack) == 1)

    def _lone_race(self) -> Rung | None:
        """The only race, if it can stand for the total."""
        raced = [rung for rung in self.result.rungs if rung.speedup]
        if len(raced) != 1 or not raced[0].kept:
            return None
        return None if (raced[0].switched or self.compare) and self._finalists() else raced[0]

    def confirm(self) -> None:
        """The total: what would be recommended against the baseline, in fresh processes."""
        result, finalists, proven = self.result, self._finalists(), self.standing.winners(is_proven)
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
        result, cost = self.result, self.schedule.forecast.fresh_race()
        if self.schedule.budget.lacks(cost.least):
            raise OutOfTime
        self.on_seconds_left(cost.expected * (1 + self.schedule.later_races))
        self.trials.on_activity("total: measuring")
        try:
            budget = self.schedule.budget_for(cost, [cost] * self.schedule.later_races)
            outcome = (self.compare or partial(self.trials.runner.race, []))(stack, budget)
        except WorkerFailed as failure:
            log = self.trials.save_log("total", failure.output)
            result.total, result.total_verdict, result.recommended = None, "failed", []
            result.total_of, result.total_is_measured = [card.name for card in stack], True
            result.warnings.append(f"The total could not be measured: {failure}. Log: {log}")
            return
        if not self.compare:  # which leaves the allocator alone, so its times are not the rungs'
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
        result.total_reason = self.schedule.what_would_settle(outcome) if is_unclear else None
        result.recommended = [card.name for card in self._confirmed(stack, found.interval)]

    def _confirmed(self, stack: list[Card], total: Interval) -> list[Card]:
        verdict = self.result.total_verdict
        if verdict is None or verdict == "changes_results":
            return []
        winners = self.standing.winners(is_hopeful if verdict == "faster" else is_proven)
        if winners == stack and recommending.refutes(total, verdict):
            return self.standing.winners(recommending.wins_by_memory)
        return winners
