"""`perfadvisor optimize`, and the code that `search` shares with it."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from perfadvisor.advisor.advice import Subject, advise_on
from perfadvisor.advisor.live.recording import profile_training
from perfadvisor.advisor.memory import memory_of
from perfadvisor.advisor.reading import read_timelines
from perfadvisor.advisor.rules import rule_locations
from perfadvisor.commands._job import Job
from perfadvisor.commands._nodes.joining import join
from perfadvisor.commands._progress.measuring import Display, duration
from perfadvisor.commands._setup import discover_or_explain, measured_target, plugin_flags, validate
from perfadvisor.errors import BadInput, Failure, size_of
from perfadvisor.measure.budget import Budget, suggest_budget_flag
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.ladder import forecast
from perfadvisor.measure.memory_run import MemoryRun
from perfadvisor.measure.runner import Runner
from perfadvisor.optimize import decisions
from perfadvisor.optimize.candidates import Shortlist, shortlist
from perfadvisor.optimize.choosing import NO_GAIN, stack_of
from perfadvisor.optimize.fitting import MARGIN, Fitter, lowers_precision
from perfadvisor.optimize.offers import (
    OFFER_TIMING_SECONDS,
    MeasuredOffer,
    measure_offer,
    offer_seconds,
)
from perfadvisor.optimize.pipeline import PLANNED_SHARE, Pipeline, default_budget_seconds
from perfadvisor.optimize.proving import Proposal, Prover
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.registry import selection
from perfadvisor.report.folder import ResultFolder
from perfadvisor.report.printing import print_result
from perfadvisor.results.advice import Recommendation
from perfadvisor.results.optimize import BeforeAndAfter, Change, Offer, OptimizeResult
from perfadvisor.results.plugin_info import PluginInfo, changing_batches, describe_stack
from perfadvisor.results.timing import Figures
from perfadvisor.script.editing import patching
from perfadvisor.script.target import ScriptTarget

#: A trace needs about this many steps, and this many seconds to read it.
TRACED_STEPS, TRACING_SECONDS = 14, 3
#: Tracing may use this share of the time that proving does not need. The trials need the rest.
TRACING_SHARE = 1 / 3
#: Work between steps is observed for this long, if the trace needs less than this share of the
#: spare time.
OBSERVING_SECONDS, OBSERVING_SHARE = 4, 0.2
#: The numerics check, the edit check, the baseline and the candidate each compile. The later ones
#: use the cache.
COMPILATIONS = 4
#: A search gets this many times the usual time limit.
THOROUGH_FACTOR = 3


@dataclass
class Optimizing:
    """One run of `optimize`: profile, shortlist optimizations, prove them, and report."""

    job: Job
    runner: Runner
    discovery: Discovery
    plugins: list[PluginInfo]
    display: Display
    folder: ResultFolder
    findings: list[Recommendation] = field(default_factory=list)
    shortlist: Shortlist = field(default_factory=Shortlist)
    is_thorough: ClassVar[bool] = False

    def __post_init__(self) -> None:
        job, target, status = self.job, self.runner.target, self.discovery.statuses[0]
        is_script = isinstance(target, ScriptTarget)
        steps = target.steps_in_the_run(status) if is_script else job.total_steps  # type: ignore[attr-defined]
        self.result = OptimizeResult(
            environment=describe_environment(target, self.discovery.statuses, pinned=False),
            settings=target.settings(),
            header=target.header(status),
            total_steps=steps,
        )
        prover = Prover(self.runner, self.discovery, bool(job.patch), steps, self.display.activity)
        self.pipeline = Pipeline(
            prover, self.plugins, job.budget, self.display.expect, self.is_thorough
        )
        self.pipeline.max_memory = round(job.max_memory * 2**30) if job.max_memory else None
        self.offers: list[MeasuredOffer] = []
        #: The original's memory run, and the search for a setup that fits, if memory is short.
        self._original: MemoryRun | None = None
        self._fitter: Fitter | None = None

    def run(self) -> None:
        job, pipeline = self.job, self.pipeline
        self._set_time_limit()
        self.display.activity("timing your steps")
        self.runner.use_fork_server(self.discovery)
        self.runner.time_baseline(self.discovery)
        self._set_time_limit()
        if job.max_memory or self.runner.batch_divisor > 1:
            self._follow_the_originals_memory()
        if not self._fitter:
            self._profile()
        named = [name.partition("=")[0].strip() for name in job.names or ()]
        from_files = [
            plugin
            for plugin in self.plugins
            if plugin.is_file and plugin.changes != "batches" and plugin.goal != "memory"
        ]
        asked = {
            plugin.name
            for plugin in self.plugins
            if plugin in from_files or plugin.is_tried or plugin.is_among(named)
            if plugin.goal != "memory"
        }
        defaults = {plugin.name for plugin in self._default_plugins()}
        steps = self.result.total_steps
        self.shortlist = shortlist(
            self.plugins, defaults, asked, self.discovery, self.findings, steps
        )
        if self._fitter:
            self._fit(self._fitter)
            return
        if (
            any(candidate.plugin.slow_start for candidate in self.shortlist.candidates)
            and not job.budget.strict
        ):
            extra_seconds = COMPILATIONS * forecast.compile_seconds(self.discovery)
            job.budget.seconds += extra_seconds
            self.display.notice(
                f"Compiling may pay off. Trying it takes up to {duration(extra_seconds)} more."
            )
        offer, seconds = self.shortlist.offer, offer_seconds(pipeline.prover)
        if offer and (spare := job.budget.left() - pipeline.proving_seconds) > seconds:
            pipeline.reserved_seconds = min(spare, seconds + OFFER_TIMING_SECONDS)
        pipeline.run(self.shortlist.candidates)
        self.result.complete = True
        if offer and job.budget.left() > seconds / 2:
            measured = measure_offer(pipeline.prover, pipeline.proven, offer.plugin, job.budget)
            if isinstance(measured, str):
                pipeline.dropped[offer.plugin.name] = measured
            else:
                self.offers.append(measured)
        if not pipeline.proven:
            # The verdict is already final. Running out of time only shortens its explanation.
            with contextlib.suppress(OutOfTime):
                self._explain_no_gain()

    def _follow_the_originals_memory(self) -> None:
        """Measure the original's peak. If that is too high, prepare to search for a fit."""
        self.display.activity("following the memory")
        pipeline, status = self.pipeline, self.discovery.statuses[0]
        run = self._original = self.runner.follow_memory([], tensors=True)
        figures = memory_of(run, self.result.total_steps, status.steps_per_epoch)
        growth = (figures.peak_bytes or 0) - (figures.seen_peak_bytes or 0)
        if figures.growth:
            self.result.warnings.append(
                f"Memory grows in every step, at {figures.growth.where}. Only you can fix that: "
                "see perfadvisor advise."
            )
        if not (run.failure or self.runner.original_fits):
            self.runner.original_fits = True
            self.runner.time_baseline(self.discovery)
        fitter = Fitter(
            pipeline.prover, self.plugins, pipeline.memory_limit, pipeline.dropped, growth
        )
        if run.is_out_of_memory or run.total_bytes + growth > pipeline.memory_limit:
            self._fitter, self.result.memory_limit_bytes = fitter, fitter.limit

    def _fit(self, fitter: Fitter) -> None:
        """Find the fastest setup that fits, from the quick gains and the means of saving memory."""
        assert self._original is not None
        # A run that died early may not have reached its validation.
        has_gradients = self._original.report.validates_with_gradients or self._original.failure
        free = [
            plugin
            for plugin in self.plugins
            if plugin.goal == "both" and not self.discovery.needs_no_trial(plugin)
            if has_gradients or "validation" not in plugin.saves
        ]
        quick = [
            candidate
            for candidate in self.shortlist.candidates
            if self.pipeline.trials.switches([candidate.plugin])
        ]
        # The search outlasts the usual time limit anyway, so each of these gets its trial.
        faster = stack_of(self.pipeline.choose(quick, trying_share=math.inf)[1], self.plugins)
        # Mixed precision may be what makes it fit, even where it is no faster.
        for plugin in filter(lowers_precision, self.plugins):
            if self.pipeline.dropped.get(plugin.name) == NO_GAIN:
                del self.pipeline.dropped[plugin.name]
        self.display.notice(f"The original does not fit in {size_of(fitter.limit)}.")
        try:
            fitter.run(free, faster, self.job.budget)
            self.result.complete = True
        finally:
            self.pipeline.proven, self.offers = fitter.proven, fitter.offers
            if not fitter.proven and (least := fitter.least):
                needed = least.peak_bytes + fitter.growth_bytes
                self.result.least_memory_bytes = math.ceil(needed / MARGIN)

    def _explain_no_gain(self) -> None:
        """If time allows, measure the time between steps and the FLOPs, to explain the result."""
        budget, pipeline = self.job.budget, self.pipeline
        seconds = pipeline.rehearsing_seconds + self.discovery.start_seconds
        has_length = self.result.total_steps or pipeline.prover.first_training
        if has_length and self.job.command and not pipeline.compared and budget.left() > seconds:
            self.display.expect(seconds)
            pipeline.prover.rehearse_the_original()  # This measures the time between steps.
        # Counting may use the part of the time limit that the plan holds in reserve.
        reserve = 0 if budget.strict else (1 / PLANNED_SHARE - 1) * budget.seconds
        if budget.left() + reserve > 2 * forecast.check_seconds(self.discovery):
            self.runner.count_flops(self.discovery)

    def _set_time_limit(self) -> None:
        discovery, factor = self.discovery, THOROUGH_FACTOR if self.is_thorough else 1
        self.job.budget.unless_given(
            factor * default_budget_seconds(discovery.start_seconds, discovery.step_seconds)
        )
        self.display.expect(self.job.budget.left())

    def _default_plugins(self) -> list[PluginInfo]:
        """Return the optimizations that are tried even if no finding suggests them."""
        if self.job.names is None:
            return selection.select_defaults(self.plugins, self.runner.target.kind)
        return self.plugins if selection.asks_for_all(self.job.names) else []

    def _profile(self) -> None:
        """Trace the training to get findings, if there is time.

        If steps are too slow to trace, the shortlist relies on the discovery run's phase times.
        """
        discovery, runner = self.discovery, self.runner
        seconds = (
            discovery.restart_seconds + TRACED_STEPS * discovery.step_seconds + TRACING_SECONDS
        )
        spare = self.job.budget.left() - self.pipeline.proving_seconds
        if seconds > TRACING_SHARE * spare:
            return
        # With a budget of 0, the profile takes only the trace and skips the observation.
        seconds = seconds + OBSERVING_SECONDS if seconds < OBSERVING_SHARE * spare else 0
        self.display.activity("profiling")
        runner.close_idle_worker(only_if_memory_is_tight=True)
        budget, warnings = Budget(seconds, strict=True), self.result.warnings
        try:
            profile = profile_training(
                runner.scratch, runner.target, [], [], budget, self.job.timeout, runner.forks
            )
            ruled_out = {plugin.name for plugin in self.plugins if discovery.needs_no_trial(plugin)}
            script = discovery.statuses[0].script
            frameworks = [framework.name for framework in script.frameworks] if script else []
            subject = Subject(self.job.target_arguments, ruled_out, frameworks=frameworks)
            timelines = read_timelines([profile.traces], warnings.append)
            advice = advise_on(
                timelines, rule_locations(self.job.plugins), subject, warnings, profile
            )
            self.findings = advice.findings
        except WorkerFailed as failure:
            warnings.append(
                f"Profiling failed, so the optimizations were chosen without a profile: {failure}."
            )

    def _run_words(self, plugins: Sequence[PluginInfo]) -> list[str]:
        # Pass every plugin file that the arguments have a setting for, even if it is not on.
        files = [
            plugin
            for plugin in self.plugins
            if plugin.settings or plugin.is_among([chosen.name for chosen in plugins])
        ]
        words = ["--opt", ",".join(plugin.label for plugin in plugins), *plugin_flags(files)]
        return ["perfadvisor", "run", *words, *self.job.request.flags(), "--"]

    def _add_timing(self, proven: Proposal) -> dict[str, float]:
        """Put the benchmark's figures into the result. Return each change's share of the gain."""
        result, outcome = self.result, proven.outcome
        if outcome is None:  # the original does not run, so there is nothing to compare with
            return {}
        before, after = outcome.reference, outcome.candidate
        result.speedup = self.pipeline.estimator.speedup(proven)
        if result.run_seconds.before:
            result.run_seconds.after = result.run_seconds.before / result.speedup.value
        result.step_ms.after = (before.step_ms or 0) / outcome.estimate.interval.value
        saved = (result.step_ms.before or 0) - result.step_ms.after
        if proven.one_off_seconds and saved > 0 and not result.run_seconds.before:
            steps = math.ceil(1000 * proven.one_off_seconds / saved)
            result.warnings.append(
                f"The extra start-up time pays back only after about {steps:,} steps."
            )
        if any(plugin.fills_a_cache for plugin in proven.stack) and not result.run_seconds.before:
            result.warnings.append("The step's figure holds from the second epoch on.")
        if self._fitter or any("validation" in plugin.saves for plugin in proven.stack):
            return {}
        return decisions.gain_shares(proven.stack, before.phases_ms or {}, after.phases_ms or {})

    def _hand_over(self, proven: Proposal) -> None:
        result, shares = self.result, self._add_timing(proven)
        result.recommended = [plugin.name for plugin in proven.stack]
        result.changes = [
            Change(name=plugin.name, summary=plugin.summary, share=shares.get(plugin.name))
            for plugin in proven.stack
        ]
        result.settings |= describe_stack(proven.stack)
        result.numerics, result.peak_memory_bytes.after = proven.numerics, proven.highest_peak
        result.another_training = bool(changing_batches(proven.stack))
        result.went_through = proven.rehearsal.went_through() if proven.rehearsal else []
        result.warnings += proven.warnings
        if proven.edits:
            patching.deliver(proven.edits, result, self.job.patch, self._run_words)
        else:
            result.optimized_command = self._run_words(proven.stack)[:-1]
        if result.patch and not self._fitter:
            result.patch.verdict, result.patch.reason = "faster", None

    def _original_peak(self, timed: int | None) -> int | None:
        """Return the most memory that a run of the original has needed, or None if it died."""
        if self._original:
            return None if self._original.failure else self._original.total_bytes
        rehearsed = self.pipeline.prover.rehearsed_original
        timed = timed or self.discovery.peak_bytes
        return max(timed or 0, rehearsed.peak_bytes if rehearsed else 0) or None

    def _offer(self, offer: MeasuredOffer) -> Offer:
        # The script's own command follows that of `perfadvisor run`, if there is one.
        command = self.result.optimized_command or self.job.command
        command = command[command.index("--") + 1 :] if self.result.left_to_run else command
        run_words = self._run_words(offer.plugins) if offer.plugins else []
        return Offer(
            name=offer.plugin.name,
            summary=offer.plugin.summary,
            changes=offer.plugin.hurts,
            speedup=offer.speedup,
            peak_memory_bytes=offer.peak_bytes,
            command=[*run_words, *(offer.own_command or command)],
        )

    def conclude(self) -> OptimizeResult:
        """Complete the result with what has been proven, even after an interruption."""
        self.runner.sources.require_unchanged()
        result, pipeline = self.result, self.pipeline
        result.sources = self.runner.sources.checksums
        proposal = pipeline.proven or pipeline.compared
        outcome = proposal.outcome if proposal else None
        run = pipeline.estimator.run_time(proposal)
        figures = outcome.reference if outcome else Figures()
        seconds = run.seconds if run else None
        step_ms = figures.step_ms or 1000 * self.discovery.step_seconds
        if self.runner.original_fits:  # otherwise the times are those of smaller batches
            result.run_seconds = BeforeAndAfter(before=seconds, after=seconds)
            result.step_ms = BeforeAndAfter(before=step_ms)
        peak = self._original_peak(figures.peak_memory_bytes)
        result.peak_memory_bytes = BeforeAndAfter(before=peak, after=peak)
        if outcome:
            result.verdict, result.rounds = outcome.estimate.verdict, outcome.rounds
        if pipeline.proven:
            self._hand_over(pipeline.proven)
        dropped = pipeline.dropped | self.shortlist.left_out
        result.dropped = {
            name: why for name, why in dropped.items() if name not in result.recommended
        }
        result.flop_share = decisions.share_of_matmul_rate(self.discovery, step_ms / 1000)
        handled = [*result.recommended, *self.shortlist.left_out, *self.shortlist.break_even]
        result.offers = list(map(self._offer, self.offers))
        fixed = {*result.recommended, *(offer.name for offer in result.offers)}
        result.decisions = decisions.decisions(
            [finding for finding in self.findings if not fixed & set(finding.optimizations)],
            self.shortlist.break_even,
            handled,
            self.plugins,
            self.job.target_arguments,
        )
        result.warnings += [*dict.fromkeys(pipeline.prover.warnings), *self.runner.warnings()]
        if self.job.training and result.recommended:
            result.warnings.append(
                f"The figures and the numerics check cover only training {self.job.training}."
            )
        return result


