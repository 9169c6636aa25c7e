"""The whole run's length before and after a proposal, from its comparison and the rehearsals."""

from dataclasses import dataclass

from perfadvisor.optimize.proving import Proposal, Prover
from perfadvisor.optimize.rehearsal import Rehearsal
from perfadvisor.optimize.run_time import RunTime, extra_between_steps
from perfadvisor.protocol import EPOCH_START, Schedule
from perfadvisor.results.base import Interval

#: What `perfadvisor run` takes before the script starts, to read the plugins and stage the probe.
RUN_START_SECONDS = 1.0


@dataclass
class Estimator:
    prover: Prover

    def _between_steps(self, run: Rehearsal | None) -> float:
        status, steps = self.prover.survey.statuses[0], self.prover.steps
        schedule = status.script.schedule if status.script else Schedule()
        epoch = status.steps_per_epoch
        return run.seconds_between_steps(schedule, steps or 0, epoch) if run else 0.0

    def run_time(self, proposal: Proposal | None) -> RunTime | None:
        """Of the original. None if its length is unknown."""
        if not (steps := self.prover.steps):
            return None
        survey = self.prover.survey
        timed = proposal and proposal.outcome and proposal.outcome.reference.step_ms
        seen = self.prover.original if self.prover.has_rehearsed_the_original else None
        other = self._between_steps(seen or (proposal.rehearsal if proposal else None))
        # A comparison has more steps, but its short turns make them a little slower.
        alone = survey.step_seconds + survey.phases.get(EPOCH_START, 0.0)
        step = (timed / 1000 + alone) / 2 if timed else alone
        return RunTime(steps, survey.start_seconds, step, other)

    def extra_seconds(self, proposal: Proposal, is_worst_case: bool = False) -> float:
        """What the change costs once, and between the steps."""
        assert proposal.outcome is not None
        before, after = proposal.outcome.reference, proposal.outcome.candidate
        warming = extra_between_steps(before.warm_up_seconds or 0, after.warm_up_seconds or 0)
        extra = max(proposal.one_off_seconds, warming)
        if self.prover.is_script and not all(card.is_tried for card in proposal.plugins):
            extra += RUN_START_SECONDS
        if (run := proposal.rehearsal) and self.prover.has_rehearsed_the_original:
            original, own = map(self._between_steps, (self.prover.original, run))
            extra += (
                max(0.0, own - original) if is_worst_case else extra_between_steps(original, own)
            )
        if run and any(card.slow_start for card in proposal.stack):  # as a short last batch does
            extra += extra_between_steps(
                len(run.laps) * (after.step_ms or 0) / 1000, run.stepping_seconds
            )
        return extra

    def speedup(self, proposal: Proposal) -> Interval:
        """Of the whole run or, where its length is unknown, of a step."""
        assert proposal.outcome is not None
        of_a_step, run = proposal.outcome.estimate.interval, self.run_time(proposal)
        if run is None:
            return of_a_step
        found = run.speedup(of_a_step, self.extra_seconds(proposal))
        found.low = run.speedup(of_a_step, self.extra_seconds(proposal, is_worst_case=True)).low
        return found

    def is_a_gain(self, proposal: Proposal) -> bool:
        assert proposal.outcome is not None
        return proposal.outcome.estimate.verdict == "faster" and self.speedup(proposal).low > 1
