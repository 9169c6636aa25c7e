"""What a ladder hands over for a script, proven as `optimize` proves its own."""

import contextlib
from dataclasses import dataclass

from perfadvisor.measure.benchmark.ab_benchmark import BenchmarkResult
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.ladder import forecast
from perfadvisor.measure.ladder.recommending import is_proven, wins_by_memory
from perfadvisor.optimize.estimating import Estimator
from perfadvisor.optimize.proving import LATER, Proposal, Prover
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.registry.selection import needs
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import LadderResult, Rung

_UNREHEARSED = "there was no time to run it through validation and saving"


@dataclass
class LadderEnding:
    prover: Prover
    result: LadderResult
    budget: Budget
    _compared: Proposal | None = None

    def compare(self, stack: list[PluginInfo], budget: Budget) -> BenchmarkResult:
        """The ladder's total: the program that would be handed over, against the user's own."""
        proposal = self.prover.propose(stack)
        try:
            outcome = self._time(proposal, budget)
        except WorkerFailed as failure:
            if not (proposal.edits and proposal.has_edits):
                raise
            proposal.take(proposal.edits.withheld(f"the script then fails: {failure}"))
            outcome = self._time(proposal, budget)
        self._compared = proposal
        return outcome

    def _time(self, proposal: Proposal, budget: Budget) -> BenchmarkResult:
        self.prover.runner.like_real_run = budget.is_thorough = True
        proposal.outcome = self.prover.compare(proposal, budget.afresh())
        return proposal.outcome

    def _proposal(self, stack: list[PluginInfo]) -> Proposal:
        compared = self._compared
        if compared and [c.label for c in compared.stack] == [c.label for c in stack]:
            return compared
        return self.prover.propose(stack, may_withhold=True)

    def rehearsed(self, winners: list[PluginInfo]) -> Proposal:
        """An optimization that fails in validation or saving is taken out of `winners`."""
        while True:
            proposal = self._proposal(winners)
            assert proposal.edits is not None
            if not winners:
                return proposal
            try:
                run = self.prover.rehearse(proposal.stack, proposal.plugins, proposal.target)
            except OutOfTime:
                proposal.warnings.append(f"{_UNREHEARSED.capitalize()}.")
                if proposal.has_edits:
                    proposal.take(proposal.edits.withheld(_UNREHEARSED))
                return proposal
            if not run.failure:
                proposal.rehearsal = run
                return proposal
            why = LATER + str(run.failure)
            if not (found := self.prover.blame(proposal.stack, proposal.has_edits, why)):
                proposal.take(proposal.edits.withheld(why))
                return proposal
            self._take_out(winners, *found)

    def _take_out(self, winners: list[PluginInfo], culprit: PluginInfo, why: str) -> None:
        result = self.result
        gone = [c for c in winners if c.name == culprit.name or needs(c, culprit, winners)]
        winners[:] = [plugin for plugin in winners if plugin not in gone]
        for rung in (rung for rung in result.rungs if any(rung.name == c.name for c in gone)):
            rung.verdict, rung.kept, rung.reason = "failed", False, why
        # The total was of a stack that no longer stands.
        result.recommended = [c.name for c in winners if c.name in result.recommended]
        result.total, result.total_verdict, result.total_figures = None, None, None
        result.total_of, result.total_rounds = [], []

    def _time_again(self, proposal: Proposal) -> None:
        """For a program that is not the one of the total."""
        result, cost = self.result, forecast.cross_process(self.prover.discovery)
        if self.budget.lacks(cost.least):
            raise OutOfTime
        strict = self.budget.strict
        outcome = self._time(
            proposal, self.budget.portion() if strict else Budget(cost.allowed, strict)
        )
        if not result.settings.get("keep_all"):
            result.total, result.total_verdict = outcome.estimate.interval, outcome.estimate.verdict
            result.total_of, result.total_is_measured = list(result.recommended), True
            result.total_figures = outcome.reference, outcome.candidate
            result.total_rounds, result.total_reason = outcome.rounds, None

    def _pays_back(self, rung: Rung) -> bool:
        return (rung.pays_back_after_steps or 0) <= (self.prover.steps or float("inf"))

    def shortens_the_run(self, proposal: Proposal) -> bool:
        result = self.result
        rungs = [rung for rung in result.rungs if rung.name in result.recommended]
        if not rungs:
            return True
        try:
            if not proposal.outcome:
                self._time_again(proposal)
        except OutOfTime:  # the rungs' own races must do
            return any(map(is_proven, rungs)) and all(map(self._pays_back, rungs))
        except WorkerFailed as failure:
            result.warnings.append(f"What would be handed over fails: {failure}.")
            return False
        assert proposal.outcome is not None
        is_for_memory = any(map(wins_by_memory, rungs))
        if proposal.outcome.diverged or (proposal.outcome.estimate.interval.low <= 1):
            return is_for_memory and not proposal.outcome.diverged
        if not (estimator := Estimator(self.prover)).run_time(proposal):
            return True
        with contextlib.suppress(OutOfTime):
            self.prover.rehearse_the_original(beside=proposal)
        slow = {plugin.name for plugin in proposal.stack if plugin.slow_start or plugin.is_tried}
        one_offs = [rung.one_off_seconds or 0.0 for rung in rungs if rung.name in slow]
        proposal.one_off_seconds = max([proposal.one_off_seconds, *one_offs])
        result.whole_run_speedup = estimator.speedup(proposal)
        return is_for_memory or result.whole_run_speedup.value > 1
