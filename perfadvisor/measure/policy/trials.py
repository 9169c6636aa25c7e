"""One optimization on trial: is it possible here, is it right, and is it faster?"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from perfadvisor.measure import stats
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.checker import Checked
from perfadvisor.measure.numerics import ANOTHER_TRAINING
from perfadvisor.measure.policy.levels import Levels
from perfadvisor.measure.policy.recommending import WORTH_OF_MEMORY
from perfadvisor.measure.race import Outcome
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.survey import Survey
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.cards import Card
from perfadvisor.results.races import PhaseSaving, Rung

#: A card acts on a phase if it claims over this share of it; and must save this much of the step.
MAIN_PHASE, PHASE_WORTH = 0.5, 0.01


@dataclass
class Trials:
    survey: Survey
    runner: Runner
    #: Saves a failed rung's output, and returns where.
    save_log: Callable[[str, str], str | None] = lambda name, output: None
    on_activity: Callable[[str], None] = lambda activity: None
    checked: dict[str, Checked] = field(default_factory=dict)
    levels: Levels = field(default_factory=lambda: Levels([], []))
    _by_stack: dict[tuple[str, ...], Checked] = field(default_factory=dict)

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

    def vet(self, card: Card, below: Sequence[Card], alone: bool = True) -> Card | Rung:
        """The card, with its choice made, if it may be kept; or the rung that says why not.

        Unless it is checked `alone`, bf16's wide tolerance below it may hide its own error.
        """
        try:
            choices = self.survey.answer(card).choices
            if choices and card.choice is None:
                self.on_activity(f"{card.name}: choosing among {', '.join(choices)}")
                card = self.runner.choose(below, [card.choosing(choice) for choice in choices])
            checked = self.checked[card.name] = self._check(card, below, alone)
        except WorkerFailed as failure:
            return self._lost(card, failure)
        judgement = checked.judgement
        if judgement.has_other_batches and card.is_tried:
            card.changes = "batches"  # in place, for every stack that it joins
        rung = Rung(
            name=card.name, verdict="unclear", choice=card.choice, numerics=judgement.answer
        )
        if judgement.answer == "differs":
            rung.verdict, rung.reason = "changes_results", judgement.reason
            return rung
        if checked.in_effect is False:
            rung.verdict, rung.reason = "unavailable", "it was applied, but did not take effect"
            if checked.detail:
                rung.reason += f": {checked.detail}"
            if card.after:
                rung.reason += f"; it may need {' or '.join(card.after)} first"
            return rung
        return card

    def check(self, stack: Sequence[Card]) -> Checked:
        if (key := tuple(sorted(card.label for card in stack))) not in self._by_stack:
            self._by_stack[key] = self.runner.check(stack)
        return self._by_stack[key]

    def has_passed_together(self, stack: Sequence[Card]) -> bool:
        """In one check, perhaps with others."""
        passed = (key for key, c in self._by_stack.items() if c.judgement.answer != "differs")
        return any({card.label for card in stack} <= set(key) for key in passed)

    def _check(self, card: Card, below: Sequence[Card], alone: bool) -> Checked:
        self.on_activity(f"{card.name}: checking the numerics")
        checked = self.check([*(prerequisites(card, [*below, card]) if alone else below), card])
        if checked.in_effect is False and any(other.is_among(card.after) for other in below):
            # It may act only on what comes before it, as persistent workers need workers.
            needing = card.model_copy(update={"requires": [*card.requires, *card.after]})
            checked = self.check([*prerequisites(needing, [*below, card]), card])
        return checked

    def screen(
        self, card: Card, reference: Sequence[Card], candidate: Sequence[Card], budget: Budget
    ) -> Outcome | None:
        self.on_activity(f"{card.name}: measuring in one process")
        return self.runner.screen(reference, candidate, budget)

    def level(self, old: Sequence[Card], new: Sequence[Card], outcome: Outcome) -> None:
        for stack, figures in ((old, outcome.reference), (new, outcome.candidate)):
            figures.precision = self.runner.precision(stack, figures.precision)
        self.levels.apply(old, new, outcome)

    def race(
        self,
        card: Card,
        reference: Sequence[Card],
        candidate: Sequence[Card],
        budget: Budget,
        may_switch: bool = True,
    ) -> tuple[Rung, Outcome | None]:
        """`card` has been vetted, and is in `candidate`. With no outcome it cannot be kept."""
        if not (may_switch and (outcome := self.screen(card, reference, candidate, budget))):
            self.on_activity(f"{card.name}: measuring")
            try:
                outcome = self.runner.race(reference, candidate, budget.afresh())
            except WorkerFailed as failure:
                return self._lost(card, failure), None
        return self.rung(card, reference, candidate, outcome)

    def rung(
        self, card: Card, reference: Sequence[Card], candidate: Sequence[Card], outcome: Outcome
    ) -> tuple[Rung, Outcome | None]:
        checked = self.checked.get(card.name)
        rung = Rung(name=card.name, verdict="unavailable", choice=card.choice, goal=card.goal)
        rung.numerics = checked.judgement.answer if checked else None
        place, status = outcome.stack.index(card), outcome.statuses[0]
        if preempted := status.preempted[place]:
            rival, hook = preempted
            rung.reason = f"its {hook} hook is never called, because {rival} has taken that job"
            return rung, None
        self.level(reference, candidate, outcome)
        rung = rung.model_copy(update=dict(outcome.candidate))
        rung.verdict, rung.speedup = outcome.estimate.verdict, outcome.estimate.interval
        rung.on_top_of = [each.name for each in reference]
        rung.reference, rung.rounds = outcome.reference, outcome.rounds
        rung.detail, rung.switched = status.details[place], outcome.estimate.switched
        rung.phase_saving = _phase_saving(card, outcome)
        # The first to compile has every cache cold: the check, unless it was timed before that.
        cold = checked if card.slow_start or card.is_tried else None
        if cold and card.slow_start and cold.detail and not rung.switched:
            rung.detail = f"the first run {cold.detail}; the last {rung.detail}"
        one_off = cold.one_off_seconds if cold else 0.0
        if any(each.slow_start and each not in candidate for each in reference):
            one_off = max(one_off, rung.warm_up_seconds or 0.0)  # its rival's is not paid as well
        _add_costs(rung, one_off)
        if card.changes == "batches":
            unit = "tokens" if rung.tokens_per_second else "samples"
            rung.another_training = True
            rung.reason = f"{ANOTHER_TRAINING}; the speedup is in {unit} a second"
        elif checked and checked.judgement.answer == "unclear":
            rung.reason = f"numerics unclear: {checked.judgement.reason}"
        if card.goal == "speed" and -(rung.memory_saved or 0) > WORTH_OF_MEMORY:
            rung.say_first(f"it takes {-(rung.memory_saved or 0):.0%} more memory")
        if outcome.diverged:
            rung.verdict, rung.numerics = "changes_results", "differs"
            rung.reason = "its weights became NaN or infinite, and the baseline's did not"
            return rung, None
        if rung.verdict == "slower" and not rung.another_training:
            rung.say_first(f"a step takes {1 / rung.speedup.value:.3g}× as long")
        return rung, outcome


def _phase_saving(card: Card, outcome: Outcome) -> PhaseSaving | None:
    """For a card that acts on one phase, which is far steadier than the whole step."""
    phases = [name for name, share in card.saves.items() if share > MAIN_PHASE]
    if len(phases) != 1 or len(outcome.phase_savings) < stats.MIN_PAIRS:
        return None
    saved = [each.get(phases[0], 0.0) for each in outcome.phase_savings]
    ms, width = statistics.fmean(saved), stats.half_width(saved)
    if ms - width < PHASE_WORTH * (outcome.reference.step_ms or 0):
        return None
    return PhaseSaving(phase=phases[0], ms=ms, low=ms - width, high=ms + width)


def _add_costs(rung: Rung, cold_seconds: float) -> None:
    assert rung.reference and rung.speedup
    before, after = rung.reference.peak_memory_bytes, rung.peak_memory_bytes
    rung.memory_saved = 1 - after / before if before and after else None
    extra = (rung.warm_up_seconds or 0) - (rung.reference.warm_up_seconds or 0)
    rung.one_off_seconds = max(0.0, extra, cold_seconds)
    if rung.verdict == "faster" and rung.reference.step_ms:
        saved_ms = rung.reference.step_ms * (1 - 1 / rung.speedup.value)
        rung.pays_back_after_steps = math.ceil(1000 * rung.one_off_seconds / saved_ms)
