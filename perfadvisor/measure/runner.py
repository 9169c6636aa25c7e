"""Runs the experiments that a policy asks for: the survey, checks and races."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from perfadvisor import protocol
from perfadvisor.errors import Failure
from perfadvisor.measure.benchmark.ab_benchmark import BenchmarkResult
from perfadvisor.measure.benchmark.cross_process import CrossProcessBenchmark
from perfadvisor.measure.benchmark.in_process import (
    FEWEST_STEPS,
    InProcessBenchmark,
    ReusableWorker,
)
from perfadvisor.measure.blocks import BlockSize
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.checker import Checked, Checker
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.interference import Monitor, second_worker_fits
from perfadvisor.measure.sources import Sources, named_in
from perfadvisor.measure.stats import Estimate
from perfadvisor.measure.timed_worker import CUDA_WARM_UP_STEPS, TimedWorker
from perfadvisor.measure.timeouts import Timeouts, own_error_warnings
from perfadvisor.process.launcher import start_fork_server
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, Worker, WorkerFailed
from perfadvisor.protocol import CHECKED_STEPS, AskPlugin, CheckReport, Fault, Mode
from perfadvisor.results.plugin_info import PluginInfo, changing_batches, stack_label, tried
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
DISCOVERY_SECONDS = 10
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
        wants_fork_server: bool = False,
        like_real_run: bool = False,
    ) -> None:
        """`like_real_run` leaves the allocator as the user has it, and pairs the sides by batch."""
        self._wants_fork_server, self.like_real_run = wants_fork_server, like_real_run
        self.scratch, self.target = scratch, target
        self.timeouts = Timeouts(timeout)
        self.monitor, self.sources = Monitor(), Sources()
        self.on_pair: Callable[[int], None] = lambda number: None
        self.on_estimate: Callable[[Estimate], None] = lambda found: None
        self.on_activity: Callable[[str], None] = lambda activity: None
        self.on_notice: Callable[[str], None] = lambda text: None
        self._one_at_a_time = "as asked" if one_at_a_time else None
        self._staggered = False
        self._rates: dict[str, float] = {}
        self._discovery: Discovery | None = None
        self._forks = self._is_cold = False
        #: None until a survey has tried to start one.
        self._has_fork_server: bool | None = None
        self._idle = ReusableWorker(lambda stack: self.start(stack, Mode()), self.timeouts)
        checking = Mode(checking=True, spare_bytes=int(SPARE_MEMORY * free_host_bytes()))
        folder = str(scratch.new_folder())
        self._checker = Checker(
            self.start, self.timeouts, folder, checking, lambda text: self.on_notice(text)
        )
        self._by_reference: dict[str, Checker] = {}
        self._checked: dict[frozenset[str], Checked] = {}
        #: By optimization. Only a check can see autocast, since a race's workers watch nothing.
        self._precisions: dict[str, str] = {}

    def warnings(self) -> list[str]:
        alternating = [ONE_AT_A_TIME.format(why=self._one_at_a_time)] if self._one_at_a_time else []
        return alternating + self.monitor.warnings() + own_error_warnings(self.timeouts.own_error)

    def start(
        self, stack: Sequence[PluginInfo], mode: Mode, target: Target | None = None
    ) -> Worker:
        if time.monotonic() > self.timeouts.deadline:
            raise OutOfTime
        self.sources.require_unchanged()
        # A script's own switch may decide what it imports, or what a library reads once.
        mode = replace(mode, forked=self._forks and not (self._is_cold or any(tried(stack))))
        mode = replace(mode, pin_allocator=not self.like_real_run, same_batches=self.like_real_run)
        return Worker(self.scratch, target or self.target, stack, mode, self.timeouts.deadline)

    def discover(
        self, plugins: Sequence[PluginInfo], budget: Budget | None = None, record: bool = True
    ) -> Discovery:
        """Run the baseline once: ask each plugin about it, and `record` it for the numerics check.

        From its first step on, all work raises `OutOfTime` when the `budget` is spent.
        """
        try:
            found, unasked = self._run_baseline(plugins, budget, record)
        except WorkerFailed as failure:
            if not self.timeouts.learn_length(failure):
                raise
            found, unasked = self._run_baseline(plugins, budget, record)
        while unasked:  # a plugin took the worker down, or the script came to its end
            with self.start([], self._checker.mode) as worker:
                self._checker.run_up_to_check(worker)
                unasked = self._ask_plugins(worker, unasked, found)
        script = found.statuses[0].script
        files = (plugin.location for plugin in plugins if plugin.is_file)
        own = [*script.sources, *named_in(self.target.settings()["command"])] if script else []
        self.sources.add([*own, *files])
        here = (each for each in found.statuses if each.node == found.statuses[0].node)
        self.monitor.gpu_uuids = {each.gpu.uuid for each in here if each.gpu}
        self.monitor.before_pair()
        self._staggered = bool(self.monitor.gpu_uuids) and self.target.steps_before_ready > 0
        self._discovery = found
        self.timeouts.fails_by_itself = self._fails_by_itself
        if budget:
            self.timeouts.deadline = budget.deadline(found.start_seconds)
        return found

    def _fails_by_itself(self, fault: Fault) -> bool:
        """Or else an optimization is to blame for an error that comes after many steps."""
        self.close_idle_worker()
        try:
            with self.start([], Mode()) as worker:
                (timed := TimedWorker(worker, self.timeouts)).wait_until_ready()
                timed.run_block(BlockSize(fault.steps))
        except WorkerFailed as failure:
            return fault.is_like(failure.fault)
        except OutOfTime:
            pass
        return False

    def _run_baseline(
        self, plugins: Sequence[PluginInfo], budget: Budget | None, record: bool
    ) -> tuple[Discovery, list[PluginInfo]]:
        began = time.monotonic()
        notes = self._wants_fork_server and self._has_fork_server is None
        mode = replace(self._checker.mode if record else Mode(checking=True), notes_imports=notes)
        with self.start([], replace(mode, notes_sources=True)) as worker:
            if notes:
                self._start_fork_server([])
            timed = TimedWorker(worker, self.timeouts)
            timed.wait_until_ready()
            start_seconds = time.monotonic() - began
            if notes and not self._has_fork_server:
                self._start_fork_server(timed.statuses)
            if budget:
                worker.deadline = max(
                    budget.deadline(start_seconds), time.monotonic() + DISCOVERY_SECONDS
                )
            if (
                self._has_fork_server
            ):  # before any plugin is imported, since a template must have none
                self.target.finish_preloading()
            block = timed.run_block(BlockSize(1))
            more = min(MAX_CHECK_LEAD_STEPS - 1, int(CHECK_LEAD_SECONDS / block.seconds))
            if timed.status.device == "cuda":
                more = CUDA_WARM_UP_STEPS
            more = timed.shortened(BlockSize(more)).steps
            if more:
                timed.run_block(BlockSize(more))
            recording = time.monotonic()
            if record:
                self._checker.record(worker, 1 + more)
            # A script's slow step is timed once, unless the checked steps show that it was a stall.
            was_stall = time.monotonic() - recording < block.seconds * (CHECKED_STEPS - 0.5)
            if more or (record and was_stall) or not self.target.steps_before_ready:
                block = timed.run_block(BlockSize(max(1, more)))
            timed.refresh_status()
            self.timeouts.start_seconds = start_seconds
            self.timeouts.step_seconds = block.step_seconds
            if not self._one_at_a_time and not second_worker_fits(timed.statuses):
                self._one_at_a_time = "because two workers do not fit in memory together"
            found = Discovery(
                timed.statuses, block.step_seconds, block.samples / block.steps, start_seconds
            )
            found.restart_seconds, found.lead_steps = start_seconds, 1 + more
            found.tokens_per_step = block.tokens / block.steps
            found.take_step_times([block], timed)
            worker.deadline = math.inf  # the rest takes no step, or asks the budget itself
            unasked = self._ask_plugins(worker, plugins, found)
            if record and not (found.failures or unasked):
                self._find_limits(worker, found, plugins, budget)
            return found, unasked

    def _start_fork_server(self, statuses: list[protocol.Status]) -> None:
        self._has_fork_server = self.target.plan_fork_server(statuses)
        if self._has_fork_server:
            start_fork_server(self.scratch, self.target)

    def _find_limits(
        self, worker: Worker, found: Discovery, plugins: Sequence[PluginInfo], budget: Budget | None
    ) -> None:
        """Last, and allowed to fail: the counter cannot follow every script."""
        if budget and budget.lacks(AMPLE_STARTS * found.start_seconds):
            return
        with contextlib.suppress(WorkerFailed):
            others = {
                found.computes_in(plugin) for plugin in plugins if not found.needs_no_trial(plugin)
            }
            self._ask_rates(worker, [found.precision, *filter(None, others)])
            found.matmul_rates = dict(self._rates)
            if not self.like_real_run:  # `optimize` needs them only if it finds no gain
                self._count_flops(worker, found)

    def _count_flops(self, worker: Worker, found: Discovery) -> None:
        timeout = self.timeouts.seconds([], steps=4)
        found.flops = worker.ask(protocol.CountFlops(), timeout)[0] or None

    def count_flops(self, found: Discovery) -> None:
        self.close_idle_worker()
        with contextlib.suppress(WorkerFailed), self.start([], self._checker.mode) as worker:
            self._checker.run_up_to_check(worker)
            self._count_flops(worker, found)

    def use_fork_server(self, found: Discovery) -> None:
        """Fork the workers from now on, if a first fork turns out as the surveyed baseline did."""
        if not self._has_fork_server:
            return
        seconds = FORK_STARTS * found.start_seconds + FORK_SECONDS
        self._forks = True
        self.scratch.fork_server_seconds = max(
            0, min(seconds, self.timeouts.deadline - time.monotonic())
        )
        try:
            self._forks = found.describes(self._idle.open([], seconds).statuses)
        except (WorkerFailed, Failure, OutOfTime):
            self._forks = False
        finally:
            self.scratch.fork_server_seconds = None
        if self._forks:
            found.restart_seconds = self._idle.start_seconds
            # With the imports done, two that start at once only spin on each other's cores.
            self._staggered = True
        else:
            self._idle.close()
            self.scratch.end_fork_servers()

    @property
    def forks(self) -> bool:
        return self._forks

    def idle_worker(self, steps: int) -> TimedWorker:
        """The baseline's worker that is kept between trials, with room for this many steps."""
        if self._idle.timed and not self._idle.timed.has_room_for(BlockSize(steps)):
            self.close_idle_worker()
        return self._idle.open([])

    def time_baseline(self, found: Discovery) -> None:
        """Times it as it really runs. The survey's worker is made for checks: it has no dropout."""
        with contextlib.suppress(WorkerFailed):
            timed, began = self.idle_worker(0), time.monotonic()
            timed.warm_up_once()
            # A script may validate, or print samples, after its first step.
            late = time.monotonic() - began - timed.warm_up[-1].seconds
            found.restart_seconds = self._idle.start_seconds + late
            while not timed.is_warm and timed.warm_up[-1].seconds < READING_SECONDS / 2:
                timed.warm_up_once()
            blocks, until = timed.warm_up[-1:], time.monotonic() + READING_SECONDS
            while time.monotonic() + blocks[-1].step_seconds < until:
                steps = (until - time.monotonic()) / blocks[-1].step_seconds
                size = timed.shortened(BlockSize(max(1, min(int(steps), 2 * timed.steps_taken))))
                if not timed.has_room_for(replace(size, steps=3 * size.steps)):
                    break
                blocks.append(timed.run_block(size))
            found.take_step_times(blocks[1:] or blocks, timed)
            self.timeouts.step_seconds = found.step_seconds
            return
        self.close_idle_worker()

    def close_idle_worker(self, unless_there_is_room: bool = False) -> None:
        """End the worker that is kept between races."""
        if self._one_at_a_time or not unless_there_is_room:
            self._idle.close()

    def share_limits(self, other: "Runner") -> None:
        """Before racing against the target of `other`."""
        mine, theirs = self.timeouts, other.timeouts
        mine.step_limit = min(mine.step_limit, theirs.step_limit)
        mine.start_seconds = max(mine.start_seconds, theirs.start_seconds)
        mine.step_seconds = max(mine.step_seconds, theirs.step_seconds)
        mine.deadline = max(mine.deadline, theirs.deadline)
        self._one_at_a_time = self._one_at_a_time or other._one_at_a_time

    def _ask_plugins(
        self, worker: Worker, plugins: Sequence[PluginInfo], found: Discovery
    ) -> list[PluginInfo]:
        for index, plugin in enumerate(plugins):
            try:
                [found.answers[plugin.name], *_] = worker.ask(
                    AskPlugin(plugin.spec), self.timeouts.seconds([])
                )
            except WorkerFailed as failure:
                if index and failure.fault.kind == "finished":  # while a plugin watched a step
                    return list(plugins[index:])
                found.failures[plugin.name] = failure
                return list(plugins[index + 1 :])
        return []

    def check_edits(
        self, stack: Sequence[PluginInfo], edited: Target
    ) -> tuple[Checked, CheckReport]:
        """The `edited` script against the `stack` that it stands for; and that stack's report."""
        self.close_idle_worker()
        self.timeouts.slow_start = any(plugin.slow_start for plugin in stack)
        checker = self._against(stack)
        with self.cold_starts_if(any(tried(stack))):
            return checker.check([], edited, ask=stack), checker.baseline[0]

    def check_program(self, plugins: Sequence[PluginInfo], edited: Target) -> Checked:
        """The `edited` script with these plugins on, against the baseline."""
        self.close_idle_worker()
        return self._checker.check(plugins, edited)

    def _against(self, stack: Sequence[PluginInfo]) -> Checker:
        if stack and (key := stack_label(stack)) not in self._by_reference:
            self._by_reference[key] = self._checker.against(stack, str(self.scratch.new_folder()))
        return self._by_reference[key] if stack else self._checker

    @contextlib.contextmanager
    def cold_starts_if(self, is_wanted: bool) -> Iterator[None]:
        """No worker is forked meanwhile, so a fork is never timed against a cold start."""
        self._is_cold = is_wanted
        try:
            yield
        finally:
            self._is_cold = False

    def check(self, stack: Sequence[PluginInfo]) -> Checked:
        """Run the numerics check on this stack, unless it has had one. Raises `WorkerFailed`."""
        if (key := frozenset(plugin.label for plugin in stack)) not in self._checked:
            self._checked[key] = self._check(stack)
        return self._checked[key]

    def has_passed_together(self, stack: Sequence[PluginInfo]) -> bool:
        """Whether one check has passed with all of these on, and perhaps others too."""
        labels = {plugin.label for plugin in stack}
        checks = self._checked.items()
        return any(labels <= key and each.judgement.answer != "differs" for key, each in checks)

    def _check(self, stack: Sequence[PluginInfo]) -> Checked:
        if self._one_at_a_time:
            self.close_idle_worker()
        # What changes the batches is another training, which the rest of the stack must keep to.
        others = changing_batches(stack)
        reference = [] if len(others) == len(stack) else others
        checked = self._with_room(lambda: self._against(reference).check(stack))
        for plugin in stack[-1:]:
            self._precisions.setdefault(plugin.name, checked.precision)
        return checked

    def choose(self, below: Sequence[PluginInfo], variants: Sequence[PluginInfo]) -> PluginInfo:
        """A rough pick. It proves nothing: the pick is then raced in fresh processes."""
        best, best_seconds, worth = variants[0], math.inf, WORTH_CHOOSING
        self.close_idle_worker()
        for plugin in variants if len(variants) > 1 else ():
            try:
                with self.start([*below, plugin], Mode()) as worker:
                    seconds = (timed := TimedWorker(worker, self.timeouts)).rough_step_seconds()
            except WorkerFailed as failure:
                if self.timeouts.learn_length(failure):
                    return self.choose(below, variants)
                break  # if this was the first, its check reports the cause
            if seconds * worth > best_seconds:
                break
            best, best_seconds = plugin, seconds
            is_tight = self._discovery and self._discovery.loader_is_tight(timed.status, seconds)
            worth = 1 / WORTH_CHOOSING if is_tight and "data" in plugin.saves else WORTH_CHOOSING
        return best

    def switch_plan(
        self, reference: Sequence[PluginInfo], candidate: Sequence[PluginInfo]
    ) -> tuple[list[PluginInfo], list[list[PluginInfo]]] | None:
        """If one process can be both: the plugins to start it with, and each side's whole stack."""
        if self._discovery is None or self.timeouts.step_limit < FEWEST_STEPS:
            return None
        discovery, shared = self._discovery, [plugin for plugin in reference if plugin in candidate]
        stacks = [[c for c in stack if c not in shared] for stack in (reference, candidate)]
        if not all(discovery.switches(plugin) for stack in stacks for plugin in stack):
            return None
        fixed = [plugin for plugin in shared if not discovery.switches(plugin)]
        if not all(map(discovery.lets_others_switch, fixed)):
            return None
        # What cannot be switched may depend on what can, so then they all come from the start.
        return shared if fixed else [], [[*shared, *stack] for stack in stacks]

    def benchmark_in_process(
        self, reference: Sequence[PluginInfo], candidate: Sequence[PluginInfo], budget: Budget
    ) -> BenchmarkResult | None:
        """A race inside one process. None if it takes fresh ones."""
        if (plan := self.switch_plan(reference, candidate)) is None:
            return None
        self.timeouts.slow_start = False
        if any(plugin.slow_start for plugin in candidate):
            self.close_idle_worker()  # a script that is near its end would have to compile twice
        benchmark = InProcessBenchmark(
            self._idle, *plan, self.timeouts, self.monitor, self.on_estimate
        )
        outcome = benchmark.outcome(budget)
        return outcome and self._with_precisions(outcome, reference, candidate)

    def benchmark_cross_process(
        self,
        reference: Sequence[PluginInfo],
        candidate: Sequence[PluginInfo],
        budget: Budget,
        candidate_target: Target | None = None,
        stands_for: Sequence[PluginInfo] = (),
    ) -> BenchmarkResult:
        """In fresh processes. A `candidate_target` is another command, or an edited script."""
        self.close_idle_worker()
        self.timeouts.slow_start = bool(candidate_target and candidate_target.kind == "script")
        budget = replace(budget, seconds=budget.left())
        with self.cold_starts_if(any(tried([*reference, *candidate, *stands_for]))):
            outcome = self._with_room(
                lambda: CrossProcessBenchmark(
                    self.timeouts,
                    self.monitor,
                    self.on_estimate,
                    lambda: self.start(reference, Mode()),
                    lambda: self.start(candidate, Mode(), candidate_target),
                    bool(self._one_at_a_time),
                    self._staggered,
                    self.on_pair,
                    by_work=bool(changing_batches([*reference, *candidate, *stands_for])),
                    in_step=self.like_real_run,
                ).run(budget.afresh())  # a second attempt gets as long as the first
            )
        return self._with_precisions(outcome, reference, [*candidate, *stands_for])

    def _with_precisions(
        self,
        outcome: BenchmarkResult,
        reference: Sequence[PluginInfo],
        candidate: Sequence[PluginInfo],
    ) -> BenchmarkResult:
        """Timed workers do not watch for autocast, so the checks say which precision they used."""
        for stack, figures in ((reference, outcome.reference), (candidate, outcome.candidate)):
            seen = [self._precisions.get(each.name) or each.computes_in for each in stack]
            seen += [figures.precision, self._discovery.precision if self._discovery else None]
            figures.precision = next(each for each in _LOWEST_FIRST if each in seen)
        return outcome

    def _ask_rates(self, worker: Worker, precisions: Collection[str]) -> None:
        for precision in dict.fromkeys(precisions):
            request = protocol.MeasureMatmul(precision)
            self._rates[precision] = max(worker.ask(request, self.timeouts.seconds([])))

    def matmul_rates(self, precisions: Collection[str]) -> dict[str, float]:
        """Of one rank, while all ranks multiply. One that cannot be measured is left out."""
        if missing := set(precisions) - set(self._rates):
            self.close_idle_worker()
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
        self.close_idle_worker()
        self._one_at_a_time = "because two workers had no room together"
        try:
            return experiment()
        except WorkerFailed:
            self._one_at_a_time = None  # it was the rung's own fault
            raise
