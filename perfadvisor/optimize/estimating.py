"""Estimates a proposal's effect on the whole run, from its benchmark and the rehearsals."""

import statistics
from dataclasses import dataclass

from perfadvisor.measure.runner import BASELINE_TIMING_SECONDS
from perfadvisor.optimize.proving import Proposal, Prover
from perfadvisor.optimize.rehearsal import BETWEEN_STEPS, Rehearsal
from perfadvisor.optimize.run_time import RunTime, extra_beyond_noise
from perfadvisor.protocol import EPOCH_START, Schedule
from perfadvisor.results.base import Interval
from perfadvisor.results.plugin_info import changing_batches

#: The time that `perfadvisor run` needs to read the plugins and stage the probe, before the script
#: starts.
RUN_START_SECONDS = 0.6
#: A rehearsal misses the first step, and the last few before the script stops.
NEARLY_ALL = 0.9


@dataclass
class Estimator:
    """Turns a faster step into a speedup of the whole run, with the costs outside the steps."""

    prover: Prover

    @property
    def _real_run(self) -> tuple[Schedule, int, int | None]:
        """The real run's schedule, its number of steps, and its steps in an epoch."""
        status = self.prover.discovery.statuses[0]
        schedule = status.script.schedule if status.script else Schedule()
        steps = self.prover.steps or self.prover.first_training
        return schedule, steps or 0, status.steps_per_epoch

    def _whole_runs(self, proposal: Proposal | None) -> list[Rehearsal]:
        """Return the original's rehearsal and the proposal's, if each was the real run in full.

        A script may end in an error of its own, as some notebooks do. That counts only if it has
        taken nearly enough steps for all its trainings, since the sandbox may be to blame.
        """
        original = self.prover.rehearsed_original
        if not (original and self.prover.first_training):
            return []
        runs = [original, *([proposal.rehearsal] if proposal and proposal.rehearsal else ())]
        is_alike = len({len(run.laps) for run in runs}) == 1
        schedule, steps, _ = self._real_run
        has_trained = len(original.laps) > NEARLY_ALL * steps * (1 + len(schedule.later_trainings))
        is_over = all(run.has_ended or (run.has_stopped and has_trained) for run in runs)
        return runs if is_alike and is_over else []

    def _between_steps(self, proposal: Proposal | None) -> tuple[float, float]:
        """Return the whole run's seconds of validation and saving, without and with the change."""
        original, proposed = (
            self.prover.rehearsed_original,
            proposal.rehearsal if proposal else None,
        )
        have_both_ended = proposed and original and proposed.has_ended and original.has_ended
        is_slow = proposal and any(plugin.slow_start for plugin in proposal.stack)
        if not (proposed and original) or have_both_ended or is_slow:
            both = original or proposed, proposed or original
            before, after = (
                run.seconds_between_steps(*self._real_run) if run else 0.0 for run in both
            )
            return before, after
        before = after = proposed.seconds_between_steps(*self._real_run)
        for kind in BETWEEN_STEPS:
            # The first time is the slowest, so the same number from each run is compared.
            pairs = list(zip(original.times(kind), proposed.times(kind), strict=False))
            gap = statistics.fmean(old - new for old, new in pairs) if pairs else 0.0
            # A script that reached its end did it once more there.
            before += gap * (proposed.count(kind, *self._real_run) + proposed.has_ended)
        return max(0.0, before), after

    def run_time(self, proposal: Proposal | None) -> RunTime | None:
        """Return the original's run time, or None if it is unknown or cannot be compared."""
        # With different batches the gain is per sample, and the run may have more samples.
        steps, whole_runs = self._real_run[1], self._whole_runs(proposal)
        if not (self.prover.steps or whole_runs) or (proposal and changing_batches(proposal.stack)):
            return None
        discovery, outcome = self.prover.discovery, proposal.outcome if proposal else None
        step = discovery.step_seconds + discovery.phases.get(EPOCH_START, 0.0)
        if outcome and outcome.reference.step_ms:  # weigh both readings by their length
            timed_seconds = (
                sum(round_.reference_ms * round_.reference_steps for round_ in outcome.rounds)
                / 1000
            )
            readings = step, outcome.reference.step_ms / 1000
            step = statistics.fmean(readings, [max(BASELINE_TIMING_SECONDS, step), timed_seconds])
        # The first start ran beside the fork server's and with cold caches, so take the quickest.
        runs = self.prover.rehearsed_original, proposal.rehearsal if proposal else None
        cold = (run.cold_start_seconds for run in runs if run)
        start = min([discovery.start_seconds, *filter(None, cold)])
        if whole_runs:  # the later trainings count as other work
            return RunTime(steps, start, step, whole_runs[0].seconds - (steps - 1) * step)
        return RunTime(steps, start, step, self._between_steps(proposal)[0])

    def _starting_seconds(self, proposal: Proposal) -> float:
        """Return the seconds that the proposal adds to the start-up and the first steps."""
        assert proposal.outcome is not None
        before, after = proposal.outcome.reference, proposal.outcome.candidate
        warming = extra_beyond_noise(before.warm_up_seconds or 0, after.warm_up_seconds or 0)
        starting = extra_beyond_noise(before.start_seconds or 0, after.start_seconds or 0)
        needs_run = self.prover.is_script and not all(p.is_tried for p in proposal.plugins)
        return max(proposal.one_off_seconds, warming, starting) + RUN_START_SECONDS * needs_run

    def extra_seconds(self, proposal: Proposal, is_worst_case: bool = False) -> float:
        """Return the seconds that the proposal adds outside the steps: once, and between them."""
        assert proposal.outcome is not None
        before, after = proposal.outcome.reference, proposal.outcome.candidate
        extra = self._starting_seconds(proposal)
        original, proposed = self._between_steps(proposal)
        extra += (
            max(0.0, proposed - original)
            if is_worst_case
            else extra_beyond_noise(original, proposed)
        )
        run = proposal.rehearsal
        if run and any(plugin.slow_start for plugin in proposal.stack):
            # A compiler may compile again later in the run, as for a short last batch.
            extra += extra_beyond_noise(
                len(run.laps) * (after.step_ms or 0) / 1000, run.stepping_seconds
            )
        if any(plugin.fills_a_cache for plugin in proposal.stack):
            # Until it is full, one process may have to do what all the workers did before.
            workers = self.prover.discovery.statuses[0].loader_workers
            kept = min((status.loader_workers for status in proposal.outcome.statuses), default=1)
            slowdown = max(1.0, workers / max(1, kept))
            saved_ms = max(0.0, slowdown * (before.step_ms or 0) - (after.step_ms or 0))
            extra += self._steps_to_fill_a_cache() * saved_ms / 1000
        return extra - self._validation_saving(proposal)

    def _steps_to_fill_a_cache(self) -> int:
        """Each rank has a cache of its own, and gets other samples in every epoch."""
        _, steps, epoch = self._real_run
        return min(steps, (epoch or steps) * len(self.prover.discovery.statuses))

    def _validation_saving(self, proposal: Proposal) -> float:
        """Return the seconds that an optimization of validation is sure to save in the whole run.

        It compares the original's quickest validation with the proposal's slowest, after the first
        of each, and allows for the variance between processes.
        """
        original, proposed = self.prover.rehearsed_original, proposal.rehearsal
        if not (original and proposed and any("validation" in p.saves for p in proposal.stack)):
            return 0.0
        before, after = (run.times("validation")[1:] for run in (original, proposed))
        if not (before and after):
            return 0.0
        saved = extra_beyond_noise(max(after), min(before))
        return saved * proposed.count("validation", *self._real_run)

    def speedup(self, proposal: Proposal) -> Interval:
        """Return the speedup of the whole run or, if its length is unknown, of a step."""
        assert proposal.outcome is not None
        step_speedup, run = proposal.outcome.estimate.interval, self.run_time(proposal)
        if run is None:
            return step_speedup
        speedup = run.speedup(step_speedup, self.extra_seconds(proposal))
        speedup.low = run.speedup(
            step_speedup, self.extra_seconds(proposal, is_worst_case=True)
        ).low
        if len(whole_runs := self._whole_runs(proposal)) == 2:
            before, after = (each.seconds for each in whole_runs)
            clocked = run.clocked_speedup(before, after + self._starting_seconds(proposal))
            # The benchmark shows the first training's gain alone, but shows it more precisely.
            if clocked.low > speedup.low or clocked.high < speedup.low:
                return clocked
        return speedup

    def is_a_gain(self, proposal: Proposal) -> bool:
        """Whether steps or validation are proven faster, and the run is shorter even at worst."""
        assert proposal.outcome is not None
        is_faster = proposal.outcome.estimate.verdict == "faster"
        saves_validation = self.run_time(proposal) and self._validation_saving(proposal)
        return bool(is_faster or saves_validation) and self.speedup(proposal).low > 1
