"""Proves one stack as it would be handed over: its numerics, its speed, and a rehearsed run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.race import Outcome
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.survey import Survey
from perfadvisor.optimize.rehearsal import Rehearsal, rehearse
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.results.base import Numerics
from perfadvisor.results.cards import Card
from perfadvisor.script.editing import patching


@dataclass
class Proposal:
    """A stack, and the program that has it: the edited script, with plugins for the rest."""

    stack: list[Card]
    plugins: list[Card]
    target: Target | None = None
    edits: patching.Edits | None = None
    numerics: Numerics | None = None
    one_off_seconds: float = 0.0
    outcome: Outcome | None = None
    rehearsal: Rehearsal | None = None
    warnings: list[str] = field(default_factory=list)


def first_to_fail(
    stack: Sequence[Card], objection: Callable[[list[Card]], str | None], whole: str
) -> tuple[Card, str]:
    """Bisects a stack to which there is the objection `whole`. Returns the culprit, and why."""
    passing, failing = 0, len(stack)
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if found := objection(list(stack[:middle])):
            failing, whole = middle, found
        else:
            passing = middle
    return stack[failing - 1], whole


@dataclass
class Prover:
    runner: Runner
    survey: Survey
    has_patch: bool
    #: Of the real run.
    steps: int | None
    on_activity: Callable[[str], None]
    #: What each stack's first steps took beyond the baseline's, with cold caches.
    _one_offs: dict[str, float] = field(default_factory=dict)
    _numerics: Numerics | None = None

    @property
    def is_script(self) -> bool:
        return self.runner.target.kind == "script"

    def objection_to_numerics(self, stack: list[Card]) -> str | None:
        # The wide tolerance of 16 bits would hide a fault of the others.
        exact = [card for card in stack if not card.computes_in]
        needs_own = any(
            not card.is_built_in or "data" in card.saves or not card.patch for card in exact
        )
        for checked_stack in [exact, stack] if needs_own and exact != stack else [stack]:
            self.on_activity("checking that it trains the same")
            try:
                checked = self.runner.check(checked_stack)
            except WorkerFailed as failure:
                return f"it fails: {failure}"
            if checked.judgement.answer == "differs":
                return f"it changes the training: {checked.judgement.reason}"
            for card in checked_stack:
                self._one_offs.setdefault(card.name, checked.one_off_seconds)
            self._numerics = checked.judgement.answer
        return None

    def propose(self, stack: list[Card]) -> Proposal:
        """For a stack that has just passed the numerics check."""
        stack = self.survey.with_edits(stack)
        proposal = Proposal(stack, stack, numerics=self._numerics)
        slow = (self._one_offs.get(card.name, 0.0) for card in stack if card.slow_start)
        proposal.one_off_seconds = max(slow, default=0.0)
        if self.is_script:
            self.on_activity("running the edits")
            status = self.survey.statuses[0]
            edits = patching.prepare(stack, status, self.runner, self.has_patch, proposal.warnings)
            if edits.unrun and self.has_patch:  # the budget ended while they ran
                raise OutOfTime
            proposal.edits, proposal.plugins, proposal.target = edits, edits.plugins, edits.script()
        return proposal

    def compare(self, proposal: Proposal, budget: Budget) -> Outcome:
        self.on_activity("timing it against the original")
        return self.runner.race([], proposal.plugins, budget, proposal.target, proposal.stack)

    @cached_property
    def original(self) -> Rehearsal:
        self.on_activity("running the original with short epochs")
        return rehearse(self.runner, self.survey, [], None, self.steps)

    @property
    def has_rehearsed_the_original(self) -> bool:
        return "original" in vars(self)

    def rehearse(self, plugins: list[Card], target: Target | None = None) -> Rehearsal:
        """Its failure is None if the original fails as soon, with epochs that short."""
        self.on_activity("running it through validation and saving")
        found = rehearse(self.runner, self.survey, plugins, target, self.steps)
        own = found.failure and self.original.failure
        if (
            found.failure
            and own
            and (
                own.fault.is_like(found.failure.fault)
                or own.fault.steps < found.failure.fault.steps
            )
        ):
            found.failure = None
        return found

    def failure_in_a_rehearsal(
        self, stack: list[Card], edits: patching.Edits
    ) -> tuple[Card, str] | None:
        """The optimization to blame, and why."""
        failure = self.rehearse(edits.plugins, edits.script()).failure
        return self.blame(stack, f"it fails later in the run: {failure}") if failure else None

    def blame(self, stack: list[Card], why: str) -> tuple[Card, str]:
        """For a stack that has failed as it would be handed over. If only edits do, the last."""
        if len(stack) > 1 and (found := self.objection_to_rehearsal(stack)):
            return first_to_fail(stack, self.objection_to_rehearsal, found)
        return stack[-1], why

    def objection_to_rehearsal(self, stack: list[Card]) -> str | None:
        failure = self.rehearse(stack).failure
        return f"it fails later in the run: {failure}" if failure else None
