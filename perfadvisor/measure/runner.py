"""Starts workers and runs experiments: the discovery run, numerics checks and benchmarks."""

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
    MIN_IN_PROCESS_STEPS,
    InProcessBenchmark,
    ReusableWorker,
)
from perfadvisor.measure.blocks import BlockSize
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.checker import Checked, Checker
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.interference import Monitor, second_worker_fits
from perfadvisor.measure.memory_run import MemoryRun, follow_memory
from perfadvisor.measure.sources import Sources, files_named_in
from perfadvisor.measure.stats import Estimate
from perfadvisor.measure.timed_worker import CUDA_WARM_UP_STEPS, TimedWorker
from perfadvisor.measure.timeouts import Timeouts, script_error_warnings
from perfadvisor.process.launcher import start_fork_server
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, Worker, WorkerFailed
from perfadvisor.protocol import CHECKED_STEPS, AskPlugin, CheckReport, Fault, Mode
from perfadvisor.results.plugin_info import PluginInfo, changing_batches, stack_label, tried
from perfadvisor.worker.process import free_host_bytes

#: On a CPU, the numerics check follows as many warm-up steps as fit in this time, up to a maximum.
CHECK_LEAD_SECONDS = 0.5
MAX_CHECK_LEAD_STEPS = 12
#: A later choice of an optimization's value must be this many times faster to be picked. While the
#: loader barely keeps up, it may instead be this much slower, since later rungs will shorten the
#: step.
MIN_CHOICE_SPEEDUP = 1.1
#: The share of the free memory that a check may use for a copy of the initial weights.
SPARE_MEMORY = 0.2
#: A fork has hung if it takes longer than this many cold starts plus these seconds.
FORK_STARTS, FORK_SECONDS = 3, 10
#: The FLOPs are counted only if the remaining budget would cover this many worker starts.
MIN_STARTS_TO_COUNT_FLOPS = 8
#: How long `time_baseline` times the baseline for.
BASELINE_TIMING_SECONDS = 2.0
#: The discovery run gets at least this long for its steps, however small the budget is.
DISCOVERY_SECONDS = 10
#: A memory run may take these seconds and steps, which allows for a long validation.
MEMORY_RUN_SECONDS, MEMORY_RUN_STEPS = 90, 20
Outcome = TypeVar("Outcome")
_LOWEST_FIRST = ("bf16", "fp16", "tf32", "fp32")
ONE_AT_A_TIME = (
    "Whole runs alternate instead of short blocks of steps, {why}. This widens the intervals."
)


