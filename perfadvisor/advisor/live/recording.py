"""Studies a training in one run: plain steps, traced ones, followed ones, trials, then a watch."""

import contextlib
import statistics
import sys
import time
from collections.abc import Sequence

from perfadvisor.advisor.live.live_profile import LiveProfile
from perfadvisor.advisor.live.trials import TRIAL_SECONDS, is_worth_a_trial, try_briefly
from perfadvisor.measure import between_steps
from perfadvisor.measure.between_steps import ObservedRun, watch_steps
from perfadvisor.measure.blocks import BlockSize, run_block
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.measure.timeouts import Timeouts, own_error_warnings
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, Worker, WorkerFailed
from perfadvisor.protocol import Answer, AskPlugin, Mode, RunBlock
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.worker.profiling.messages import FollowLines, GetFacts

#: Beyond the training's own start-up, unless a budget is given.
SECONDS = 20
#: For reading the traces and writing the result.
CLOSING_SECONDS = 2.5
#: Enough steps for a spread, and few enough for the trace to stay small.
FEWEST_STEPS, MOST_STEPS, TRACED_SECONDS = 3, 20, 1.0
MOST_FOLLOWED_STEPS, FOLLOWED_SECONDS = 8, 0.7
#: The watch is not left less, for a trial's sake.
LEAST_WATCH_SECONDS = 2
#: In a shorter script, the trials would take the steps that are left.
FEWEST_STEPS_FOR_TRIALS = 150


class _Recording:
    def __init__(self, timed: TimedWorker, scratch: Scratch, budget: Budget) -> None:
        self._timed, self._worker, self._scratch = timed, timed.worker, scratch
        starting = time.monotonic()
        timed.wait_until_ready()
        start_up = time.monotonic() - starting
        seconds = budget.seconds if budget.strict else start_up + SECONDS
        self._until, self._is_given = budget.began + seconds - CLOSING_SECONDS, budget.strict
        while not timed.is_warm:
            timed.warm_up_once()
        self._step_seconds = min(block.step_seconds for block in timed.warm_up[-2:])

    def _left(self) -> float:
        return self._until - time.monotonic()

    def _steps(self, seconds: float, fewest: int, most: int) -> int:
        steps = max(fewest, min(most, round(seconds / self._step_seconds)))
        return self._timed.shortened(BlockSize(steps)).steps

    def _timeout(self, steps: int) -> float:
        self._worker.steps_taken += steps
        return self._timed.timeouts.seconds(self._worker.stack, steps)

    def trace(self) -> LiveProfile:
        """What no advice can do without."""
        timed, before = self._timed, self._worker.steps_taken
        plain = watch_steps(timed, self._steps(TRACED_SECONDS / 2, 2, MOST_STEPS))
        self._step_seconds = statistics.median(sum(lap.phases.values()) for lap in plain[0].laps)
        workers, folder = timed.status.loader_workers, self._scratch.new_folder()
        # Batches pile up while the profiler starts, and would hide a slow loader.
        steps = self._steps(TRACED_SECONDS, max(FEWEST_STEPS, workers), MOST_STEPS)
        size = timed.shortened(BlockSize(steps, lead_in=1 + 3 * workers))
        request = RunBlock(size.steps, size.lead_in, True, by_phase=False, trace_into=str(folder))
        run_block(self._worker, request, self._timeout(size.steps + size.lead_in))
        timed.refresh_status()
        watchings = [ObservedRun(before, timed.status.steps_per_epoch, [each]) for each in plain]
        live = LiveProfile(
            folder, timed.statuses, watchings, self._worker.processes.launch.copied_under
        )
        live.facts = self._worker.ask(GetFacts(), self._timeout(0))
        steps = self._steps(FOLLOWED_SECONDS, 2, MOST_FOLLOWED_STEPS)
        follow = FollowLines(steps, str(self._scratch.new_folder()))
        live.lines = self._worker.ask(follow, self._timeout(steps))
        return live

    def _ask_plugins(self, live: LiveProfile, plugins: Sequence[PluginInfo]) -> dict[str, Answer]:
        answers = {}
        for plugin in plugins:
            live.ruled_out.add(plugin.name)  # and it stays so if it takes the worker down
            answer = self._worker.ask(AskPlugin(plugin.spec), self._timeout(0))[0]
            if not (answer.unavailable or answer.in_effect):
                live.ruled_out.remove(plugin.name)
                answers[plugin.name] = answer
        return answers

    def go_on(self, live: LiveProfile, plugins: Sequence[PluginInfo]) -> None:
        timed, step = self._timed, self._step_seconds
        answers = self._ask_plugins(live, plugins)
        for plugin in plugins if timed.timeouts.step_limit >= FEWEST_STEPS_FOR_TRIALS else ():
            has_time = self._left() > max(TRIAL_SECONDS, 5 * step) + LEAST_WATCH_SECONDS
            if (
                has_time
                and plugin.name in answers
                and is_worth_a_trial(plugin, answers[plugin.name], timed.status)
            ):
                self._worker.deadline = self._until
                if trial := try_briefly(timed, plugin, step):
                    live.trials[plugin.name] = trial
        most = sys.maxsize if self._is_given else between_steps.MOST_STEPS
        seconds = self._left() if timed.status.script else min(self._left(), 2 * TRACED_SECONDS)
        if seconds > step:
            watched = between_steps.watch(timed, step, seconds, most)
            if len(watched[0].laps) > len(live.watchings[0].laps):
                live.watchings = watched
            else:
                live.watchings[0].overdue = watched[0].overdue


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
                if timeouts.learn_length(failure):
                    continue
                raise
            # Neither a broken plugin nor the script's end may cost the profile.
            with contextlib.suppress(WorkerFailed, OutOfTime):
                recording.go_on(live, plugins)
            live.read_loaders(worker.processes.folder)
            live.warnings = own_error_warnings(timeouts.own_error)
            return live
