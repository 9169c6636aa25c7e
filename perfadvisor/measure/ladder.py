"""The ladder's policy: what is tried, what is kept, and what is recommended."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.cards import Card, prerequisites
from perfadvisor.measure.lab import Checked, Survey
from perfadvisor.measure.race import Outcome
from perfadvisor.measure.worker import WorkerFailed
from perfadvisor.report.results import Figures, Interval, LadderResult, Rung, Verdict

#: The total's share of the budget, counted in rungs.
TOTAL_SHARE = 0.8
LONE_BASELINE_SECONDS = 12


class Experiments(Protocol):
    def check(self, stack: Sequence[Card]) -> Checked: ...

    def choose(self, below: Sequence[Card], variants: Sequence[Card]) -> Card: ...

    def race(
        self, reference: Sequence[Card], candidate: Sequence[Card], seconds: float, strict: bool
    ) -> Outcome: ...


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
    survey: Survey
    lab: Experiments
    budget: Budget
    keep_all: bool = False
    #: Races that follow the total, for which some of the budget must be left.
    later_races: int = 0
    #: Saves a failed rung's output, and returns where.
    save_log: Callable[[str, str], str | None] = lambda name, output: None
    on_activity: Callable[[str], None] = lambda activity: None
    on_rung: Callable[[Rung], None] = lambda rung: None
    #: Each rung stands on the baseline, with only what it requires.
    each: bool = False

    def climb(self) -> None:
        """Go on from the rungs that `result` already has."""
        done = {rung.name for rung in self.result.rungs[1:]}
        self._waiting = [card for card in self.cards if card.name not in done]
        self._races = sum(self._ruled_out(card) is None for card in self._waiting)
        self._races += sum(rung.speedup is not None for rung in self.result.rungs)
        self._check_seconds = 0.0
        while self._waiting:
            rung = self._try(self._waiting.pop(0))
            self.result.rungs.append(rung)
            self._pool_baseline()
            self.on_rung(rung)
        if self.each:
            self._keep_the_best_rivals()
        self._check_together()
        self._measure_total()
        self._measure_lone_baseline()
        self._recommend()
        self.result.complete = True

    def _rung_of(self, card: Card) -> Rung:
        return next(rung for rung in self.result.rungs[1:] if rung.name == card.name)

    def kept(self) -> list[Card]:
        kept = {rung.name: rung.choice for rung in self.result.rungs[1:] if rung.kept}
        return [c.choosing(kept[c.name]) for c in self.cards if c.name in kept]

    def _failed(self, name: str, cause: str, output: str) -> Rung:
        return Rung(
            name=name, verdict="failed", reason=cause, log=self.save_log(name, output or cause)
        )

    def _ruled_out(self, card: Card) -> tuple[str, str] | None:
        """The verdict and reason of a rung that the survey has settled already."""
        answer = self.survey.answers.get(card.name, {})
        if card.error or "failed" in answer:
            return "failed", card.error or answer["failed"].cause
        if answer.get("unavailable"):
            return "unavailable", answer["unavailable"]
        return ("already_on", "the baseline has it already") if answer.get("in_effect") else None

    def _blocked(self, card: Card, kept: Sequence[Card]) -> str | None:
        for needed in prerequisites(card, self.cards):
            rung = self._rung_of(needed)
            if not rung.kept and rung.verdict != "already_on":
                return f"it requires {needed.name}, which was not kept"
        rival = next((other for other in kept if card.conflicts_with(other)), None)
        return f"it conflicts with {rival.name}, which was kept" if rival else None

    def _try(self, card: Card) -> Rung:
        kept = prerequisites(card, [*self.kept(), card]) if self.each else self.kept()
        if ruling := self._ruled_out(card):
            verdict, reason = ruling
            if verdict == "failed":
                failure = self.survey.answers.get(card.name, {}).get("failed")
                return self._failed(
                    card.name, reason, failure.output if failure else card.traceback
                )
            return Rung.model_validate({"name": card.name, "verdict": verdict, "reason": reason})
        if blocked := self._blocked(card, kept):
            return Rung(name=card.name, verdict="unavailable", reason=blocked)
        try:
            return self._check_and_race(card, kept)
        except WorkerFailed as failure:
            at_fault = any(each.name == card.name for each in failure.stack)
            cause = failure.cause if at_fault else f"the stack below it failed: {failure.cause}"
            return self._failed(card.name, cause, failure.output)

    def _check_and_race(self, card: Card, kept: list[Card]) -> Rung:
        choices = self.survey.answers.get(card.name, {}).get("choices")
        if choices and card.choice is None:
            self.on_activity(f"{card.name}: choosing among {', '.join(choices)}")
            card = self.lab.choose(kept, [card.choosing(choice) for choice in choices])
        # Alone, or bf16's wide tolerance would hide this rung's own error.
        self.on_activity(f"{card.name}: checking the numerics")
        began = time.monotonic()
        checked = self.lab.check([*prerequisites(card, [*kept, card]), card])
        spent = time.monotonic() - began
        if checked.in_effect is False and any(other.is_among(card.after) for other in kept):
            # It may act only on what comes before it, as persistent workers need workers.
            needing = card.model_copy(update={"requires": [*card.requires, *card.after]})
            checked = self.lab.check([*prerequisites(needing, [*kept, card]), card])
        self._check_seconds = min(
            self._check_seconds or spent, spent, 2 * self.survey.start_seconds
        )
        judgement = checked.judgement
        rung = Rung(
            name=card.name, verdict="unclear", choice=card.choice, numerics=judgement.answer
        )
        if judgement.answer == "differs":
            rung.verdict, rung.reason = "changes_results", judgement.reason
            return rung
        if checked.in_effect is False:
            rung.verdict, rung.reason = "unavailable", "it was applied, but did not take effect"
            if card.after:
                rung.reason += f"; it may need {' or '.join(card.after)} first"
            return rung

        self.on_activity(f"{card.name}: measuring")
        outcome = self.lab.race(kept, [*kept, card], self._seconds_for_race(), self.budget.strict)
        if outcome.preempted:
            rival, hook = outcome.preempted
            rung.verdict = "unavailable"
            rung.reason = f"its {hook} hook is never called, because {rival} has taken that job"
            return rung
        rung = rung.model_copy(update=dict(outcome.candidate))
        rung.verdict, rung.speedup = outcome.estimate.verdict, outcome.estimate.interval
        rung.on_top_of = [each.name for each in kept]
        rung.reference, rung.rounds = outcome.reference, outcome.rounds
        rung.detail = outcome.details[-1]
        if card.slow_start and checked.detail:  # later workers find its work in a cache
            rung.detail = f"the first run {checked.detail}; the last {rung.detail}"
        reasons = [f"numerics unclear: {judgement.reason}"] if judgement.answer == "unclear" else []
        if outcome.diverged:
            rung.verdict, rung.numerics = "changes_results", "differs"
            reasons = ["its weights became NaN or infinite, and the baseline's did not"]
        elif rung.verdict == "unclear":
            budget = self.budget.that_would_settle(outcome, self._races + TOTAL_SHARE)
            reasons.insert(0, f"about --budget {budget} would settle it")
        elif rung.verdict == "slower":
            reasons.insert(0, f"a step takes {1 / rung.speedup.value:.3g}× as long")
        rung.reason = "; ".join(reasons) or None
        rung.kept = not outcome.diverged and (self.keep_all or rung.verdict != "slower")
        return rung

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

    def _seconds_for_race(self) -> float:
        later = sum(self._ruled_out(card) is None for card in self._waiting)
        if self._races == 1:  # this race is also the total
            return self.budget.left() / (1 + self.later_races)
        shares = 1 + later + TOTAL_SHARE + self.later_races
        return (self.budget.left() - (later + 1) * self._check_seconds) / shares

    def _pool_baseline(self) -> None:
        """The baseline's row is the mean of every race that it ran in."""
        raced = [r.reference for r in self.result.rungs if r.reference and not r.on_top_of]
        if self.result.total_figures:
            raced.append(self.result.total_figures[0])
        if raced:
            self._set_baseline(_mean(raced))

    def _check_together(self) -> None:
        """Rungs that pass alone can still be wrong together: drop the one that breaks the stack."""
        while len(kept := self.kept()) > 1:
            self.on_activity("checking the numerics of the whole stack")
            culprit = None
            for end in range(len(kept), 1, -1):
                try:
                    judgement = self.lab.check(kept[:end]).judgement
                except WorkerFailed as failure:
                    culprit = kept[end - 1], "failed", failure.cause
                    self._rung_of(kept[end - 1]).log = self.save_log(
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

    def _measure_total(self) -> None:
        result, kept = self.result, self.kept()
        raced = [rung for rung in result.rungs if rung.speedup]
        if not kept:
            result.total, result.total_verdict = Interval(value=1, low=1, high=1), "no_change"
        elif len(raced) == 1:  # it was baseline against final stack, and not picked from several
            result.total, result.total_verdict = raced[0].speedup, raced[0].verdict
            result.total_rounds = raced[0].rounds
        else:
            self.on_activity("total: measuring")
            try:
                outcome = self.lab.race(
                    [], kept, self.budget.left() / (1 + self.later_races), self.budget.strict
                )
            except WorkerFailed as failure:
                log = self.save_log("total", failure.output)
                result.total_verdict = "failed"
                result.warnings.append(
                    f"The total could not be measured: {failure.cause}. Log: {log}"
                )
                return
            result.total, result.total_verdict = outcome.estimate.interval, outcome.estimate.verdict
            result.total_rounds = outcome.rounds
            result.total_figures = outcome.reference, outcome.candidate
            if outcome.diverged:
                result.total_verdict, result.total_numerics = "changes_results", "differs"
                result.warnings.append("The whole stack's weights became NaN or infinite.")
            elif result.total_verdict == "unclear":
                budget = self.budget.that_would_settle(outcome, self._races + TOTAL_SHARE)
                result.total_reason = f"about --budget {budget} would settle it"
            self._pool_baseline()

    def _measure_lone_baseline(self) -> None:
        """With no rung to race, the baseline's row would be only the survey's first reading."""
        if not any(rung.reference for rung in self.result.rungs):
            self.on_activity("baseline: measuring")
            seconds = min(self.budget.left(), LONE_BASELINE_SECONDS)
            with contextlib.suppress(WorkerFailed):
                outcome = self.lab.race([], [], seconds, strict=True)
                self._set_baseline(_mean([outcome.reference, outcome.candidate]))

    def _set_baseline(self, figures: Figures) -> None:
        self.result.rungs[0] = self.result.rungs[0].model_copy(update=dict(figures))

    def _recommend(self) -> None:
        kept = self.kept()
        names = recommend(self.result.rungs[1:], self.result.total_verdict)
        needed = {p.name for card in kept if card.name in names for p in prerequisites(card, kept)}
        self.result.recommended = [card.name for card in kept if card.name in {*names, *needed}]


def _mean(figures: Sequence[Figures]) -> Figures:
    def mean(field: str) -> float | None:
        values = [value for each in figures if (value := getattr(each, field)) is not None]
        return statistics.fmean(values) if values else None

    phases = [each.phases_ms or {} for each in figures]
    names = dict.fromkeys(name for each in phases for name in each)
    step_ms, first = mean("step_ms"), figures[0]
    rate = first.samples_per_second
    return Figures(
        step_ms=step_ms,
        samples_per_second=rate * first.step_ms / step_ms
        if rate and first.step_ms and step_ms
        else None,
        phases_ms={name: statistics.fmean(each.get(name, 0) for each in phases) for name in names},
        peak_memory_bytes=max(each.peak_memory_bytes or 0 for each in figures),
        page_faults_per_step=mean("page_faults_per_step"),
        warm_up_seconds=mean("warm_up_seconds"),
        epoch_start_ms=mean("epoch_start_ms"),
    )
