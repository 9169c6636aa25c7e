"""Records a live profile in one run of the training.

The run times some steps without a profiler, traces some, and follows the source lines of some. In
the time that is left, it tries optimizations briefly, and observes the work between steps.
"""

import math
import statistics
import sys
import time
from collections.abc import Sequence

from perfadvisor.advisor.live import growth
from perfadvisor.advisor.live.live_profile import LiveProfile
from perfadvisor.advisor.live.trials import TRIAL_SECONDS, is_worth_a_trial, try_briefly
from perfadvisor.measure import between_steps
from perfadvisor.measure.between_steps import ObservedRun, observe_steps
from perfadvisor.measure.blocks import BlockSize, run_block
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.measure.timeouts import Timeouts, script_error_warnings
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, Worker, WorkerFailed
from perfadvisor.protocol import Answer, AskPlugin, Mode, RunBlock
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.worker.profiling.messages import FollowLines, GetFacts, Inspect, Lines

#: Without --budget, a live profile takes this long on top of the training's start-up.
SECONDS = 20
#: This much of the time is kept for reading the traces and writing the result.
CLOSING_SECONDS = 2.5
#: Enough steps for a spread, and few enough for the trace to stay small.
MIN_TRACED_STEPS, MAX_TRACED_STEPS, TRACED_SECONDS = 3, 20, 1.0
MAX_FOLLOWED_STEPS, FOLLOWED_SECONDS = 8, 0.7
#: A trial only starts if it leaves this long for observing the run.
MIN_OBSERVED_SECONDS = 2
#: In a shorter script, the trials would use up the remaining steps.
MIN_STEPS_FOR_TRIALS = 150
_INCOMPLETE = "The profile ended early, so some findings may be missing"


