"""What a ladder hands over for a script, proven as `optimize` proves its own."""

import contextlib
from dataclasses import dataclass

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.race import Outcome
from perfadvisor.optimize.estimating import Estimator
from perfadvisor.optimize.proving import LATER, Proposal, Prover
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.registry.selection import needs
from perfadvisor.results.cards import Card
from perfadvisor.results.races import LadderResult


@dataclass
class LadderEnding:
    prover: Prover
    result: LadderResult
    _compared: Proposal | None = None

    def compare(self, stack: list[Card], budget: Budget) -> Outcome:
        """The ladder's total: the program that would be handed over, against the user's own."""
        proposal = self.prover.propose(stack)
        self.prover.runner.as_it_runs = True
        try:
            proposal.outcome = self.prover.compare(proposal, budget.afresh())
        except WorkerFailed as failure:
            if not (proposal.edits and proposal.target):
                raise
            proposal.take(proposal.edits.withheld(f"the script then fails: {failure}"))
            proposal.outcome = self.prover.compare(proposal, budget.afresh())
        self._compared = proposal
        return proposal.outcome

    def _proposal(self, stack: list[Card]) -> Proposal:
        compared = self._compared
        if compared and [c.label for c in compared.stack] == [c.label for c in stack]:
            return compared
        return self.prover.propose(stack, may_withhold=True)

    def rehearsed(self, winners: list[Card]) -> Proposal:
        """An optimization that fails in validation or saving is taken out of `winners`."""
        while True:
            proposal, why = self._proposal(winners), ""
            assert proposal.edits is not None
            try:
                if winners:
                    run = self.prover.rehearse(proposal.stack, proposal.plugins, proposal.target)
                    proposal.rehearsal, why = run, LATER + str(run.failure) if run.failure else ""
            except OutOfTime:
                proposal.warnings.append(
                    "There was no time to run it through validation and saving."
                )
            if not why:
                return proposal
            if not (found := self.prover.blame(proposal.stack, bool(proposal.target), why)):
                proposal.take(proposal.edits.withheld(why))
                proposal.rehearsal = None
                return proposal
            self._take_out(winners, *found)

    def _take_out(self, winners: list[Card], culprit: Card, why: str) -> None:
        result = self.result
        gone = [c for c in winners if c.name == culprit.name or needs(c, culprit, winners)]
        winners[:] = [card for card in winners if card not in gone]
        for rung in (rung for rung in result.rungs if any(rung.name == c.name for c in gone)):
            rung.verdict, rung.kept, rung.reason = "failed", False, why
        # The total was of a stack that no longer stands.
        result.recommended = [c.name for c in winners if c.name in result.recommended]
        result.total, result.total_verdict, result.total_figures = None, None, None
        result.total_of, result.total_rounds = [], []
        if result.recommended:
            result.warnings.append(f"Without {culprit.name}, the total has not been measured.")

    def shortens_the_run(self, proposal: Proposal) -> bool:
        """False only if the total was measured, and its costs outweigh it in this run."""
        result = self.result
        if not (proposal.outcome and self.prover.steps and result.share_saved()):
            return True
        with contextlib.suppress(OutOfTime):
            self.prover.rehearse_the_original(beside=proposal)
        rungs = (rung for rung in result.rungs if rung.name in result.recommended)
        slow = {card.name for card in proposal.stack if card.slow_start}
        one_offs = [rung.one_off_seconds or 0.0 for rung in rungs if rung.name in slow]
        proposal.one_off_seconds = max([proposal.one_off_seconds, *one_offs])
        result.whole_run_speedup = Estimator(self.prover).speedup(proposal)
        is_for_memory = any(card.goal == "memory" for card in proposal.stack)
        return is_for_memory or result.whole_run_speedup.value > 1
