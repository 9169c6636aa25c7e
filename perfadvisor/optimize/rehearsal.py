"""Runs a script with short epochs, so that it soon validates, saves and comes to its end."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from perfadvisor.measure.between_steps import watch_steps
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import EPOCH_START, FIRST_BATCH, Lap, Mode, Schedule, ShortEpochs
from perfadvisor.results.plugin_info import PluginInfo

STEPS_IN_AN_EPOCH = 2
#: It stops after these seconds, once it has been through an epoch's end, if there is one.
SECONDS = 8.0
#: For a validation that is far longer than the steps.
MOST_SECONDS = 90.0
#: A run with no more short epochs than this is left to reach its end.
FEW_EPOCHS = 5
BETWEEN_STEPS = ("validation", "saving")


@dataclass
class Rehearsal:
    #: The steps after the first.
    laps: list[Lap] = field(default_factory=list)
    #: Up to the first step's end, if it was not forked.
    cold_start_seconds: float | None = None
    #: From the first step's end, to where it stopped.
    seconds: float = 0.0
    has_ended: bool = False
    #: It was stopped in the middle of something, after `MOST_SECONDS`.
    has_timed_out: bool = False
    failure: WorkerFailed | None = None

    @property
    def stepping_seconds(self) -> float:
        return sum(sum(lap.phases.values()) for lap in self.laps)

    def went_through(self) -> list[str]:
        """In words."""
        kinds = {EPOCH_START: "an epoch's end", "validation": "validation", "saving": "a save"}
        seen = [words for kind, words in kinds.items() if any(kind in e.pauses for e in self.laps)]
        return [*seen, *(["the script's end"] if self.has_ended else [])]

    def times(self, kind: str) -> list[float]:
        """The seconds of each validation, or of each save."""
        return [lap.pauses[kind] for lap in self.laps if kind in lap.pauses]

    def count(self, kind: str, schedule: Schedule, steps: int, epoch: int | None) -> int:
        """How often the real run does that, if it has that many `steps`, and as many an `epoch`."""
        seen = [lap for lap in self.laps if kind in lap.pauses]
        period = schedule.validates_every if kind == "validation" else schedule.saves_every
        if seen and all(EPOCH_START in lap.pauses for lap in seen):
            period = period or epoch
        # What comes in every step is a part of the step. The last one is in the script's end.
        is_periodic = seen and period and period > 1
        return max(len(seen), steps // period - self.has_ended if period and is_periodic else 0)

    def seconds_between_steps(self, schedule: Schedule, steps: int, epoch: int | None) -> float:
        """Of the real run."""
        starting = sum(sum(self.times(kind)) for kind in (EPOCH_START, FIRST_BATCH))
        seconds = max(0.0, self.seconds - self.stepping_seconds - starting)
        for kind in filter(self.times, BETWEEN_STEPS):
            unseen = self.count(kind, schedule, steps, epoch) - len(self.times(kind))
            seconds += unseen * statistics.fmean(self.times(kind))
        return seconds


def short_epochs(discovery: Discovery) -> ShortEpochs | None:
    status = discovery.statuses[0]
    batches = status.script.batches_in_an_epoch if status.script else None
    if not (batches and status.steps_per_epoch and status.steps_per_epoch > STEPS_IN_AN_EPOCH):
        return None
    return ShortEpochs(batches, STEPS_IN_AN_EPOCH * round(batches / status.steps_per_epoch))


def rehearse(
    runner: Runner,
    discovery: Discovery,
    plugins: Sequence[PluginInfo],
    target: Target | None,
    steps: int | None,
    may_compile: bool = False,
    is_brief: bool = False,
) -> Rehearsal:
    """`steps` are those of the real run. One that `is_brief` stops after its first epoch."""
    found, epoch = Rehearsal(), discovery.statuses[0].steps_per_epoch
    cut = short_epochs(discovery)
    is_short = bool(cut and steps and epoch and steps / epoch <= FEW_EPOCHS)
    runner.close_idle_worker()
    with runner.start(plugins, Mode(short_epochs=cut, to_the_end=True), target) as worker:
        began = time.monotonic()
        try:
            (timed := TimedWorker(worker, runner.timeouts)).wait_until_ready()
            if not worker.processes.launch.may_fork:
                found.cold_start_seconds = time.monotonic() - began
            began = time.monotonic()
            most = max(MOST_SECONDS, 4 * FEW_EPOCHS * discovery.step_seconds)
            most *= 4 if may_compile else 1
            while True:
                worker.deadline = min(runner.timeouts.deadline, time.monotonic() + most)
                stretch = 1 if cut else math.ceil(0.3 / discovery.step_seconds)
                found.laps += watch_steps(timed, stretch)[0].laps
                found.seconds = time.monotonic() - began
                # The first step after an epoch's end shows what that has left behind.
                is_through = not cut or any(EPOCH_START in lap.pauses for lap in found.laps)
                is_through |= len(found.laps) > 4 * STEPS_IN_AN_EPOCH  # the cut did not take
                is_uncut = len(found.laps) > (FEW_EPOCHS + 1) * STEPS_IN_AN_EPOCH
                is_through |= is_brief and bool(found.times("validation"))
                is_done = is_brief or (found.seconds > SECONDS and (is_uncut or not is_short))
                if is_through and is_done:
                    return found
        except WorkerFailed as failure:
            found.has_ended = failure.fault.kind == "finished"
            found.failure = None if found.has_ended else failure
        except OutOfTime:
            if time.monotonic() > runner.timeouts.deadline:
                raise
            found.has_timed_out = True
        found.seconds = time.monotonic() - began
    return found