class _Recording:
    def __init__(self, timed_worker: TimedWorker, scratch: Scratch, budget: Budget) -> None:
        self._timed_worker, self._worker = timed_worker, timed_worker.worker
        self._scratch = scratch
        starting = time.monotonic()
        timed_worker.wait_until_ready()
        start_up = time.monotonic() - starting
        seconds = budget.seconds if budget.strict else start_up + SECONDS
        self._deadline = budget.began + seconds - CLOSING_SECONDS
        self._has_user_budget = budget.strict
        while not timed_worker.is_warm:
            timed_worker.warm_up_once()
        timed_worker.refresh_status()  # a short run's length is known by now, and limits the trace
        self._step_seconds = min(block.step_seconds for block in timed_worker.warm_up[-2:])

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _steps(self, seconds: float, min_steps: int, max_steps: int) -> int:
        steps = max(min_steps, min(max_steps, round(seconds / self._step_seconds)))
        return self._timed_worker.shortened(BlockSize(steps)).steps

    def _timeout(self, steps: int) -> float:
        """Count `steps` as taken, and return how long to wait for them."""
        self._worker.steps_taken += steps
        return self._timed_worker.timeouts.seconds(self._worker.stack, steps)

    def trace(self) -> LiveProfile:
        """Record the parts that all advice needs: unprofiled steps, a trace, and the lines."""
        timed_worker, before = self._timed_worker, self._worker.steps_taken
        # On a GPU these are the only steps that are timed, so there are more of them.
        factor = 4 if timed_worker.status.device == "cuda" else 1
        unprofiled = observe_steps(
            timed_worker, self._steps(factor * TRACED_SECONDS / 2, 2, factor * MAX_TRACED_STEPS)
        )
        self._step_seconds = statistics.median(
            sum(lap.phases.values()) for lap in unprofiled[0].laps
        )
        workers, folder = timed_worker.status.loader_workers, self._scratch.new_folder()
        # Batches pile up while the profiler starts, and would hide a slow loader.
        steps = self._steps(TRACED_SECONDS, max(MIN_TRACED_STEPS, workers), MAX_TRACED_STEPS)
        size = timed_worker.shortened(BlockSize(steps, lead_in=1 + 3 * workers))
        request = RunBlock(size.steps, size.lead_in, True, by_phase=False, trace_into=str(folder))
        run_block(self._worker, request, self._timeout(size.steps + size.lead_in))
        timed_worker.refresh_status()
        observed_runs = [
            ObservedRun(before, timed_worker.status.steps_per_epoch, [stretch])
            for stretch in unprofiled
        ]
        live = LiveProfile(
            folder, timed_worker.statuses, observed_runs, self._worker.processes.launch.copied_under
        )
        live.before_tracing = observed_runs if timed_worker.status.device == "cuda" else []
        live.facts = self._worker.ask(GetFacts(), self._timeout(0))
        self._followed_steps = self._steps(FOLLOWED_SECONDS, 2, MAX_FOLLOWED_STEPS)
        self._lines_began = self._worker.steps_taken
        live.lines = self._follow_lines()
        return live

    def _follow_lines(self) -> list[Lines]:
        follow = FollowLines(self._followed_steps, str(self._scratch.new_folder()))
        return self._worker.ask(follow, self._timeout(follow.steps))

    def _find_growth(self, live: LiveProfile) -> None:
        """Follow the lines a second time if the steps have been getting slower."""
        observed = live.observed_runs[0]
        if not observed.can_go_on:
            return
        if growth.keeps_growing([sum(step.values()) for step in observed.steps()]):
            self._worker.deadline = math.inf
            steps_between = self._worker.steps_taken - self._lines_began
            late = self._follow_lines()[0]
            live.growth = growth.compare(live.lines[0], late, self._followed_steps, steps_between)

    def _ask_plugins(self, live: LiveProfile, plugins: Sequence[PluginInfo]) -> dict[str, Answer]:
        answers = {}
        for plugin in plugins:
            live.ruled_out.add(plugin.name)  # it stays ruled out if it crashes the worker
            answer = self._worker.ask(AskPlugin(plugin.spec), self._timeout(0))[0]
            if not (answer.unavailable or answer.in_effect):
                live.ruled_out.remove(plugin.name)
                answers[plugin.name] = answer
        return answers

    def try_and_observe(self, live: LiveProfile, plugins: Sequence[PluginInfo]) -> None:
        """Record the optional parts: the trials, and the work between steps."""
        timed_worker, step_seconds = self._timed_worker, self._step_seconds
        answers = self._ask_plugins(live, plugins)
        live.inspection = self._worker.ask(Inspect(), self._timeout(1))[0]
        has_enough_steps = timed_worker.timeouts.step_limit >= MIN_STEPS_FOR_TRIALS
        for plugin in plugins:
            has_time = (
                self._seconds_left() > max(TRIAL_SECONDS, 5 * step_seconds) + MIN_OBSERVED_SECONDS
            )
            if (
                has_enough_steps
                and has_time
                and plugin.name in answers
                and is_worth_a_trial(plugin, answers[plugin.name], timed_worker.status)
            ):
                self._worker.deadline = self._deadline
                if trial := try_briefly(timed_worker, plugin, step_seconds):
                    live.trials[plugin.name] = trial
        max_steps = sys.maxsize if self._has_user_budget else between_steps.MAX_OBSERVED_STEPS
        seconds = (
            self._seconds_left()
            if timed_worker.status.script
            else min(self._seconds_left(), 2 * TRACED_SECONDS)
        )
        if seconds > step_seconds:
            observed = between_steps.watch(timed_worker, step_seconds, seconds, max_steps)
            if len(observed[0].laps) > len(live.observed_runs[0].laps):
                live.observed_runs = observed
                self._find_growth(live)
            else:
                live.observed_runs[0].overdue = observed[0].overdue


def profile_training(
    scratch: Scratch,
    target: Target,
    stack: Sequence[PluginInfo],
    plugins: Sequence[PluginInfo],
    budget: Budget,
    timeout: float | None,
    forked: bool = False,
) -> LiveProfile:
    timeouts = Timeouts(timeout, slow_start=True)
    # The allocator stays as the user has it, or its page faults would not show.
    mode = Mode(pin_allocator=False, live_profile=True, forked=forked)
    while True:
        with Worker(scratch, target, stack, mode) as worker:
            try:
                recording = _Recording(TimedWorker(worker, timeouts), scratch, budget)
                live = recording.trace()
            except WorkerFailed as failure:
                if timeouts.learn_step_limit(failure):
                    continue
                raise
            # The profile is still of use if a plugin crashes the worker, or the script ends.
            try:
                recording.try_and_observe(live, plugins)
            except WorkerFailed as failure:
                if failure.fault.kind != "finished":
                    live.warnings.append(f"{_INCOMPLETE}: {failure}")
            except OutOfTime:
                live.warnings.append(f"{_INCOMPLETE}: the time ran out. Give a larger --budget.")
            live.read_loaders(worker.processes.folder)
            live.warnings += script_error_warnings(timeouts.script_error)
            return live