def _select_plugins(job: Job, plugins: Sequence[PluginInfo]) -> list[PluginInfo]:
    if job.names is None:
        # This is called only to raise if the plugins conflict.
        selection.select_defaults(plugins, "script" if job.command else "workload")
        return [
            plugin.unnamed()
            for plugin in plugins
            if not (plugin.error or plugin.unless_named == "skip")
        ]
    if selection.asks_for_all(job.names) and not selection.with_name(plugins, "all"):
        chosen = [plugin for plugin in selection.select_all(plugins, job.names) if not plugin.error]
    else:
        chosen = selection.select(plugins, job.names, allow_conflicts=True)
    for plugin in chosen:
        if plugin.error:
            raise BadInput(f"{plugin.name} ({plugin.source}) {plugin.error}")
        if plugin.changes == "batches" or (plugin.goal == "memory" and not job.max_memory):
            raise BadInput(
                f"optimize cannot use {plugin.name}, which changes the batches or only saves "
                f"memory. To measure it: perfadvisor ladder --opt {plugin.name}"
            )
    return chosen


def optimize(job: Job) -> None:
    validate(job, takes_total_steps=True)
    if job.max_memory and not job.command:
        raise BadInput(
            "--max-memory is for your own script. Name it after --, or leave the flag out."
        )
    find_and_hand_over(job, "optimize", _select_plugins, Optimizing)


