"""Runs a script with short epochs, so that it soon validates, saves and reaches its end."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from perfadvisor.measure.between_steps import observe_steps
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import EPOCH_START, FIRST_BATCH, Lap, Mode, Schedule, ShortEpochs
from perfadvisor.results.plugin_info import PluginInfo

STEPS_IN_AN_EPOCH = 2
#: A rehearsal stops after these seconds, but not before it has passed the end of a shortened epoch.
SECONDS = 8.0
#: The longest wait between two steps. It allows for a validation that is far longer than a step.
MAX_PAUSE_SECONDS = 90.0
#: A run with at most this many epochs is rehearsed to its end.
FEW_EPOCHS = 5
#: A script whose first of several trainings is this short is run uncut for up to this long, to
#: learn its length.
SHORT_TRAINING_SECONDS, WHOLE_RUN_SECONDS = 8.0, 25.0
BETWEEN_STEPS = ("validation", "saving")


@dataclass
class Rehearsal:
    """What happened in one run with short epochs."""

    #: The steps after the first.
    laps: list[Lap] = field(default_factory=list)
    #: The time up to the end of the first step, or None if the worker was forked.
    cold_start_seconds: float | None = None
    #: The time from the end of the first step until the rehearsal stopped.
    seconds: float = 0.0
    has_ended: bool = False
    #: The script has ended or failed, and was not just interrupted.
    has_stopped: bool = False
    #: It was stopped because it took no step for `MAX_PAUSE_SECONDS`.
    has_timed_out: bool = False
    failure: WorkerFailed | None = None
    #: The peak memory up to its last step, which includes validation and the largest batch.
    peak_bytes: int = 0
    #: What caches will add to that, once they are full.
    cache_bytes: int = 0
    #: For each optimization that has fallen back, the reason.
    fallbacks: dict[str, str] = field(default_factory=dict)

    @property
    def stepping_seconds(self) -> float:
        return sum(sum(lap.phases.values()) for lap in self.laps)

    def went_through(self) -> list[str]:
        """List, for the user, the parts of a run that the rehearsal covered."""
        kinds = {EPOCH_START: "an epoch's end", "validation": "validation", "saving": "a save"}
        seen = [
            words for kind, words in kinds.items() if any(kind in lap.pauses for lap in self.laps)
        ]
        return [*seen, *(["the script's end"] if self.has_ended else [])]

    def times(self, kind: str) -> list[float]:
        """Return the seconds of each pause of this kind, such as "validation" or "saving"."""
        return [lap.pauses[kind] for lap in self.laps if kind in lap.pauses]

    def count(self, kind: str, schedule: Schedule, steps: int, epoch: int | None) -> int:
        """Return how often a real run of this many `steps` has such a pause.

        `epoch` is the number of steps in one of its epochs.
        """
        seen = [lap for lap in self.laps if kind in lap.pauses]
        period = schedule.validates_every if kind == "validation" else schedule.saves_every
        if seen and all(EPOCH_START in lap.pauses for lap in seen):
            # A script may do it only in every few epochs.
            ends = [kind in lap.pauses for lap in self.laps if EPOCH_START in lap.pauses]
            places = [number for number, has_it in enumerate(ends) if has_it]
            epochs = places[-1] - places[-2] if len(places) > 1 else len(ends)
            period = period or (epoch and epoch * epochs)
        # Work in every step counts as part of the step. The last pause is counted with the script's
        # end.
        is_periodic = seen and period and period > 1
        return max(len(seen), steps // period - self.has_ended if period and is_periodic else 0)

    def seconds_between_steps(self, schedule: Schedule, steps: int, epoch: int | None) -> float:
        """Estimate the real run's total time outside its steps and epoch starts."""
        starting = sum(sum(self.times(kind)) for kind in (EPOCH_START, FIRST_BATCH))
        seconds = max(0.0, self.seconds - self.stepping_seconds - starting)
        for kind in filter(self.times, BETWEEN_STEPS):
            unseen = self.count(kind, schedule, steps, epoch) - len(self.times(kind))
            seconds += unseen * statistics.fmean(self.times(kind))
        return seconds


def first_of_short_trainings(discovery: Discovery, steps: int | None) -> int | None:
    """Return the steps of the measured training, if it is short and more trainings follow it.

    Such a script is rehearsed uncut to learn its length, unless the run's `steps` are known.
    """
    script = discovery.statuses[0].script
    schedule = script.schedule if script else Schedule()
    is_first = schedule.training == 1 and schedule.later_trainings and schedule.is_exact
    is_short = (schedule.steps or math.inf) * discovery.step_seconds < SHORT_TRAINING_SECONDS
    return schedule.steps if is_first and is_short and not steps else None


