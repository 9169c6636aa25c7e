"""Proves what a ladder hands over for a script, in the same way that `optimize` does."""

from dataclasses import dataclass

from perfadvisor.measure.benchmark.ab_benchmark import BenchmarkResult
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.ladder import forecast
from perfadvisor.measure.ladder.recommending import is_proven, wins_by_memory
from perfadvisor.optimize.estimating import Estimator
from perfadvisor.optimize.proving import FAILS_LATER, Proposal, Prover
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.registry.selection import needs
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import LadderResult, Rung

_UNREHEARSED = "there was no time to run it through validation and saving"


@dataclass
class LadderEnding:
    """Times and rehearses the edited script, and corrects the ladder's result to match."""

    prover: Prover
    result: LadderResult
    budget: Budget
    _compared: Proposal | None = None

    def compare(self, stack: list[PluginInfo], budget: Budget) -> BenchmarkResult:
        """Measure the ladder's total: the program to hand over, against the original."""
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
        """Return the proposal for this stack, reusing the one that was timed if it is the same."""
        compared = self._compared
        if compared and [plugin.label for plugin in compared.stack] == [
            plugin.label for plugin in stack
        ]:
            return compared
        return self.prover.propose(stack, may_withhold=True)

    def rehearsed(self, winners: list[PluginInfo]) -> Proposal:
        """Rehearse the winners, and return the proposal to hand over.

        An optimization that fails in validation or saving is removed from `winners`, in place.
        """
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
            why = FAILS_LATER + str(run.failure)
            if not (blamed := self.prover.blame(proposal.stack, proposal.has_edits, why)):
                proposal.take(proposal.edits.withheld(why))
                return proposal
            self._take_out(winners, *blamed)

    def _take_out(self, winners: list[PluginInfo], culprit: PluginInfo, why: str) -> None:
        result = self.result
        removed = [
            plugin
            for plugin in winners
            if plugin.name == culprit.name or needs(plugin, culprit, winners)
        ]
        winners[:] = [plugin for plugin in winners if plugin not in removed]
        for rung in result.rungs:
            if any(rung.name == plugin.name for plugin in removed):
                rung.verdict, rung.kept, rung.reason = "failed", False, why
        # The total was measured with the removed optimizations, so it no longer holds.
        result.recommended = [
            plugin.name for plugin in winners if plugin.name in result.recommended
        ]
        result.total, result.total_verdict, result.total_figures = None, None, None
        result.total_of, result.total_rounds = [], []

    def _time_again(self, proposal: Proposal) -> None:
        """Measure a new total, since the program has changed after the first one was measured."""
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
        """Whether the proposal is worth handing over: it shortens the run, or saves memory."""
        result = self.result
        rungs = [rung for rung in result.rungs if rung.name in result.recommended]
        if not rungs:
            return True
        try:
            if not proposal.outcome:
                self._time_again(proposal)
        except OutOfTime:  # decide from the rungs' own benchmarks
            return any(map(is_proven, rungs)) and all(map(self._pays_back, rungs))
        except WorkerFailed as failure:
            result.warnings.append(f"The script fails with the recommended changes: {failure}.")
            return False
        assert proposal.outcome is not None
        is_for_memory = any(map(wins_by_memory, rungs))
        if proposal.outcome.diverged or (proposal.outcome.estimate.interval.low <= 1):
            return is_for_memory and not proposal.outcome.diverged
        if not (estimator := Estimator(self.prover)).run_time(proposal):
            return True
        try:
            self.prover.rehearse_the_original(beside=proposal)
        except OutOfTime:
            result.warnings.append(
                "There was no time to run the original through validation and saving. The whole "
                "run's speedup assumes that the changes do not slow them down."
            )
        slow = {plugin.name for plugin in proposal.stack if plugin.slow_start or plugin.is_tried}
        one_offs = [rung.one_off_seconds or 0.0 for rung in rungs if rung.name in slow]
        proposal.one_off_seconds = max([proposal.one_off_seconds, *one_offs])
        result.whole_run_speedup = estimator.speedup(proposal)
        return is_for_memory or result.whole_run_speedup.value > 1