def find_and_hand_over(
    job: Job,
    kind: str,
    select: Callable[[Job, Sequence[PluginInfo]], list[PluginInfo]],
    begin: Callable[[Job, Runner, Discovery, list[PluginInfo], Display, ResultFolder], Optimizing],
) -> None:
    """Run `optimize` or `search`. `select` picks the plugins, and `begin` creates the run."""
    if job.patch and not job.command:
        raise BadInput(
            f"--patch edits your own script. Name it: {kind} --patch FILE -- python train.py"
        )
    join(job, kind)
    with ResultFolder.create(kind, job.outputs) as folder, Scratch(job.nodes) as scratch:
        catalog = job.catalog(scratch)
        plugins = select(job, catalog.plugins)
        target = measured_target(job, catalog, plugins, scratch)
        can_fork = not (job.nodes and job.command)
        runner = Runner(
            scratch, target, job.timeout, job.one_at_a_time, can_fork, like_real_run=True
        )
        optimizing = None
        try:
            with Display(began=job.budget.began) as display:
                runner.on_pair = display.pair
                display.activity("starting your training")
                discovery = discover_or_explain(
                    job,
                    runner,
                    plugins,
                    folder,
                    may_shrink=bool(job.command) and kind == "optimize",
                )
                optimizing = begin(job, runner, discovery, plugins, display, folder)
                display.show_discovery(optimizing.result.header)
                optimizing.run()
        except OutOfTime:
            assert optimizing is not None
            wanted = job.budget.spent() + optimizing.pipeline.proving_seconds
            optimizing.result.warnings.append(
                f"The budget ran out. Give {suggest_budget_flag(wanted)}, or leave --budget out."
            )
        finally:  # Report what has been proven, even after Ctrl-C.
            if optimizing:
                runner.close_idle_worker()
                folder.save(result := optimizing.conclude())
                print_result(result, with_header=False)
                folder.print_location()
        if optimizing and (limit := result.memory_limit_bytes) and not result.recommended:
            raise Failure(f"no setup was found that fits in {size_of(limit)}.")
