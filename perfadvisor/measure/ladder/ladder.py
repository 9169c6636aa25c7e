"""The ladder: times each optimization on top of the kept ones, checks it, and keeps or drops it."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from perfadvisor.measure import stats
from perfadvisor.measure.benchmark.ab_benchmark import BenchmarkResult
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.checker import Checked
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.ladder import checking, forecast, recommending, rungs
from perfadvisor.measure.ladder.conclusion import Compare, Conclusion
from perfadvisor.measure.ladder.scheduler import LONE_BASELINE_SECONDS, Scheduler
from perfadvisor.measure.ladder.state import LadderState
from perfadvisor.measure.runner import Runner
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Figures, LadderResult, Rung

#: If the first rung takes longer than this, the user is shown its estimate so far.
PATIENCE_SECONDS = 8

Stack = list[PluginInfo]


@dataclass
class Ladder:
    """Tries optimizations one at a time, and adds a rung to `result` for each."""

    result: LadderResult
    plugins: Stack
    runner: Runner
    discovery: Discovery
    budget: Budget
    keep_all: bool = False
    #: Each rung is timed on top of the baseline, with only what it requires.
    each: bool = False
    #: The optimizations that the user asked for by name. They are never left out.
    named: Collection[str] = ()
    #: The user gave no order, so on a script the most promising rungs go first.
    may_reorder: bool = False
    #: The number of benchmarks that follow the total. Some of the budget is kept for them.
    later_benchmarks: int = 0
    save_log: checking.SaveLog = lambda name, output: None
    on_rung: Callable[[Rung], None] = lambda rung: None
    #: This is called with the first rung's estimate so far, if its verdict will take a while.
    on_early: Callable[[PluginInfo, stats.Estimate], None] = lambda plugin, estimate: None
    on_seconds_left: Callable[[float], None] = lambda seconds: None
    #: This times a stack as it would be handed over, which for a script means with its edits.
    compare: Compare | None = None

    def __post_init__(self) -> None:
        self.state = LadderState(self.result, self.plugins)
        self.scheduler = Scheduler(
            self.state,
            self.runner,
            self.discovery,
            self.budget,
            self.named,
            self.may_reorder,
            self.later_benchmarks,
        )
        self.conclusion = Conclusion(
            self.scheduler,
            self.keep_all,
            self.each,
            self.save_log,
            self.on_seconds_left,
            self.compare,
        )
        self._patience: Budget | None = None

    def climb(self) -> None:
        """Try every rung that `result` does not have yet, then measure the total."""
        self.scheduler.begin()
        while self.scheduler.waiting:
            self.on_seconds_left(self.scheduler.seconds_left())
            self.scheduler.waiting.remove(plugin := self.scheduler.next_plugin())
            try:
                rung = self._untimed(plugin) or self._left_out(plugin) or self._try(plugin)
            except OutOfTime:
                rung = self.scheduler.no_time(plugin)
            self._add(rung)
        # Without this check, only the best single rung is recommended.
        with contextlib.suppress(OutOfTime):
            self.conclusion.check_together()
        self.conclusion.recommend_so_far()
        # If the time runs out, the total stays an estimate, and the result marks it as one.
        with contextlib.suppress(OutOfTime):
            self.conclusion.confirm()
            self._time_the_baseline_alone()
        self.runner.close_idle_worker()
        self.result.complete = True

    def only_check(self) -> Stack:
        """Check every rung and time none, for `--no-measure`. Return the ones that passed."""
        for plugin in self.plugins:
            self.result.rungs.append(rung := self._untimed(plugin) or self._only_check(plugin))
            self.on_rung(rung)
        self.conclusion.keep_all = True
        try:
            self.conclusion.check_together()
        except OutOfTime:
            self.result.warnings.append(
                "Each optimization was checked alone. There was no time to check them together."
            )
        self.result.total_of, self.result.complete = [], True
        return self.state.kept()

    def _only_check(self, plugin: PluginInfo) -> Rung:
        choices = self.discovery.timed_choices(plugin)
        plugin = plugin.choosing(plugin.choice or next(iter(choices), None))
        rung = Rung(name=plugin.name, verdict="unclear", reason="not checked: no time was left")
        try:
            checked = checking.check_plugin(self.runner, plugin, self.state.kept())
        except WorkerFailed as failure:
            return checking.failed_rung(plugin, failure, self.save_log)
        except OutOfTime:
            return rung
        rung.kept, rung.reason = True, "checked, but not timed"
        rung.choice, rung.numerics = plugin.choice, checked.judgement.answer
        return checking.rejected_rung(plugin, checked) or rung

    def _add(self, rung: Rung) -> None:
        self.result.rungs.append(rung)
        if self.each:
            self.state.resolve_conflicts()
        self._patience = None
        if figures := self.state.drift.of([]):
            self._set_baseline(figures)
        self.conclusion.recommend_so_far()
        self.on_rung(rung)

    def _untimed(self, plugin: PluginInfo) -> Rung | None:
        """Return the plugin's rung if it cannot run here or is already on, and otherwise None."""
        if self.discovery.needs_no_trial(plugin):
            return checking.untried_rung(plugin, self.discovery, self.save_log)
        if reason := self.state.missing_prerequisite(plugin):
            return Rung(name=plugin.name, verdict="unavailable", reason=reason)
        return None

    def _left_out(self, plugin: PluginInfo) -> Rung | None:
        """Return the plugin's rung if it cannot gain enough to be worth timing, or else None."""
        if self.scheduler.why_left_out(plugin) and not self.state.drift.of(self.state.kept()):
            # In the discovery run the loader had time to prefetch, so those phases may mislead.
            self._time_the_baseline_alone()
        if reason := self.scheduler.why_left_out(plugin):
            return Rung(name=plugin.name, verdict="unavailable", reason=reason, left_out=True)
        return None

    def _try(self, plugin: PluginInfo) -> Rung:
        """Time and check one optimization, and return its rung.

        One that can be switched inside a process is timed first. Any other is checked first, since
        that is cheaper than timing it in fresh processes.
        """
        cost, later = self.scheduler.cost(plugin), self.scheduler.costs_ahead(after=plugin)
        is_first = not self.state.has_timed_a_rung
        # The first rung is tried whatever the forecast says. The deadline still limits it.
        if self.budget.lacks(cost.fixed + cost.least) and not is_first:
            raise OutOfTime
        self._patience = Budget(PATIENCE_SECONDS, strict=False) if is_first else None
        self.runner.on_estimate = lambda estimate: self._show_early(plugin, estimate)

        choices = self.discovery.timed_choices(plugin)
        if len(choices) == 1:
            plugin, choices = plugin.choosing(choices[0]), []
        reference, below = self.state.kept(), self.state.kept_beside(plugin)
        if self.each:
            reference = below = prerequisites(plugin, [*reference, plugin])
        try:
            budget = self.scheduler.budget_for(cost, later, plugin)
            if choices:
                self.runner.on_activity(f"{plugin.name}: choosing among {', '.join(choices)}")
                plugin = self.runner.choose(below, list(map(plugin.choosing, choices)))
            elif outcome := self._time_in_process(plugin, reference, below, budget):
                return self._check_afterwards(plugin, reference, below, outcome)

            checked = checking.check_plugin(self.runner, plugin, below)
            if rejected := checking.rejected_rung(plugin, checked):
                return rejected
            budget = self.scheduler.budget_for(replace(cost, fixed=0), later, plugin)
            outcome = self._time_in_process(plugin, reference, below, budget) if choices else None
            if outcome is None:
                self.runner.on_activity(f"{plugin.name}: measuring")
                stack = self.state.in_order([*below, plugin])
                outcome = self.runner.benchmark_cross_process(reference, stack, budget.afresh())
        except WorkerFailed as failure:
            return checking.failed_rung(plugin, failure, self.save_log)
        return self._judge(plugin, checked, reference, below, outcome)

    def _time_in_process(
        self, plugin: PluginInfo, reference: Stack, below: Stack, budget: Budget
    ) -> BenchmarkResult | None:
        self.runner.on_activity(f"{plugin.name}: measuring in one process")
        stack = self.state.in_order([*below, plugin])
        return self.runner.benchmark_in_process(reference, stack, budget)

    def _check_afterwards(
        self, plugin: PluginInfo, reference: Stack, below: Stack, outcome: BenchmarkResult
    ) -> Rung:
        """Check a timed rung, unless it gained nothing and its check would be slow."""
        estimate = outcome.estimate
        is_expensive = estimate.is_far_slower or plugin.slow_start
        has_lost = estimate.verdict != "faster" and not (self.keep_all or plugin.name in self.named)
        if is_expensive and has_lost:
            rung = self._judge(plugin, None, reference, below, outcome)
            rung.kept = False
            return rung
        self._show_early(plugin, estimate, soon=forecast.check_seconds(self.discovery))
        # A built-in compiler is checked on the stack that it would join, so it compiles only once.
        alone, checked_on = not (plugin.slow_start and plugin.is_built_in), below
        if not alone:
            winners = self.state.winners(recommending.is_promising)
            earlier = [*plugin.after, *plugin.requires]
            checked_on = [other for other in below if other in winners or other.is_among(earlier)]
        try:
            checked = checking.check_plugin(self.runner, plugin, checked_on, alone)
        except OutOfTime:
            rung = self._rung(plugin, None, reference, below, outcome)
            rung.verdict, rung.pays_back_after_steps = "unclear", None
            advice = self.scheduler.suggest(self.scheduler.wanted)
            rung.prepend_reason(f"its numerics were not checked in time; {advice}")
            return rung
        rejected = checking.rejected_rung(plugin, checked)
        return rejected or self._judge(plugin, checked, reference, below, outcome)

    def _rung(
        self,
        plugin: PluginInfo,
        checked: Checked | None,
        reference: Stack,
        below: Stack,
        outcome: BenchmarkResult,
    ) -> Rung:
        """Turn a benchmark of `below` plus `plugin`, against `reference`, into a rung."""
        if preempted := rungs.preempted_rung(plugin, outcome):
            preempted.numerics = checked.judgement.answer if checked else None
            return preempted
        self.runner.fill_in_precisions(outcome, reference, [*below, plugin])
        self.state.drift.apply(reference, [*below, plugin], outcome)
        return rungs.timed_rung(plugin, checked, reference, outcome)

    def _judge(
        self,
        plugin: PluginInfo,
        checked: Checked | None,
        reference: Stack,
        below: Stack,
        outcome: BenchmarkResult,
    ) -> Rung:
        """Return the rung, and decide whether to keep it in place of any conflicting rungs."""
        rung = self._rung(plugin, checked, reference, below, outcome)
        if rung.verdict in ("unavailable", "changes_results"):
            return rung
        replaced = [other for other in reference if other not in below]
        rung.kept = recommending.is_kept(
            rung, self.keep_all, self.scheduler.is_script, replaces_others=bool(replaced)
        )
        if rung.verdict == "unclear" and rung.goal != "memory":
            rung.prepend_reason(self.scheduler.why_unclear(outcome))
        if rung.goal != "speed":
            saved = rung.memory_saved or 0.0
            what = f"{saved:.0%} of the peak memory" if saved > 0 else "no memory"
            rung.prepend_reason(f"it saves {what}")
        if replaced:
            rung.prepend_reason(
                f"measured in place of {', '.join(other.name for other in replaced)}"
            )
        if rung.kept:
            for other in replaced:
                self.state.drop(other, f"{plugin.name} took its place")
        return rung

    def _show_early(self, plugin: PluginInfo, estimate: stats.Estimate, soon: float = 0.0) -> None:
        """Show the estimate once, if the user's patience will have run out in `soon` seconds."""
        if self._patience and self._patience.left() < soon and estimate.verdict != "unclear":
            self._patience = None
            self.on_early(plugin, estimate)

    def _time_the_baseline_alone(self) -> None:
        """Time the baseline against itself, if it has only the discovery run's rough time."""
        runner, seconds = self.runner, LONE_BASELINE_SECONDS
        if self.state.drift.of([]) or self.budget.lacks(seconds):
            return
        runner.on_activity("baseline: measuring")
        try:
            outcome = runner.benchmark_in_process([], [], Budget(seconds, strict=True))
            outcome = outcome or runner.benchmark_cross_process([], [], Budget(seconds, True))
        except WorkerFailed as failure:
            self.result.warnings.append(f"The baseline's step time is only rough: {failure}.")
            return
        runner.fill_in_precisions(outcome, [], [])
        self.state.drift.apply([], [], outcome)
        self._set_baseline(outcome.reference)

    def _set_baseline(self, figures: Figures) -> None:
        self.result.rungs[0] = self.result.rungs[0].model_copy(update=dict(figures))
