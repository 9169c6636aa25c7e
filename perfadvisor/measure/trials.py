"""One optimization on trial: is it possible here, is it right, and is it faster?"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.race import Outcome
from perfadvisor.measure.runner import Checked, Runner, Survey
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.cards import Card
from perfadvisor.results.races import Rung

#: An optimization whose goal is memory must save this share of the peak.
WORTH_OF_MEMORY = 0.05


@dataclass
class Trials:
    survey: Survey
    runner: Runner
    #: Saves a failed rung's output, and returns where.
    save_log: Callable[[str, str], str | None] = lambda name, output: None
    on_activity: Callable[[str], None] = lambda activity: None
    #: What a numerics check usually takes.
    check_seconds: float = 0.0
    checked: dict[str, Checked] = field(default_factory=dict)

    def settled(self, card: Card) -> Rung:
        """The rung of a card for which the survey was enough."""
        if card.error:
            return self._failed(card, card.error, card.traceback)
        if failure := self.survey.failures.get(card.name):
            return self._lost(card, failure, at_fault=True)
        if reason := self.survey.answer(card).unavailable:
            return Rung(name=card.name, verdict="unavailable", reason=reason)
        return Rung(name=card.name, verdict="already_on", reason="the baseline has it already")

    def _failed(self, card: Card, cause: str, output: str) -> Rung:
        log = self.save_log(card.name, output or cause)
        return Rung(name=card.name, verdict="failed", reason=cause, log=log)

    def _lost(self, card: Card, failure: WorkerFailed, at_fault: bool = False) -> Rung:
        if not (at_fault or any(each.name == card.name for each in failure.stack)):
            return self._failed(card, f"the stack below it failed: {failure}", failure.output)
        if failure.fault.kind == "needs_newer":
            return Rung(name=card.name, verdict="unavailable", reason=str(failure))
        return self._failed(card, str(failure), failure.output)

    def vet(self, card: Card, below: Sequence[Card]) -> Card | Rung:
        """The card, with its choice made, if it may be raced; or the rung that says why not."""
        try:
            choices = self.survey.answer(card).choices
            if choices and card.choice is None:
                self.on_activity(f"{card.name}: choosing among {', '.join(choices)}")
                card = self.runner.choose(below, [card.choosing(choice) for choice in choices])
            checked = self.checked[card.name] = self._check(card, below)
        except WorkerFailed as failure:
            return self._lost(card, failure)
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
        return card

    def _check(self, card: Card, below: Sequence[Card]) -> Checked:
        # Alone, or bf16's wide tolerance would hide this rung's own error.
        self.on_activity(f"{card.name}: checking the numerics")
        began = time.monotonic()
        checked = self.runner.check([*prerequisites(card, [*below, card]), card])
        spent = time.monotonic() - began
        if checked.in_effect is False and any(other.is_among(card.after) for other in below):
            # It may act only on what comes before it, as persistent workers need workers.
            needing = card.model_copy(update={"requires": [*card.requires, *card.after]})
            checked = self.runner.check([*prerequisites(needing, [*below, card]), card])
        self.check_seconds = min(self.check_seconds or spent, spent, 2 * self.survey.start_seconds)
        return checked

    def race(
        self,
        card: Card,
        reference: Sequence[Card],
        candidate: Sequence[Card],
        budget: Budget,
    ) -> tuple[Rung, Outcome | None]:
        """`card` has been vetted, and is in `candidate`. With no outcome it cannot be kept."""
        self.on_activity(f"{card.name}: measuring")
        try:
            outcome = self.runner.race(reference, candidate, budget)
        except WorkerFailed as failure:
            return self._lost(card, failure), None
        checked = self.checked[card.name]
        rung = Rung(
            name=card.name,
            verdict="unavailable",
            choice=card.choice,
            goal=card.goal,
            numerics=checked.judgement.answer,
        )
        place, status = list(candidate).index(card), outcome.statuses[0]
        if preempted := status.preempted[place]:
            rival, hook = preempted
            rung.reason = f"its {hook} hook is never called, because {rival} has taken that job"
            return rung, None
        rung = rung.model_copy(update=dict(outcome.candidate))
        rung.verdict, rung.speedup = outcome.estimate.verdict, outcome.estimate.interval
        rung.on_top_of = [each.name for each in reference]
        rung.reference, rung.rounds = outcome.reference, outcome.rounds
        rung.detail = status.details[place]
        if card.slow_start and checked.detail:  # later workers find its work in a cache
            rung.detail = f"the first run {checked.detail}; the last {rung.detail}"
        _add_costs(rung, checked.one_off_seconds if card.slow_start else 0.0)
        if checked.judgement.answer == "unclear":
            rung.reason = f"numerics unclear: {checked.judgement.reason}"
        if outcome.diverged:
            rung.verdict, rung.numerics = "changes_results", "differs"
            rung.reason = "its weights became NaN or infinite, and the baseline's did not"
            return rung, None
        if rung.verdict == "slower":
            rung.say_first(f"a step takes {1 / rung.speedup.value:.3g}× as long")
        return rung, outcome


def _add_costs(rung: Rung, cold_seconds: float) -> None:
    assert rung.reference and rung.speedup
    before, after = rung.reference.peak_memory_bytes, rung.peak_memory_bytes
    rung.memory_saved = 1 - after / before if before and after else None
    extra = (rung.warm_up_seconds or 0) - (rung.reference.warm_up_seconds or 0)
    rung.one_off_seconds = max(0.0, extra, cold_seconds)
    if rung.verdict == "faster" and rung.reference.step_ms:
        saved_ms = rung.reference.step_ms * (1 - 1 / rung.speedup.value)
        rung.pays_back_after_steps = math.ceil(1000 * rung.one_off_seconds / saved_ms)
