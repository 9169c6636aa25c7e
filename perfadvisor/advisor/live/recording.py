"""Studies a training in one run: plain steps, traced ones, followed ones, trials, then a watch."""

import contextlib
import statistics
import sys
import time
from collections.abc import Sequence

from perfadvisor.advisor.live.study import Study
from perfadvisor.advisor.live.trials import TRIAL_SECONDS, is_worth_a_trial, try_briefly
from perfadvisor.measure import whole_run
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.side import Side, Timeouts, own_error_warnings
from perfadvisor.measure.turns import Pace, take_turn
from perfadvisor.measure.whole_run import Watching, watch_steps
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, Worker, WorkerFailed
from perfadvisor.protocol import Answer, AskPlugin, Mode, TakeTurn
from perfadvisor.results.cards import Card
from perfadvisor.worker.study.messages import FollowLines, GetFacts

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
    def __init__(self, side: Side, scratch: Scratch, budget: Budget) -> None:
        self._side, self._worker, self._scratch = side, side.worker, scratch
        starting = time.monotonic()
        side.wait_until_ready()
        start_up = time.monotonic() - starting
        seconds = budget.seconds if budget.strict else start_up + SECONDS
        self._until, self._is_given = budget.began + seconds - CLOSING_SECONDS, budget.strict
        while not side.is_warm:
            side.warm_up_once()
        self._step_seconds = min(turn.step_seconds for turn in side.warm_up[-2:])

    def _left(self) -> float:
        return self._until - time.monotonic()

    def _steps(self, seconds: float, fewest: int, most: int) -> int:
        steps = max(fewest, min(most, round(seconds / self._step_seconds)))
        return self._side.shortened(Pace(steps)).steps

    def _timeout(self, steps: int) -> float:
        self._worker.steps_taken += steps
        return self._side.timeouts.seconds(self._worker.stack, steps)

    def trace(self) -> Study:
        """What no advice can do without."""
        side, before = self._side, self._worker.steps_taken
        plain = watch_steps(side, self._steps(TRACED_SECONDS / 2, 2, MOST_STEPS))
        self._step_seconds = statistics.median(sum(lap.phases.values()) for lap in plain[0].laps)
        workers, folder = side.status.loader_workers, self._scratch.new_folder()
        # Batches pile up while the profiler starts, and would hide a slow loader.
        steps = self._steps(TRACED_SECONDS, max(FEWEST_STEPS, workers), MOST_STEPS)
        pace = side.shortened(Pace(steps, lead_in=1 + 3 * workers))
        request = TakeTurn(pace.steps, pace.lead_in, True, by_phase=False, trace_into=str(folder))
        take_turn(self._worker, request, self._timeout(pace.steps + pace.lead_in))
        side.refresh_status()
        watchings = [Watching(before, side.status.steps_per_epoch, [each]) for each in plain]
        study = Study(folder, side.statuses, watchings, self._worker.processes.launch.copied_under)
        study.facts = self._worker.ask(GetFacts(), self._timeout(0))
        steps = self._steps(FOLLOWED_SECONDS, 2, MOST_FOLLOWED_STEPS)
        follow = FollowLines(steps, str(self._scratch.new_folder()))
        study.lines = self._worker.ask(follow, self._timeout(steps))
        return study

    def _ask_plugins(self, study: Study, cards: Sequence[Card]) -> dict[str, Answer]:
        answers = {}
        for card in cards:
            study.ruled_out.add(card.name)  # and it stays so if it takes the worker down
            answer = self._worker.ask(AskPlugin(card.spec), self._timeout(0))[0]
            if not (answer.unavailable or answer.in_effect):
                study.ruled_out.remove(card.name)
                answers[card.name] = answer
        return answers

    def go_on(self, study: Study, cards: Sequence[Card]) -> None:
        side, step = self._side, self._step_seconds
        answers = self._ask_plugins(study, cards)
        for card in cards if side.timeouts.step_limit >= FEWEST_STEPS_FOR_TRIALS else ():
            has_time = self._left() > max(TRIAL_SECONDS, 5 * step) + LEAST_WATCH_SECONDS
            if (
                has_time
                and card.name in answers
                and is_worth_a_trial(card, answers[card.name], side.status)
            ):
                self._worker.deadline = self._until
                if trial := try_briefly(side, card, step):
                    study.trials[card.name] = trial
        most = sys.maxsize if self._is_given else whole_run.MOST_STEPS
        seconds = self._left() if side.status.script else min(self._left(), 2 * TRACED_SECONDS)
        if seconds > step:
            watched = whole_run.watch(side, step, seconds, most)
            if len(watched[0].laps) > len(study.watchings[0].laps):
                study.watchings = watched
            else:
                study.watchings[0].overdue = watched[0].overdue


def study_training(
    scratch: Scratch,
    target: Target,
    stack: Sequence[Card],
    cards: Sequence[Card],
    budget: Budget,
    timeout: float | None,
    forked: bool = False,
) -> Study:
    timeouts = Timeouts(timeout, slow_start=True)
    # The allocator stays as the user has it, or its page faults would not show.
    mode = Mode(pin_allocator=False, studying=True, forked=forked)
    while True:
        with Worker(scratch, target, stack, mode) as worker:
            try:
                recording = _Recording(Side(worker, timeouts), scratch, budget)
                study = recording.trace()
            except WorkerFailed as failure:
                if timeouts.learn_length(failure):
                    continue
                raise
            # Neither a broken plugin nor the script's end may cost the profile.
            with contextlib.suppress(WorkerFailed, OutOfTime):
                recording.go_on(study, cards)
            study.read_loaders(worker.processes.folder)
            study.warnings = own_error_warnings(timeouts.own_error)
            return study