def short_epochs(discovery: Discovery, steps: int | None) -> ShortEpochs | None:
    """Return how to cut each epoch to `STEPS_IN_AN_EPOCH` steps, or None if that does not apply."""
    status = discovery.statuses[0]
    if first_of_short_trainings(discovery, steps):
        return None
    batches = status.script.batches_in_an_epoch if status.script else None
    if not (batches and status.steps_per_epoch and status.steps_per_epoch > STEPS_IN_AN_EPOCH):
        return None
    return ShortEpochs(batches, STEPS_IN_AN_EPOCH * round(batches / status.steps_per_epoch))


def _may_soon_validate_again(run: Rehearsal, discovery: Discovery) -> bool:
    """Whether the rehearsal has seen one validation, and a second is worth waiting for."""
    places = [number for number, lap in enumerate(run.laps) if "validation" in lap.pauses]
    if len(places) != 1 or run.seconds > 2 * SECONDS:
        return False
    status = discovery.statuses[0]
    period = status.script.schedule.validates_every if status.script else None
    if period and period != status.steps_per_epoch:
        return period * discovery.step_seconds < 2 * SECONDS
    return sum(EPOCH_START in lap.pauses for lap in run.laps[places[0] :]) < FEW_EPOCHS


def rehearse(
    runner: Runner,
    discovery: Discovery,
    plugins: Sequence[PluginInfo],
    target: Target | None,
    steps: int | None,
    may_compile: bool = False,
    is_brief: bool = False,
) -> Rehearsal:
    """Run the script with short epochs, and return what happened.

    `steps` is the length of the real run. With `is_brief`, it stops after its first epoch.
    """
    run, epoch = Rehearsal(), discovery.statuses[0].steps_per_epoch
    cut = short_epochs(discovery, steps)
    is_short = bool(cut and steps and epoch and steps / epoch <= FEW_EPOCHS)
    # It takes a third epoch to show that a cache is never read.
    epoch_ends = 2 if any(plugin.fills_a_cache for plugin in plugins) else 1
    seconds = WHOLE_RUN_SECONDS if first_of_short_trainings(discovery, steps) else SECONDS
    runner.close_idle_worker()
    with runner.start(plugins, Mode(short_epochs=cut, to_the_end=True), target) as worker:
        began = time.monotonic()
        try:
            timed_worker = TimedWorker(worker, runner.timeouts)
            timed_worker.wait_until_ready()
            if not worker.processes.launch.may_fork:
                run.cold_start_seconds = time.monotonic() - began
            began = time.monotonic()
            max_pause = max(MAX_PAUSE_SECONDS, 4 * FEW_EPOCHS * discovery.step_seconds)
            max_pause *= 4 if may_compile else 1
            while True:
                worker.deadline = min(runner.timeouts.deadline, time.monotonic() + max_pause)
                stretch = 1 if cut else math.ceil(0.3 / discovery.step_seconds)
                ranks = observe_steps(timed_worker, stretch)
                run.laps += ranks[0].laps
                run.peak_bytes = max(rank.peak_bytes for rank in ranks)
                run.cache_bytes, run.fallbacks = ranks[0].cache_bytes, ranks[0].fallbacks
                run.seconds = time.monotonic() - began
                # Run one step into the next epoch, which shows whether the epoch's end broke
                # anything.
                is_past_epoch = not cut or len(run.times(EPOCH_START)) >= epoch_ends
                # If no epoch has ended by now, shortening the epochs did not work.
                is_past_epoch |= len(run.laps) > 4 * STEPS_IN_AN_EPOCH
                is_uncut = len(run.laps) > (FEW_EPOCHS + 1) * STEPS_IN_AN_EPOCH
                is_past_epoch |= is_brief and bool(run.times("validation"))
                is_done = is_brief or (run.seconds > seconds and (is_uncut or not is_short))
                # Validation is compared from its second time on, if that comes soon.
                is_done &= is_brief or not _may_soon_validate_again(run, discovery)
                if is_past_epoch and is_done:
                    return run
        except WorkerFailed as failure:
            run.has_ended = failure.fault.kind == "finished"
            run.has_stopped = failure.fault.kind in ("finished", "error")
            run.failure = None if run.has_ended else failure
        except OutOfTime:
            if time.monotonic() > runner.timeouts.deadline:
                raise
            run.has_timed_out = True
        run.seconds = time.monotonic() - began
    return run