class Runner:
    """Runs experiments on one training. Its callers decide which ones to run.

    Call `discover` first, since the checks and benchmarks depend on what it learns.
    """

    def __init__(
        self,
        scratch: Scratch,
        target: Target,
        timeout: float | None = None,
        one_at_a_time: bool = False,
        wants_fork_server: bool = False,
        like_real_run: bool = False,
    ) -> None:
        """With `like_real_run`, the allocator is not pinned and both stacks get equal batches."""
        self._wants_fork_server = wants_fork_server
        self.like_real_run = like_real_run
        self.scratch, self.target = scratch, target
        self.timeouts = Timeouts(timeout)
        self.monitor, self.sources = Monitor(), Sources()
        self.on_pair: Callable[[int], None] = lambda number: None
        self.on_estimate: Callable[[Estimate], None] = lambda estimate: None
        self.on_activity: Callable[[str], None] = lambda activity: None
        self.on_notice: Callable[[str], None] = lambda text: None
        #: Why only one worker may run at a time, or None if two may.
        self._one_at_a_time = "as asked" if one_at_a_time else None
        self._staggered = False
        #: Above 1 if the original runs only with smaller batches, which checks and trials then get.
        self.batch_divisor = 1
        #: If the whole batch fits without the numerics check, only that check uses smaller ones.
        self.original_fits = True
        self._rates: dict[str, float] = {}
        self._discovery: Discovery | None = None
        self._forks = self._forces_cold_starts = False
        #: None until the discovery run has tried to start a fork server.
        self._has_fork_server: bool | None = None
        self._reusable = ReusableWorker(lambda stack: self.start(stack, Mode()), self.timeouts)
        checking = Mode(checking=True, spare_bytes=int(SPARE_MEMORY * free_host_bytes()))
        folder = str(scratch.new_folder())
        self._warnings: list[str] = []
        self._checker = Checker(
            self.start,
            self.timeouts,
            folder,
            checking,
            lambda text: self.on_notice(text),
            self._warnings.append,
        )
        self._checkers_by_reference: dict[str, Checker] = {}
        self._checked: dict[frozenset[str], Checked] = {}
        #: The precision that each optimization's check observed. Timed workers do not detect
        #: autocast.
        self._precisions: dict[str, str] = {}

    def warnings(self) -> list[str]:
        alternating = [ONE_AT_A_TIME.format(why=self._one_at_a_time)] if self._one_at_a_time else []
        return [
            *alternating,
            *self.monitor.warnings(),
            *script_error_warnings(self.timeouts.script_error),
            *dict.fromkeys(self._warnings),
        ]

    def start(
        self, stack: Sequence[PluginInfo], mode: Mode, target: Target | None = None
    ) -> Worker:
        """Start a worker with `stack` applied. It runs the runner's own target by default."""
        if time.monotonic() > self.timeouts.deadline:
            raise OutOfTime
        self.sources.require_unchanged()
        # A --try option needs a cold start: it may change what the script imports, or a setting
        # that a library reads only once.
        mode = replace(
            mode, forked=self._forks and not (self._forces_cold_starts or any(tried(stack)))
        )
        mode = replace(mode, pin_allocator=not self.like_real_run, same_batches=self.like_real_run)
        if mode.checking or not (self.original_fits or mode.to_the_end or mode.follows_memory):
            mode.batch_divisor = self.batch_divisor
        return Worker(self.scratch, target or self.target, stack, mode, self.timeouts.deadline)

    def discover(
        self, plugins: Sequence[PluginInfo], budget: Budget | None = None, record: bool = True
    ) -> Discovery:
        """Run the baseline once, time it roughly, and ask each plugin whether it applies.

        With `record`, its steps are saved as the reference for numerics checks. After its first
        step, all of the runner's work raises `OutOfTime` once the `budget` is spent.
        """
        try:
            discovery, unasked = self._run_baseline(plugins, budget, record)
        except WorkerFailed as failure:
            if not self.timeouts.learn_step_limit(failure):
                raise
            discovery, unasked = self._run_baseline(plugins, budget, record)
        # Asking stops early if a plugin crashes the worker or the script ends.
        while unasked:
            with self.start([], self._checker.mode) as worker:
                self._checker.run_up_to_check(worker)
                unasked = self._ask_plugins(worker, unasked, discovery)
        script = discovery.statuses[0].script
        plugin_files = (plugin.location for plugin in plugins if plugin.is_file)
        script_files = (
            [*script.sources, *files_named_in(self.target.settings()["command"])] if script else []
        )
        self.sources.add([*script_files, *plugin_files])
        local_ranks = (
            rank for rank in discovery.statuses if rank.node == discovery.statuses[0].node
        )
        self.monitor.gpu_uuids = {rank.gpu.uuid for rank in local_ranks if rank.gpu}
        self.monitor.before_pair()
        self._staggered = bool(self.monitor.gpu_uuids) and self.target.steps_before_ready > 0
        self._discovery = discovery
        self.timeouts.fails_by_itself = self._fails_by_itself
        if budget:
            self.timeouts.deadline = budget.deadline(discovery.start_seconds)
        return discovery

    def _fails_by_itself(self, fault: Fault) -> bool:
        """Whether the baseline has the same late failure. If not, an optimization is to blame."""
        self.close_idle_worker()
        try:
            with self.start([], Mode()) as worker:
                timed_worker = TimedWorker(worker, self.timeouts)
                timed_worker.wait_until_ready()
                timed_worker.run_block(BlockSize(fault.steps))
        except WorkerFailed as failure:
            return fault.is_like(failure.fault)
        except OutOfTime:
            self._warnings.append(
                f"A run failed after {fault.steps:,} steps, and there was no time to check whether "
                "the unchanged script fails there too."
            )
        return False

    def _run_baseline(
        self, plugins: Sequence[PluginInfo], budget: Budget | None, record: bool
    ) -> tuple[Discovery, list[PluginInfo]]:
        """Do the discovery run. Return its result, and the plugins that were not asked yet."""
        began = time.monotonic()
        notes_imports = self._wants_fork_server and self._has_fork_server is None
        mode = replace(
            self._checker.mode if record else Mode(checking=True), notes_imports=notes_imports
        )
        with self.start([], replace(mode, notes_sources=True)) as worker:
            if notes_imports:
                self._start_fork_server([])
            timed_worker = TimedWorker(worker, self.timeouts)
            timed_worker.wait_until_ready()
            start_seconds = time.monotonic() - began
            if notes_imports and not self._has_fork_server:
                self._start_fork_server(timed_worker.statuses)
            if budget:
                worker.deadline = max(
                    budget.deadline(start_seconds), time.monotonic() + DISCOVERY_SECONDS
                )
            if self._has_fork_server:
                # This must come before any plugin is imported, since the fork server may have none.
                self.target.finish_preloading()
            block = timed_worker.run_block(BlockSize(1))
            extra_steps = min(MAX_CHECK_LEAD_STEPS - 1, int(CHECK_LEAD_SECONDS / block.seconds))
            if timed_worker.status.device == "cuda":
                extra_steps = CUDA_WARM_UP_STEPS
            extra_steps = timed_worker.shortened(BlockSize(extra_steps)).steps
            if extra_steps:
                timed_worker.run_block(BlockSize(extra_steps))
            recording_began = time.monotonic()
            if record:
                self._checker.record(worker, 1 + extra_steps)
            # A script's slow step is not timed again, unless the checked steps were so much quicker
            # that it must have been a stall.
            was_stall = time.monotonic() - recording_began < block.seconds * (CHECKED_STEPS - 0.5)
            if extra_steps or (record and was_stall) or not self.target.steps_before_ready:
                block = timed_worker.run_block(BlockSize(max(1, extra_steps)))
            timed_worker.refresh_status()
            self.timeouts.start_seconds = start_seconds
            self.timeouts.step_seconds = block.step_seconds
            if not self._one_at_a_time and not second_worker_fits(timed_worker.statuses):
                self._one_at_a_time = "because two workers do not fit in memory together"
            discovery = Discovery(
                timed_worker.statuses,
                block.step_seconds,
                block.samples / block.steps,
                start_seconds,
            )
            discovery.restart_seconds, discovery.lead_steps = start_seconds, 1 + extra_steps
            discovery.tokens_per_step = block.tokens / block.steps
            discovery.set_step_times([block], timed_worker)
            # What follows either takes no training step or checks the budget itself.
            worker.deadline = math.inf
            unasked = self._ask_plugins(worker, plugins, discovery)
            if record and not (discovery.failures or unasked):
                self._measure_flops_and_rates(worker, discovery, plugins, budget)
            return discovery, unasked

    def _start_fork_server(self, statuses: list[protocol.Status]) -> None:
        self._has_fork_server = self.target.plan_fork_server(statuses)
        if self._has_fork_server:
            start_fork_server(self.scratch, self.target)

    def _measure_flops_and_rates(
        self,
        worker: Worker,
        discovery: Discovery,
        plugins: Sequence[PluginInfo],
        budget: Budget | None,
    ) -> None:
        """Measure the device's matmul rates and count the step's FLOPs.

        This is the worker's last job, because the FLOP counter fails on some scripts. The figures
        are optional, so after a failure they stay unknown.
        """
        if budget and budget.lacks(MIN_STARTS_TO_COUNT_FLOPS * discovery.start_seconds):
            return
        with contextlib.suppress(WorkerFailed):
            precisions = {
                discovery.computes_in(plugin)
                for plugin in plugins
                if not discovery.needs_no_trial(plugin)
            }
            self._ask_rates(worker, [discovery.precision, *filter(None, precisions)])
            discovery.matmul_rates = dict(self._rates)
            if not self.like_real_run:  # `optimize` needs them only if it finds no gain
                self._count_flops(worker, discovery)

    def _count_flops(self, worker: Worker, discovery: Discovery) -> None:
        timeout = self.timeouts.seconds([], steps=4)
        discovery.flops = worker.ask(protocol.CountFlops(), timeout)[0] or None

    def count_flops(self, discovery: Discovery) -> None:
        """Set `discovery.flops` from a new worker. It stays None if the counter fails."""
        self.close_idle_worker()
        with contextlib.suppress(WorkerFailed), self.start([], self._checker.mode) as worker:
            self._checker.run_up_to_check(worker)
            self._count_flops(worker, discovery)

    def use_fork_server(self, discovery: Discovery) -> None:
        """Fork workers from now on, if a test fork has the same setup as the baseline."""
        if not self._has_fork_server:
            return
        seconds = FORK_STARTS * discovery.start_seconds + FORK_SECONDS
        self._forks = True
        self.scratch.fork_server_seconds = max(
            0, min(seconds, self.timeouts.deadline - time.monotonic())
        )
        try:
            self._forks = discovery.has_same_setup(self._reusable.open([], seconds).statuses)
        except (WorkerFailed, Failure, OutOfTime):
            self._forks = False
        finally:
            self.scratch.fork_server_seconds = None
        if self._forks:
            discovery.restart_seconds = self._reusable.start_seconds
            # Forks have no imports to wait for, so two that start at once only compete for cores.
            self._staggered = True
        else:
            self._reusable.close()
            self.scratch.end_fork_servers()

    @property
    def forks(self) -> bool:
        return self._forks

    def idle_worker(self, steps: int) -> TimedWorker:
        """Return the reusable baseline worker, restarted if its script has too few `steps` left."""
        if self._reusable.current and not self._reusable.current.has_room_for(BlockSize(steps)):
            self.close_idle_worker()
        return self._reusable.open([])

    def time_baseline(self, discovery: Discovery) -> None:
        """Update `discovery` with the step time of a normal baseline worker.

        The discovery run's worker is set up for checks. It has no dropout, for one, so its times
        are only rough.
        """
        try:
            worker = self.idle_worker(0)
            began = time.monotonic()
            worker.warm_up_once()
            # A script may validate, or print samples, after its first step.
            after_first_step = time.monotonic() - began - worker.warm_up[-1].seconds
            discovery.restart_seconds = self._reusable.start_seconds + after_first_step
            while not worker.is_warm and worker.warm_up[-1].seconds < BASELINE_TIMING_SECONDS / 2:
                worker.warm_up_once()
            blocks, until = worker.warm_up[-1:], time.monotonic() + BASELINE_TIMING_SECONDS
            while time.monotonic() + blocks[-1].step_seconds < until:
                steps = (until - time.monotonic()) / blocks[-1].step_seconds
                size = worker.shortened(BlockSize(max(1, min(int(steps), 2 * worker.steps_taken))))
                if not worker.has_room_for(replace(size, steps=3 * size.steps)):
                    break
                blocks.append(worker.run_block(size))
            discovery.set_step_times(blocks[1:] or blocks, worker)
            self.timeouts.step_seconds = discovery.step_seconds
            worker.refresh_status()
            discovery.peak_bytes = max(status.memory_bytes for status in worker.statuses)
        except WorkerFailed as failure:
            if failure.fault.kind != "finished":  # a short script may simply reach its end
                self._warnings.append(f"The baseline's step time is only rough: {failure}.")
            self.close_idle_worker()

    def close_idle_worker(self, only_if_memory_is_tight: bool = False) -> None:
        """End the reusable worker that is kept between in-process benchmarks."""
        if self._one_at_a_time or not only_if_memory_is_tight:
            self._reusable.close()

    def share_limits(self, other: "Runner") -> None:
        """Adapt this runner's timeouts and limits, so that it can run the target of `other`."""
        timeouts, others = self.timeouts, other.timeouts
        timeouts.step_limit = min(timeouts.step_limit, others.step_limit)
        timeouts.start_seconds = max(timeouts.start_seconds, others.start_seconds)
        timeouts.step_seconds = max(timeouts.step_seconds, others.step_seconds)
        timeouts.deadline = max(timeouts.deadline, others.deadline)
        self._one_at_a_time = self._one_at_a_time or other._one_at_a_time

    def _ask_plugins(
        self, worker: Worker, plugins: Sequence[PluginInfo], discovery: Discovery
    ) -> list[PluginInfo]:
        """Store each plugin's answer. If the worker ends, return the plugins still to be asked."""
        for index, plugin in enumerate(plugins):
            try:
                [discovery.answers[plugin.name], *_] = worker.ask(
                    AskPlugin(plugin.spec), self.timeouts.seconds([])
                )
            except WorkerFailed as failure:
                # The script ended while a plugin observed a step, which is not the plugin's fault.
                if index and failure.fault.kind == "finished":
                    return list(plugins[index:])
                discovery.failures[plugin.name] = failure
                return list(plugins[index + 1 :])
        return []

    def check_edits(
        self, stack: Sequence[PluginInfo], edited: Target
    ) -> tuple[Checked, CheckReport]:
        """Check that the `edited` script trains like the original does with `stack` applied.

        Returns that check, and the first rank's report of the run with `stack`.
        """
        self.close_idle_worker()
        self.timeouts.slow_start = any(plugin.slow_start for plugin in stack)
        checker = self._checker_for(stack)
        with self.cold_starts_if(any(tried(stack))):
            return checker.check([], edited, ask=stack), checker.baseline[0]

    def check_program(
        self, plugins: Sequence[PluginInfo], edited: Target, ask: Sequence[PluginInfo] = ()
    ) -> Checked:
        """Check the `edited` script, with these plugins applied, against the baseline."""
        self.close_idle_worker()
        return self._checker.check(plugins, edited, ask)

    @property
    def baseline_report(self) -> CheckReport:
        """The first rank's report of the baseline's checked steps."""
        return self._checker.baseline[0]

    def _checker_for(self, stack: Sequence[PluginInfo]) -> Checker:
        """Return the checker whose reference run has `stack` applied."""
        if stack and (key := stack_label(stack)) not in self._checkers_by_reference:
            self._checkers_by_reference[key] = self._checker.against(
                stack, str(self.scratch.new_folder())
            )
        return self._checkers_by_reference[key] if stack else self._checker

    @contextlib.contextmanager
    def cold_starts_if(self, is_wanted: bool) -> Iterator[None]:
        """Fork no workers inside this block, so that a fork is never timed against a cold start."""
        self._forces_cold_starts = is_wanted
        try:
            yield
        finally:
            self._forces_cold_starts = False

    def check(self, stack: Sequence[PluginInfo]) -> Checked:
        """Check this stack's numerics, or return its earlier check. Raises `WorkerFailed`."""
        if (key := frozenset(plugin.label for plugin in stack)) not in self._checked:
            self._checked[key] = self._check(stack)
        return self._checked[key]

    def has_passed_together(self, stack: Sequence[PluginInfo]) -> bool:
        """Whether a single check has passed with all of these plugins on, perhaps among others."""
        labels = {plugin.label for plugin in stack}
        checks = self._checked.items()
        return any(
            labels <= key and checked.judgement.answer != "differs" for key, checked in checks
        )

    def _check(self, stack: Sequence[PluginInfo]) -> Checked:
        if self._one_at_a_time:
            self.close_idle_worker()
        # Plugins that change the batches make a different training. The rest of the stack is
        # checked against that training, not against the baseline.
        batch_changers = changing_batches(stack)
        reference = [] if len(batch_changers) == len(stack) else batch_changers
        checked = self._retry_alone_if_out_of_memory(
            lambda: self._checker_for(reference).check(stack)
        )
        if stack:
            self._precisions.setdefault(stack[-1].name, checked.precision)
        return checked

    def choose(self, below: Sequence[PluginInfo], variants: Sequence[PluginInfo]) -> PluginInfo:
        """Time an optimization's variants in order, until one is no better, and return the best.

        The timing is rough and proves nothing. The pick gets its own benchmark afterwards.
        """
        best, best_seconds, needed_speedup = variants[0], math.inf, MIN_CHOICE_SPEEDUP
        self.close_idle_worker()
        if len(variants) == 1:
            return best
        for plugin in variants:
            try:
                with self.start([*below, plugin], Mode()) as worker:
                    timed_worker = TimedWorker(worker, self.timeouts)
                    seconds = timed_worker.rough_step_seconds()
            except WorkerFailed as failure:
                if self.timeouts.learn_step_limit(failure):
                    return self.choose(below, variants)
                break  # if the first variant failed, its numerics check will report the cause
            if seconds * needed_speedup > best_seconds:
                break
            best, best_seconds = plugin, seconds
            is_tight = self._discovery and self._discovery.loader_barely_keeps_up(
                timed_worker.status, seconds
            )
            needed_speedup = (
                1 / MIN_CHOICE_SPEEDUP
                if is_tight and "data" in plugin.saves
                else MIN_CHOICE_SPEEDUP
            )
        return best

    def switch_plan(
        self, reference: Sequence[PluginInfo], candidate: Sequence[PluginInfo]
    ) -> tuple[list[PluginInfo], list[list[PluginInfo]]] | None:
        """Plan how one process could switch between both stacks, or return None if it cannot.

        The plan is the plugins to start the process with, and the two full stacks.
        """
        if self._discovery is None or self.timeouts.step_limit < MIN_IN_PROCESS_STEPS:
            return None
        discovery = self._discovery
        shared = [plugin for plugin in reference if plugin in candidate]
        stacks = [
            [plugin for plugin in stack if plugin not in shared] for stack in (reference, candidate)
        ]
        if not all(discovery.switches(plugin) for stack in stacks for plugin in stack):
            return None
        fixed = [plugin for plugin in shared if not discovery.switches(plugin)]
        if not all(map(discovery.lets_others_switch, fixed)):
            return None
        # A plugin that cannot be switched may depend on one that can. So if there is any such
        # plugin, all shared plugins are on from the start.
        return shared if fixed else [], [[*shared, *stack] for stack in stacks]

    def benchmark_in_process(
        self, reference: Sequence[PluginInfo], candidate: Sequence[PluginInfo], budget: Budget
    ) -> BenchmarkResult | None:
        """Benchmark both stacks inside one process. Return None if they need fresh processes."""
        if (plan := self.switch_plan(reference, candidate)) is None:
            return None
        self.timeouts.slow_start = False
        if any(plugin.slow_start for plugin in candidate):
            self.close_idle_worker()  # a script that is near its end would have to compile twice
        benchmark = InProcessBenchmark(
            self._reusable, *plan, self.timeouts, self.monitor, self.on_estimate
        )
        return benchmark.outcome(budget)

    def benchmark_cross_process(
        self,
        reference: Sequence[PluginInfo],
        candidate: Sequence[PluginInfo],
        budget: Budget,
        candidate_target: Target | None = None,
        stands_for: Sequence[PluginInfo] = (),
    ) -> BenchmarkResult:
        """Benchmark `candidate` against `reference` in fresh pairs of processes.

        The candidate runs `candidate_target` if that is given: another command, or an edited
        script. `stands_for` lists the optimizations that this target already contains.
        """
        self.close_idle_worker()
        self.timeouts.slow_start = bool(candidate_target and candidate_target.kind == "script")
        budget = replace(budget, seconds=budget.left())
        fills_a_cache = any(each.fills_a_cache for each in (*reference, *candidate, *stands_for))
        mode = Mode(repeats_batches=fills_a_cache)
        with self.cold_starts_if(any(tried([*reference, *candidate, *stands_for]))):
            return self._retry_alone_if_out_of_memory(
                lambda: CrossProcessBenchmark(
                    self.timeouts,
                    self.monitor,
                    self.on_estimate,
                    lambda: self.start(reference, mode),
                    lambda: self.start(candidate, self._beside_a_partner(mode), candidate_target),
                    bool(self._one_at_a_time),
                    self._staggered,
                    self.on_pair,
                    by_work=bool(changing_batches([*reference, *candidate, *stands_for])),
                    lockstep=self.like_real_run,
                ).run(budget.afresh())  # a second attempt gets as long as the first
            )

    def _beside_a_partner(self, mode: Mode) -> Mode:
        """Let plugins judge the free memory as in the real run, even if that means a retry."""
        gpu = self._discovery.statuses[0].gpu if self._discovery else None
        is_shared = gpu and not self._one_at_a_time
        return replace(mode, partner_bytes=gpu.reserved_bytes if gpu and is_shared else 0)

    def follow_memory(
        self,
        stack: Sequence[PluginInfo],
        target: Target | None = None,
        tensors: bool = False,
        is_rough: bool = False,
    ) -> MemoryRun:
        """Measure a program's peak memory at its full batch size and, if asked, its `tensors`."""
        self.close_idle_worker()
        step_seconds = self.timeouts.step_seconds * self.batch_divisor
        return follow_memory(
            lambda mode: self.start(stack, mode, target),
            replace(self.timeouts, step_seconds=step_seconds),
            Mode(follows_memory="tensors" if tensors else "peak"),
            MEMORY_RUN_SECONDS + MEMORY_RUN_STEPS * step_seconds,
            is_rough,
        )

    def fill_in_precisions(
        self,
        outcome: BenchmarkResult,
        reference: Sequence[PluginInfo],
        candidate: Sequence[PluginInfo],
    ) -> None:
        """Fill in each stack's precision from the checks. Timed workers do not detect autocast."""
        for stack, figures in ((reference, outcome.reference), (candidate, outcome.candidate)):
            seen = [self._precisions.get(plugin.name) or plugin.computes_in for plugin in stack]
            seen += [figures.precision, self._discovery.precision if self._discovery else None]
            figures.precision = next(name for name in _LOWEST_FIRST if name in seen)

    def _ask_rates(self, worker: Worker, precisions: Collection[str]) -> None:
        for precision in dict.fromkeys(precisions):
            request = protocol.MeasureMatmul(precision)
            self._rates[precision] = max(worker.ask(request, self.timeouts.seconds([])))

    def matmul_rates(self, precisions: Collection[str]) -> dict[str, float]:
        """Return one rank's FLOP/s by precision, measured while all ranks multiply.

        A precision that cannot be measured is left out.
        """
        if missing := set(precisions) - set(self._rates):
            self.close_idle_worker()
            with contextlib.suppress(WorkerFailed, OutOfTime), self.start([], Mode()) as worker:
                worker.wait_until_ready(self.timeouts.seconds([], starting=True))
                self._ask_rates(worker, missing)
        return {name: rate for name, rate in self._rates.items() if name in precisions}

    def _retry_alone_if_out_of_memory(self, experiment: Callable[[], Outcome]) -> Outcome:
        """Run the experiment. If it runs out of memory, try again with one worker at a time."""
        try:
            return experiment()
        except WorkerFailed as failure:
            if self._one_at_a_time or failure.fault.kind not in ("out_of_memory", "busy"):
                raise
        self.close_idle_worker()
        self._one_at_a_time = "because two workers together ran out of memory"
        try:
            return experiment()
        except WorkerFailed:
            self._one_at_a_time = None  # it fails alone too, so the second worker was not the cause
            raise
