"""The whole run's length before and after a proposal, from its comparison and the rehearsals."""

import statistics
from dataclasses import dataclass

from perfadvisor.measure.runner import READING_SECONDS
from perfadvisor.optimize.proving import Proposal, Prover
from perfadvisor.optimize.rehearsal import BETWEEN_STEPS
from perfadvisor.optimize.run_time import RunTime, extra_between_steps
from perfadvisor.protocol import EPOCH_START, Schedule
from perfadvisor.results.base import Interval
from perfadvisor.results.plugin_info import changing_batches

#: What `perfadvisor run` takes before the script starts, to read the plugins and stage the probe.
RUN_START_SECONDS = 1.0


@dataclass
class Estimator:
    prover: Prover

    @property
    def _run(self) -> tuple[Schedule, int, int | None]:
        status = self.prover.discovery.statuses[0]
        schedule = status.script.schedule if status.script else Schedule()
        return schedule, self.prover.steps or 0, status.steps_per_epoch

    def _between_steps(self, proposal: Proposal | None) -> tuple[float, float]:
        """The whole run's seconds of validation and saving: the original's, and the proposal's."""
        original, own = self.prover.rehearsed_original, proposal.rehearsal if proposal else None
        are_both_whole = own and original and own.has_ended and original.has_ended
        is_slow = proposal and any(plugin.slow_start for plugin in proposal.stack)
        if not (own and original) or are_both_whole or is_slow:
            both = original or own, own or original
            before, after = (e.seconds_between_steps(*self._run) if e else 0.0 for e in both)
            return before, after
        before = after = own.seconds_between_steps(*self._run)
        for kind in BETWEEN_STEPS:
            # The first is the slowest, so only as many as both have had are compared.
            pairs = list(zip(original.times(kind), own.times(kind), strict=False))
            gap = statistics.fmean(theirs - ours for theirs, ours in pairs) if pairs else 0.0
            before += gap * (own.count(kind, *self._run) + own.has_ended)  # one more at its end
        return max(0.0, before), after

    def run_time(self, proposal: Proposal | None) -> RunTime | None:
        """Of the original. None if its length is unknown."""
        # With other batches the gain is for each sample, and the run may have more of those.
        if not (steps := self.prover.steps) or (proposal and changing_batches(proposal.stack)):
            return None
        discovery, outcome = self.prover.discovery, proposal.outcome if proposal else None
        step = discovery.step_seconds + discovery.phases.get(EPOCH_START, 0.0)
        if outcome and outcome.reference.step_ms:  # each reading counts by its length
            timed = sum(e.reference_ms * e.reference_steps for e in outcome.rounds) / 1000
            readings = step, outcome.reference.step_ms / 1000
            step = statistics.fmean(readings, [max(READING_SECONDS, step), timed])
        # The first start shared the machine with the fork server's, and may have filled caches.
        runs = self.prover.rehearsed_original, proposal.rehearsal if proposal else None
        cold = (run.cold_start_seconds for run in runs if run)
        start = min([discovery.start_seconds, *filter(None, cold)])
        return RunTime(steps, start, step, self._between_steps(proposal)[0])

    def extra_seconds(self, proposal: Proposal, is_worst_case: bool = False) -> float:
        """What the change costs once, and between the steps."""
        assert proposal.outcome is not None
        before, after = proposal.outcome.reference, proposal.outcome.candidate
        warming = extra_between_steps(before.warm_up_seconds or 0, after.warm_up_seconds or 0)
        starting = extra_between_steps(before.start_seconds or 0, after.start_seconds or 0)
        extra = max(proposal.one_off_seconds, warming, starting)
        if self.prover.is_script and not all(plugin.is_tried for plugin in proposal.plugins):
            extra += RUN_START_SECONDS
        original, own = self._between_steps(proposal)
        extra += max(0.0, own - original) if is_worst_case else extra_between_steps(original, own)
        run = proposal.rehearsal
        if run and any(
            plugin.slow_start for plugin in proposal.stack
        ):  # as a short last batch does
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
