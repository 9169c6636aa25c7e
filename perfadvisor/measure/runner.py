"""Runs the experiments that a policy asks for: the survey, checks and races."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from perfadvisor import protocol
from perfadvisor.measure import numerics
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.interference import Monitor, second_worker_fits
from perfadvisor.measure.race import Outcome, Race
from perfadvisor.measure.side import CUDA_WARM_UP_STEPS, Side, Timeouts
from perfadvisor.measure.turns import Pace
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import Worker, WorkerFailed
from perfadvisor.protocol import Answer, AskPlugin, CheckReport, CheckSteps, Mode, Status
from perfadvisor.results.cards import Card, stack_label

#: On a CPU, the numerics check comes after as many steps as fit in this time, up to the maximum.
CHECK_LEAD_SECONDS = 0.5
MAX_CHECK_LEAD_STEPS = 12
#: A later choice must be this many times faster to be picked.
WORTH_CHOOSING = 1.1
Found = TypeVar("Found")
_LOWEST_FIRST = ("bf16", "fp16", "tf32", "fp32")
_CHECKING = Mode(checking=True)
ONE_AT_A_TIME = (
    "Whole runs alternate instead of short turns, {why}. The intervals are wider for it."
)


@dataclass
class Survey:
    """What one run of the baseline showed."""

    statuses: list[Status]
    step_seconds: float
    samples_per_step: float
    start_seconds: float
    #: By optimization: what it said, or how it took the worker down.
    answers: dict[str, Answer] = field(default_factory=dict)
    failures: dict[str, WorkerFailed] = field(default_factory=dict)
    #: Seconds of a step in each phase.
    phases: dict[str, float] = field(default_factory=dict)
    #: Of one rank's step, if they could be counted.
    flops: int | None = None

    def answer(self, card: Card) -> Answer:
        return self.answers.get(card.name, Answer())

    def settles(self, card: Card) -> bool:
        """Then there is nothing to check or to race."""
        answer = self.answer(card)
        return bool(
            card.error or card.name in self.failures or answer.unavailable or answer.in_effect
        )


@dataclass
class Checked:
    judgement: numerics.Judgement
    #: Whether the last plugin of the stack says that it took effect.
    in_effect: bool | None
    detail: str | None = None
    #: What its first steps took beyond the baseline's, with every cache cold.
    one_off_seconds: float = 0.0


class Runner:
    def __init__(
        self,
        scratch: Scratch,
        target: Target,
        timeout: float | None = None,
        one_at_a_time: bool = False,
    ) -> None:
        self.scratch, self.target = scratch, target
        self.timeouts = Timeouts(timeout)
        self.monitor = Monitor()
        self.on_pair: Callable[[int], None] = lambda number: None
        self.on_notice: Callable[[str], None] = lambda text: None
        self._one_at_a_time = "as asked" if one_at_a_time else None
        self._staggered = False
        self._rates: dict[str, float] = {}
        self._baseline: list[CheckReport] = []
        self._record = str(scratch.new_folder())
        self._controls: dict[float, list[CheckReport]] = {}
        #: By optimization. Only a check can see autocast, since a race's workers watch nothing.
        self._precisions: dict[str, str] = {}

    def warnings(self) -> list[str]:
        alternating = [ONE_AT_A_TIME.format(why=self._one_at_a_time)] if self._one_at_a_time else []
        return alternating + self.monitor.warnings()

    def _start(self, stack: Sequence[Card], mode: Mode) -> Worker:
        return Worker(self.scratch, self.target, stack, mode)

    def survey(self, cards: Sequence[Card]) -> Survey:
        """Run the baseline once: record it for the numerics check, and ask each plugin about it."""
        try:
            found, unasked = self._record_baseline(cards)
        except WorkerFailed as failure:
            if not self.timeouts.learn_length(failure):
                raise
            found, unasked = self._record_baseline(cards)
        while unasked:  # a plugin took the worker down
            with self._start([], _CHECKING) as worker:
                self._lead_up(worker)
                unasked = self._ask_plugins(worker, unasked, found)
        self.monitor.gpu_uuids = {status.gpu.uuid for status in found.statuses if status.gpu}
        self._staggered = bool(self.monitor.gpu_uuids) and self.target.steps_before_ready > 0
        return found

    def _record_baseline(self, cards: Sequence[Card]) -> tuple[Survey, list[Card]]:
        began = time.monotonic()
        with self._start([], _CHECKING) as worker:
            side = Side(worker, self.timeouts)
            side.wait_until_ready()
            start_seconds = time.monotonic() - began
            turn = side.turn(Pace(1))
            more = min(MAX_CHECK_LEAD_STEPS - 1, int(CHECK_LEAD_SECONDS / turn.seconds))
            if side.status.device == "cuda":
                more = CUDA_WARM_UP_STEPS
            # Enough to meet a second loader worker's batches.
            more = side.shortened(Pace(max(more, 2 * self.target.steps_before_ready))).steps
            if more:
                side.turn(Pace(more))
            self._lead_steps = 1 + more
            self._baseline = self._checked_steps(worker, record=True)
            turn = side.turn(Pace(max(1, more)))
            side.refresh_status()
            self.timeouts.start_seconds = start_seconds
            self.timeouts.step_seconds = turn.step_seconds
            if not self._one_at_a_time and not second_worker_fits(side.statuses):
                self._one_at_a_time = "because two workers do not fit in memory together"
            found = Survey(
                side.statuses, turn.step_seconds, turn.samples / turn.steps, start_seconds
            )
            found.phases = {name: seconds / turn.steps for name, seconds in turn.phases.items()}
            if steps := side.status.steps_per_epoch:
                found.phases[protocol.EPOCH_START] = (side.epoch_start(first=True) or 0.0) / steps
            unasked = self._ask_plugins(worker, cards, found)
            # Last, and allowed to fail: the counter cannot follow every script.
            with contextlib.suppress(WorkerFailed):
                if not found.failures:
                    timeout = self.timeouts.seconds([], steps=4)
                    found.flops = worker.ask(protocol.CountFlops(), timeout)[0] or None
                if found.flops:
                    self._ask_rates(worker, [self._baseline[0].precision])
            return found, unasked

    def share_limits(self, other: "Runner") -> None:
        """Before racing against the target of `other`."""
        mine, theirs = self.timeouts, other.timeouts
        mine.step_limit = min(mine.step_limit, theirs.step_limit)
        mine.start_seconds = max(mine.start_seconds, theirs.start_seconds)
        mine.step_seconds = max(mine.step_seconds, theirs.step_seconds)
        self._one_at_a_time = self._one_at_a_time or other._one_at_a_time

    def _ask_plugins(self, worker: Worker, cards: Sequence[Card], found: Survey) -> list[Card]:
        for index, card in enumerate(cards):
            try:
                [found.answers[card.name], *_] = worker.ask(
                    AskPlugin(card.spec), self.timeouts.seconds([])
                )
            except WorkerFailed as failure:
                found.failures[card.name] = failure
                return list(cards[index + 1 :])
        return []

    def _lead_up(self, worker: Worker) -> float:
        """Returns what the steps took beyond the baseline's."""
        side = Side(worker, self.timeouts)
        side.wait_until_ready()
        seconds = side.turn(Pace(self._lead_steps)).step_seconds
        slowdown = seconds / self.timeouts.step_seconds
        if worker.stack and seconds > 1 and slowdown > 5:
            self.on_notice(
                f"{stack_label(worker.stack)}: its first steps take {seconds:.1f} s each, "
                f"{slowdown:.0f}× the baseline's. A few more will show whether that lasts."
            )
        first = side.status.script.first_step_seconds if side.status.script else 0.0
        return first + (seconds - self.timeouts.step_seconds) * self._lead_steps

    def _checked_steps(
        self, worker: Worker, noise: float = 0.0, record: bool = False, replay: bool = False
    ) -> list[CheckReport]:
        timeout = self.timeouts.seconds(worker.stack, steps=4)
        return worker.ask(CheckSteps(self._record, record, noise, replay), timeout)

    def _control(self, noise: float, started: Worker | None = None) -> list[CheckReport]:
        if noise not in self._controls:
            with started or self._start([], _CHECKING) as worker:
                self._lead_up(worker)
                self._controls[noise] = self._checked_steps(worker, noise)
        return self._controls[noise]

    def check(self, stack: Sequence[Card]) -> Checked:
        return self._with_room(lambda: self._check(stack))

    def _check(self, stack: Sequence[Card]) -> Checked:
        usual = numerics.NOISE[self._baseline[0].precision]
        new_draws = any(card.changes == "random_draws" for card in stack)
        with contextlib.ExitStack() as workers:
            # It will likely need a new control, which can import torch meanwhile.
            spare = None
            if usual not in self._controls and not (self._one_at_a_time or self._staggered):
                spare = workers.enter_context(self._start([], _CHECKING))
            with self._start(stack, _CHECKING) as worker:
                one_off = self._lead_up(worker)
                reports = self._checked_steps(worker, replay=new_draws)
            precisions = [self._baseline[0].precision, reports[0].precision]
            if any(card.changes == "gradients" for card in stack):
                precisions.append("bf16")
            controls = self._control(max(numerics.NOISE[each] for each in precisions), spare)
        self._precisions.setdefault(stack[-1].name, reports[0].precision)
        ranks = zip(self._baseline, reports, controls, strict=True)
        judgement = numerics.worst_of([numerics.judge(*rank, new_draws) for rank in ranks])
        return Checked(judgement, reports[0].in_effect[-1], reports[0].details[-1], one_off)

    def choose(self, below: Sequence[Card], variants: Sequence[Card]) -> Card:
        """A rough pick. It proves nothing: the pick is then raced in fresh processes."""
        best, best_seconds = variants[0], math.inf
        for card in variants if len(variants) > 1 else ():
            try:
                with self._start([*below, card], Mode()) as worker:
                    seconds = Side(worker, self.timeouts).rough_step_seconds()
            except WorkerFailed as failure:
                if self.timeouts.learn_length(failure):
                    return self.choose(below, variants)
                break  # if this was the first, its check reports the cause
            if seconds * WORTH_CHOOSING > best_seconds:
                break
            best, best_seconds = card, seconds
        return best

    def race(
        self,
        reference: Sequence[Card],
        candidate: Sequence[Card],
        budget: Budget,
        candidate_target: Target | None = None,
    ) -> Outcome:
        """With `candidate_target`, the candidate is another training."""
        self.timeouts.slow_start = bool(candidate_target and candidate_target.kind == "script")
        seconds = budget.left()  # a second attempt gets as long as the first
        outcome = self._with_room(
            lambda: Race(
                lambda: self._start(reference, Mode()),
                lambda: Worker(self.scratch, candidate_target or self.target, candidate, Mode()),
                self.timeouts,
                self.monitor,
                bool(self._one_at_a_time),
                self._staggered,
                self.on_pair,
            ).run(Budget(seconds, budget.strict))
        )
        for stack, figures in ((reference, outcome.reference), (candidate, outcome.candidate)):
            seen = [figures.precision, *(self._precisions.get(card.name) for card in stack)]
            seen += [report.precision for report in self._baseline[:1]]
            figures.precision = next(each for each in _LOWEST_FIRST if each in seen)
        return outcome

    def _ask_rates(self, worker: Worker, precisions: Collection[str]) -> None:
        for precision in precisions:
            request = protocol.MeasureMatmul(precision)
            self._rates[precision] = max(worker.ask(request, self.timeouts.seconds([])))

    def matmul_rates(self, precisions: Collection[str]) -> dict[str, float]:
        """Of one rank, while all ranks multiply. One that cannot be measured is left out."""
        if missing := set(precisions) - set(self._rates):
            with contextlib.suppress(WorkerFailed), self._start([], Mode()) as worker:
                worker.wait_until_ready(self.timeouts.seconds([], starting=True))
                self._ask_rates(worker, missing)
        return {name: rate for name, rate in self._rates.items() if name in precisions}

    def _with_room(self, experiment: Callable[[], Found]) -> Found:
        try:
            return experiment()
        except WorkerFailed as failure:
            if self._one_at_a_time or failure.fault.kind != "out_of_memory":
                raise
        self._one_at_a_time = "because two workers had no room together"
        try:
            return experiment()
        except WorkerFailed:
            self._one_at_a_time = None  # it was the rung's own fault
            raise
