"""Runs the experiments that a policy asks for: the survey, checks and races."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from perfadvisor import protocol
from perfadvisor.errors import Failure
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.checker import Checked, Checker
from perfadvisor.measure.fresh import FreshRace
from perfadvisor.measure.interference import Monitor, second_worker_fits
from perfadvisor.measure.race import Outcome
from perfadvisor.measure.screen import FEWEST_STEPS, Resident, Screen
from perfadvisor.measure.side import CUDA_WARM_UP_STEPS, Side, Timeouts, own_error_warnings
from perfadvisor.measure.sources import Sources, named_in
from perfadvisor.measure.stats import Estimate
from perfadvisor.measure.survey import Survey
from perfadvisor.measure.turns import Pace
from perfadvisor.process.launcher import start_template
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, Worker, WorkerFailed
from perfadvisor.protocol import CHECKED_STEPS, AskPlugin, CheckReport, Fault, Mode
from perfadvisor.results.cards import Card, changing_batches, stack_label, tried
from perfadvisor.worker.process import free_host_bytes

#: On a CPU, the numerics check comes after as many steps as fit in this time, up to the maximum.
CHECK_LEAD_SECONDS = 0.5
MAX_CHECK_LEAD_STEPS = 12
#: A later choice must be this many times faster to be picked. While the loader only just keeps
#: up, it may be as much slower, since later rungs will shorten the step.
WORTH_CHOOSING = 1.1
#: The share of the free memory that a check may take for a copy of the first weights.
SPARE_MEMORY = 0.2
#: A fork that needs this many cold starts, and these seconds, has hung.
FORK_STARTS, FORK_SECONDS = 3, 10
#: With less of the budget left than this many starts, the FLOPs go uncounted.
AMPLE_STARTS = 8
READING_SECONDS = 2.0
#: For the survey's steps, however small the budget.
SURVEY_SECONDS = 10
Found = TypeVar("Found")
_LOWEST_FIRST = ("bf16", "fp16", "tf32", "fp32")
ONE_AT_A_TIME = (
    "Whole runs alternate instead of short turns, {why}. The intervals are wider for it."
)


class Runner:
    def __init__(
        self,
        scratch: Scratch,
        target: Target,
        timeout: float | None = None,
        one_at_a_time: bool = False,
        wants_template: bool = False,
        as_it_runs: bool = False,
    ) -> None:
        """`as_it_runs` leaves the allocator as the user has it, and pairs the sides by batch."""
        self._wants_template, self.as_it_runs = wants_template, as_it_runs
        self.scratch, self.target = scratch, target
        self.timeouts = Timeouts(timeout)
        self.monitor, self.sources = Monitor(), Sources()
        self.on_pair: Callable[[int], None] = lambda number: None
        self.on_estimate: Callable[[Estimate], None] = lambda found: None
        self.on_notice: Callable[[str], None] = lambda text: None
        self._one_at_a_time = "as asked" if one_at_a_time else None
        self._staggered = False
        self._rates: dict[str, float] = {}
        self._survey: Survey | None = None
        self._forks = self._is_cold = False
        #: None until a survey has tried to start one.
        self._has_template: bool | None = None
        self._resident = Resident(lambda stack: self.start(stack, Mode()), self.timeouts)
        checking = Mode(checking=True, spare_bytes=int(SPARE_MEMORY * free_host_bytes()))
        folder = str(scratch.new_folder())
        self._checker = Checker(
            self.start, self.timeouts, folder, checking, lambda text: self.on_notice(text)
        )
        self._by_reference: dict[str, Checker] = {}
        #: By optimization. Only a check can see autocast, since a race's workers watch nothing.
        self._precisions: dict[str, str] = {}

    def warnings(self) -> list[str]:
        alternating = [ONE_AT_A_TIME.format(why=self._one_at_a_time)] if self._one_at_a_time else []
        return alternating + self.monitor.warnings() + own_error_warnings(self.timeouts.own_error)

    def start(self, stack: Sequence[Card], mode: Mode, target: Target | None = None) -> Worker:
        if time.monotonic() > self.timeouts.deadline:
            raise OutOfTime
        self.sources.require_unchanged()
        # A script's own switch may decide what it imports, or what a library reads once.
        mode = replace(mode, forked=self._forks and not (self._is_cold or any(tried(stack))))
        mode = replace(mode, pin_allocator=not self.as_it_runs, same_batches=self.as_it_runs)
        return Worker(self.scratch, target or self.target, stack, mode, self.timeouts.deadline)

    def survey(
        self, cards: Sequence[Card], budget: Budget | None = None, record: bool = True
    ) -> Survey:
        """Run the baseline once: ask each plugin about it, and `record` it for the numerics check.

        From its first step on, all work raises `OutOfTime` when the `budget` is spent.
        """
        try:
            found, unasked = self._run_baseline(cards, budget, record)
        except WorkerFailed as failure:
            if not self.timeouts.learn_length(failure):
                raise
            found, unasked = self._run_baseline(cards, budget, record)
        while unasked:  # a plugin took the worker down, or the script came to its end
            with self.start([], self._checker.mode) as worker:
                self._checker.lead_up(worker)
                unasked = self._ask_plugins(worker, unasked, found)
        script = found.statuses[0].script
        plugins = (card.location for card in cards if card.is_file)
        own = [*script.sources, *named_in(self.target.settings()["command"])] if script else []
        self.sources.add([*own, *plugins])
        here = (each for each in found.statuses if each.node == found.statuses[0].node)
        self.monitor.gpu_uuids = {each.gpu.uuid for each in here if each.gpu}
        self.monitor.before_pair()
        self._staggered = bool(self.monitor.gpu_uuids) and self.target.steps_before_ready > 0
        self._survey = found
        self.timeouts.fails_by_itself = self._fails_by_itself
        if budget:
            self.timeouts.deadline = budget.deadline(found.start_seconds)
        return found

    def _fails_by_itself(self, fault: Fault) -> bool:
        """Or else an optimization is to blame for an error that comes after many steps."""
        self.rest()
        try:
            with self.start([], Mode()) as worker:
                (side := Side(worker, self.timeouts)).wait_until_ready()
                side.turn(Pace(fault.steps))
        except WorkerFailed as failure:
            return fault.is_like(failure.fault)
        except OutOfTime:
            pass
        return False

    def _run_baseline(
        self, cards: Sequence[Card], budget: Budget | None, record: bool
    ) -> tuple[Survey, list[Card]]:
        began = time.monotonic()
        notes = self._wants_template and self._has_template is None
        mode = replace(self._checker.mode if record else Mode(checking=True), notes_imports=notes)
        with self.start([], replace(mode, notes_sources=True)) as worker:
            if notes:
                self._start_template([])
            side = Side(worker, self.timeouts)
            side.wait_until_ready()
            start_seconds = time.monotonic() - began
            if notes and not self._has_template:
                self._start_template(side.statuses)
            if budget:
                worker.deadline = max(
                    budget.deadline(start_seconds), time.monotonic() + SURVEY_SECONDS
                )
            if self._has_template:  # before any plugin is imported, since a template must have none
                self.target.finish_template()
            turn = side.turn(Pace(1))
            more = min(MAX_CHECK_LEAD_STEPS - 1, int(CHECK_LEAD_SECONDS / turn.seconds))
            if side.status.device == "cuda":
                more = CUDA_WARM_UP_STEPS
            more = side.shortened(Pace(more)).steps
            if more:
                side.turn(Pace(more))
            recording = time.monotonic()
            if record:
                self._checker.record(worker, 1 + more)
            # A script's slow step is timed once, unless the checked steps show that it was a stall.
            was_stall = time.monotonic() - recording < turn.seconds * (CHECKED_STEPS - 0.5)
            if more or (record and was_stall) or not self.target.steps_before_ready:
                turn = side.turn(Pace(max(1, more)))
            side.refresh_status()
            self.timeouts.start_seconds = start_seconds
            self.timeouts.step_seconds = turn.step_seconds
            if not self._one_at_a_time and not second_worker_fits(side.statuses):
                self._one_at_a_time = "because two workers do not fit in memory together"
            found = Survey(
                side.statuses, turn.step_seconds, turn.samples / turn.steps, start_seconds
            )
            found.restart_seconds, found.lead_steps = start_seconds, 1 + more
            found.tokens_per_step = turn.tokens / turn.steps
            found.take_step_times([turn], side)
            worker.deadline = math.inf  # the rest takes no step, or asks the budget itself
            unasked = self._ask_plugins(worker, cards, found)
            if record and not (found.failures or unasked):
                self._find_limits(worker, found, cards, budget)
            return found, unasked

    def _start_template(self, statuses: list[protocol.Status]) -> None:
        self._has_template = self.target.plan_template(statuses)
        if self._has_template:
            start_template(self.scratch, self.target)

    def _find_limits(
        self, worker: Worker, found: Survey, cards: Sequence[Card], budget: Budget | None
    ) -> None:
        """Last, and allowed to fail: the counter cannot follow every script."""
        if budget and budget.lacks(AMPLE_STARTS * found.start_seconds):
            return
        with contextlib.suppress(WorkerFailed):
            others = {found.computes_in(card) for card in cards if not found.settles(card)}
            self._ask_rates(worker, [found.precision, *filter(None, others)])
            found.matmul_rates = dict(self._rates)
            if not self.as_it_runs:  # `optimize` needs them only if it finds no gain
                self._count_flops(worker, found)

    def _count_flops(self, worker: Worker, found: Survey) -> None:
        timeout = self.timeouts.seconds([], steps=4)
        found.flops = worker.ask(protocol.CountFlops(), timeout)[0] or None

    def count_flops(self, found: Survey) -> None:
        self.rest()
        with contextlib.suppress(WorkerFailed), self.start([], self._checker.mode) as worker:
            self._checker.lead_up(worker)
            self._count_flops(worker, found)

    def use_template(self, found: Survey) -> None:
        """Fork the workers from now on, if a first fork turns out as the surveyed baseline did."""
        if not self._has_template:
            return
        seconds = FORK_STARTS * found.start_seconds + FORK_SECONDS
        self._forks = True
        self.scratch.template_seconds = max(
            0, min(seconds, self.timeouts.deadline - time.monotonic())
        )
        try:
            self._forks = found.describes(self._resident.open([], seconds).statuses)
        except (WorkerFailed, Failure, OutOfTime):
            self._forks = False
        finally:
            self.scratch.template_seconds = None
        if self._forks:
            found.restart_seconds = self._resident.start_seconds
            # With the imports done, two that start at once only spin on each other's cores.
            self._staggered = True
        else:
            self._resident.close()
            self.scratch.end_templates()

    @property
    def forks(self) -> bool:
        return self._forks

    def resident(self, steps: int) -> Side:
        """The baseline's worker that is kept between trials, with room for this many steps."""
        if self._resident.side and not self._resident.side.has_room_for(Pace(steps)):
            self.rest()
        return self._resident.open([])

    def read_baseline(self, found: Survey) -> None:
        """Times it as it really runs. The survey's worker is made for checks: it has no dropout."""
        with contextlib.suppress(WorkerFailed):
            side, began = self.resident(0), time.monotonic()
            side.warm_up_once()
            # A script may validate, or print samples, after its first step.
            late = time.monotonic() - began - side.warm_up[-1].seconds
            found.restart_seconds = self._resident.start_seconds + late
            while not side.is_warm and side.warm_up[-1].seconds < READING_SECONDS / 2:
                side.warm_up_once()
            turns, until = side.warm_up[-1:], time.monotonic() + READING_SECONDS
            while time.monotonic() + turns[-1].step_seconds < until:
                steps = (until - time.monotonic()) / turns[-1].step_seconds
                pace = side.shortened(Pace(max(1, min(int(steps), 2 * side.steps_taken))))
                if not side.has_room_for(replace(pace, steps=3 * pace.steps)):
                    break
                turns.append(side.turn(pace))
            found.take_step_times(turns[1:] or turns, side)
            self.timeouts.step_seconds = found.step_seconds
            return
        self.rest()

    def rest(self, unless_there_is_room: bool = False) -> None:
        """End the worker that is kept between races."""
        if self._one_at_a_time or not unless_there_is_room:
            self._resident.close()

    def share_limits(self, other: "Runner") -> None:
        """Before racing against the target of `other`."""
        mine, theirs = self.timeouts, other.timeouts
        mine.step_limit = min(mine.step_limit, theirs.step_limit)
        mine.start_seconds = max(mine.start_seconds, theirs.start_seconds)
        mine.step_seconds = max(mine.step_seconds, theirs.step_seconds)
        mine.deadline = max(mine.deadline, theirs.deadline)
        self._one_at_a_time = self._one_at_a_time or other._one_at_a_time

    def _ask_plugins(self, worker: Worker, cards: Sequence[Card], found: Survey) -> list[Card]:
        for index, card in enumerate(cards):
            try:
                [found.answers[card.name], *_] = worker.ask(
                    AskPlugin(card.spec), self.timeouts.seconds([])
                )
            except WorkerFailed as failure:
                if index and failure.fault.kind == "finished":  # while a plugin watched a step
                    return list(cards[index:])
                found.failures[card.name] = failure
                return list(cards[index + 1 :])
        return []

    def check_edits(self, stack: Sequence[Card], edited: Target) -> tuple[Checked, CheckReport]:
        """The `edited` script against the `stack` that it stands for; and that stack's report."""
        self.rest()
        self.timeouts.slow_start = any(card.slow_start for card in stack)
        checker = self._against(stack)
        with self.cold_if(any(tried(stack))):
            return checker.check([], edited, ask=stack), checker.baseline[0]

    def check_program(self, plugins: Sequence[Card], edited: Target) -> Checked:
        """The `edited` script with these plugins on, against the baseline."""
        self.rest()
        return self._checker.check(plugins, edited)

    def _against(self, stack: Sequence[Card]) -> Checker:
        if stack and (key := stack_label(stack)) not in self._by_reference:
            self._by_reference[key] = self._checker.against(stack, str(self.scratch.new_folder()))
        return self._by_reference[key] if stack else self._checker

    @contextlib.contextmanager
    def cold_if(self, is_wanted: bool) -> Iterator[None]:
        """No worker is forked meanwhile, so a fork is never timed against a cold start."""
        self._is_cold = is_wanted
        try:
            yield
        finally:
            self._is_cold = False

    def check(self, stack: Sequence[Card]) -> Checked:
        if self._one_at_a_time:
            self.rest()
        # What changes the batches is another training, which the rest of the stack must keep to.
        others = changing_batches(stack)
        reference = [] if len(others) == len(stack) else others
        checked = self._with_room(lambda: self._against(reference).check(stack))
        for card in stack[-1:]:
            self._precisions.setdefault(card.name, checked.precision)
        return checked

    def choose(self, below: Sequence[Card], variants: Sequence[Card]) -> Card:
        """A rough pick. It proves nothing: the pick is then raced in fresh processes."""
        best, best_seconds, worth = variants[0], math.inf, WORTH_CHOOSING
        self.rest()
        for card in variants if len(variants) > 1 else ():
            try:
                with self.start([*below, card], Mode()) as worker:
                    seconds = (side := Side(worker, self.timeouts)).rough_step_seconds()
            except WorkerFailed as failure:
                if self.timeouts.learn_length(failure):
                    return self.choose(below, variants)
                break  # if this was the first, its check reports the cause
            if seconds * worth > best_seconds:
                break
            best, best_seconds = card, seconds
            is_tight = self._survey and self._survey.loader_is_tight(side.status, seconds)
            worth = 1 / WORTH_CHOOSING if is_tight and "data" in card.saves else WORTH_CHOOSING
        return best

    def switch_plan(
        self, reference: Sequence[Card], candidate: Sequence[Card]
    ) -> tuple[list[Card], list[list[Card]]] | None:
        """If one process can be both: the plugins to start it with, and each side's whole stack."""
        if self._survey is None or self.timeouts.step_limit < FEWEST_STEPS:
            return None
        survey, shared = self._survey, [card for card in reference if card in candidate]
        stacks = [[c for c in stack if c not in shared] for stack in (reference, candidate)]
        if not all(survey.switches(card) for stack in stacks for card in stack):
            return None
        fixed = [card for card in shared if not survey.switches(card)]
        if not all(map(survey.lets_others_switch, fixed)):
            return None
        # What cannot be switched may depend on what can, so then they all come from the start.
        return shared if fixed else [], [[*shared, *stack] for stack in stacks]

    def screen(
        self, reference: Sequence[Card], candidate: Sequence[Card], budget: Budget
    ) -> Outcome | None:
        """A race inside one process. None if it takes fresh ones."""
        if (plan := self.switch_plan(reference, candidate)) is None:
            return None
        self.timeouts.slow_start = False
        if any(card.slow_start for card in candidate):
            self.rest()  # a script that is near its end would have to compile twice
        return Screen(self._resident, *plan, self.timeouts, self.monitor, self.on_estimate).outcome(
            budget
        )

    def race(
        self,
        reference: Sequence[Card],
        candidate: Sequence[Card],
        budget: Budget,
        candidate_target: Target | None = None,
        stands_for: Sequence[Card] = (),
    ) -> Outcome:
        """In fresh processes. A `candidate_target` is another command, or an edited script."""
        self.rest()
        self.timeouts.slow_start = bool(candidate_target and candidate_target.kind == "script")
        budget = replace(budget, seconds=budget.left())
        with self.cold_if(any(tried([*reference, *candidate, *stands_for]))):
            return self._with_room(
                lambda: FreshRace(
                    self.timeouts,
                    self.monitor,
                    self.on_estimate,
                    lambda: self.start(reference, Mode()),
                    lambda: self.start(candidate, Mode(), candidate_target),
                    bool(self._one_at_a_time),
                    self._staggered,
                    self.on_pair,
                    by_work=bool(changing_batches([*reference, *candidate, *stands_for])),
                    in_step=self.as_it_runs,
                ).run(budget.afresh())  # a second attempt gets as long as the first
            )

    def precision(self, stack: Sequence[Card], timed: str | None) -> str:
        seen = [timed, *(self._precisions.get(card.name) or card.computes_in for card in stack)]
        seen += [self._survey.precision] if self._survey else []
        return next(each for each in _LOWEST_FIRST if each in seen)

    def _ask_rates(self, worker: Worker, precisions: Collection[str]) -> None:
        for precision in dict.fromkeys(precisions):
            request = protocol.MeasureMatmul(precision)
            self._rates[precision] = max(worker.ask(request, self.timeouts.seconds([])))

    def matmul_rates(self, precisions: Collection[str]) -> dict[str, float]:
        """Of one rank, while all ranks multiply. One that cannot be measured is left out."""
        if missing := set(precisions) - set(self._rates):
            self.rest()
            with contextlib.suppress(WorkerFailed, OutOfTime), self.start([], Mode()) as worker:
                worker.wait_until_ready(self.timeouts.seconds([], starting=True))
                self._ask_rates(worker, missing)
        return {name: rate for name, rate in self._rates.items() if name in precisions}

    def _with_room(self, experiment: Callable[[], Found]) -> Found:
        try:
            return experiment()
        except WorkerFailed as failure:
            if self._one_at_a_time or failure.fault.kind != "out_of_memory":
                raise
        self.rest()
        self._one_at_a_time = "because two workers had no room together"
        try:
            return experiment()
        except WorkerFailed:
            self._one_at_a_time = None  # it was the rung's own fault
            raise
