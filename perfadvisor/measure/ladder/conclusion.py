"""Ends a ladder: checks the whole stack, measures its total, and picks what to recommend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perfadvisor.measure import stats
from perfadvisor.measure.benchmark.ab_benchmark import BenchmarkResult
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.ladder import forecast, recommending
from perfadvisor.measure.ladder.checking import SaveLog
from perfadvisor.measure.ladder.recommending import is_promising, is_proven
from perfadvisor.measure.ladder.scheduler import Scheduler
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.results.base import Interval
from perfadvisor.results.plugin_info import PluginInfo, stack_label
from perfadvisor.results.timing import Rung

Compare = Callable[[list[PluginInfo], Budget], BenchmarkResult]


@dataclass
class Conclusion:
    """Writes the total and the recommendation into the ladder's result."""

    scheduler: Scheduler
    keep_all: bool
    each: bool
    save_log: SaveLog
    on_seconds_left: Callable[[float], None]
    compare: Compare | None = None

    def __post_init__(self) -> None:
        self.state, self.runner = self.scheduler.state, self.scheduler.runner
        self.result = self.state.result

    def _finalists(self) -> list[PluginInfo]:
        """Return the stack whose total is to be measured."""
        return self.state.kept() if self.keep_all else self.state.winners(is_promising)

    def check_together(self) -> None:
        """Check the whole stack, and drop rungs that break it, since they were only checked alone.

        The culprit is the last rung of the shortest prefix that still fails.
        """
        while len(kept := self._finalists()) > 1:
            self.runner.on_activity("checking the numerics of the whole stack")
            self.result.total_numerics = None
            culprit = None
            for end in range(len(kept), 1, -1):
                try:
                    judgement = self.runner.check(kept[:end]).judgement
                except OutOfTime:
                    if culprit is None:
                        raise
                    break
                except WorkerFailed as failure:
                    culprit = kept[end - 1], "failed", str(failure)
                    self.state.rung_of(kept[end - 1]).log = self.save_log(
                        kept[end - 1].name, failure.output
                    )
                    continue
                if end == len(kept):
                    self.result.total_numerics = judgement.answer
                if judgement.answer != "differs":
                    break
                culprit = kept[end - 1], "changes_results", judgement.reason or ""
            if culprit is None:
                return
            self._drop(*culprit, below=kept[: kept.index(culprit[0])])
        self.result.total_numerics = self.state.rung_of(kept[0]).numerics if kept else None

    def _drop(
        self, plugin: PluginInfo, verdict: str, cause: str, below: Sequence[PluginInfo]
    ) -> None:
        rung = self.state.rung_of(plugin)
        self.state.drop(
            plugin, f"together with {', '.join(other.name for other in below)}: {cause}"
        )
        if verdict == "failed":
            rung.verdict = "failed"
        else:
            rung.verdict, rung.numerics = "changes_results", "differs"

    def recommend_so_far(self) -> None:
        """Recommend the proven rungs and multiply their gains, in case the ladder ends now."""
        result, stack = self.result, self.state.winners(is_proven)
        if len(stack) > 1 and not self.runner.has_passed_together(stack):
            # Each has passed only by itself, so only one can be recommended. Unless each was timed
            # on the baseline, that is the first: a later one may gain far less without it.
            proven = [rung for rung in result.rungs[1:] if rung.kept and is_proven(rung)]
            best = max(proven, key=lambda rung: rung.speedup.value if rung.speedup else 0)
            stack = self.state.winners(lambda rung: rung is (best if self.each else proven[0]))
        result.recommended = [plugin.name for plugin in stack]
        result.total_of = list(result.recommended)
        result.total, result.total_verdict = Interval(value=1, low=1, high=1), "no_change"
        result.total_figures, result.total_rounds = None, []
        result.total_is_measured, result.total_reason = not stack, None
        if stack:
            gains = [gain for plugin in stack if (gain := self.state.rung_of(plugin).speedup)]
            result.total = recommending.product(gains) if self._gains_multiply(stack) else None
            result.total_verdict = stats.verdict_of_interval(result.total) if result.total else None

    def _gains_multiply(self, stack: Sequence[PluginInfo]) -> bool:
        """Whether each rung was timed on top of the earlier ones, and none has been replaced."""
        below = {name for plugin in stack for name in self.state.rung_of(plugin).on_top_of}
        has_replaced = not below <= {plugin.name for plugin in self.state.kept()}
        return not has_replaced and (not self.each or len(stack) == 1)

    def _only_benchmark(self) -> Rung | None:
        """Return the only timed rung, if its benchmark can serve as the total."""
        timed_rungs = [rung for rung in self.result.rungs if rung.speedup]
        if len(timed_rungs) != 1 or not timed_rungs[0].kept:
            return None
        return (
            None
            if (timed_rungs[0].switched or self.compare) and self._finalists()
            else timed_rungs[0]
        )

    def confirm(self) -> None:
        """Measure the total: the stack to recommend against the baseline, in fresh processes."""
        result, finalists, proven = self.result, self._finalists(), self.state.winners(is_proven)
        if rung := self._only_benchmark():
            result.total, result.total_verdict = rung.speedup, rung.verdict
            result.total_of, result.total_rounds = [rung.name], rung.rounds
            result.total_is_measured = True
        elif finalists:
            self._measure_total(finalists)
            is_unconfirmed = result.total_verdict != "faster" and not self.keep_all
            if is_unconfirmed and proven and proven != finalists:
                self._fall_back_on(proven)

    def _fall_back_on(self, proven: list[PluginInfo]) -> None:
        """Check and time only the proven rungs. Until that is done, the first total stands."""
        result = self.result
        if result.total and recommending.refutes(result.total, result.total_verdict or "unclear"):
            result.recommended = []
        try:
            answer = self.runner.check(proven).judgement.answer
        except WorkerFailed:
            answer = "differs"
        if answer == "differs":
            result.recommended = []
            result.warnings.append(
                f"{stack_label(proven)} fails the numerics check without the other rungs."
            )
            return
        self._measure_total(proven)
        if result.total_verdict != "changes_results":
            result.total_numerics = answer

    def _measure_total(self, stack: list[PluginInfo]) -> None:
        result, cost = self.result, forecast.cross_process(self.scheduler.discovery)
        if self.scheduler.budget.lacks(cost.least):
            raise OutOfTime
        self.on_seconds_left(cost.expected * (1 + self.scheduler.later_benchmarks))
        self.runner.on_activity("total: measuring")
        try:
            budget = self.scheduler.budget_for(cost, [cost] * self.scheduler.later_benchmarks)
            if self.compare:
                outcome = self.compare(stack, budget)
            else:
                outcome = self.runner.benchmark_cross_process([], stack, budget)
        except WorkerFailed as failure:
            log = self.save_log("total", failure.output)
            result.total, result.total_verdict, result.recommended = None, "failed", []
            result.total_of, result.total_is_measured = [plugin.name for plugin in stack], True
            result.warnings.append(f"The total could not be measured: {failure}. Log: {log}")
            return
        # `compare` does not pin the allocator, so its times cannot be mixed with the rungs'.
        if not self.compare:
            self.runner.fill_in_precisions(outcome, [], stack)
            self.state.drift.apply([], stack, outcome)
        estimate = outcome.estimate
        result.total, result.total_verdict = estimate.interval, estimate.verdict
        result.total_of, result.total_is_measured = [plugin.name for plugin in stack], True
        result.total_rounds = outcome.rounds
        result.total_figures = outcome.reference, outcome.candidate
        if outcome.diverged:
            result.total_verdict, result.total_numerics = "changes_results", "differs"
            result.warnings.append("The whole stack's weights became NaN or infinite.")
        is_unclear = result.total_verdict == "unclear"
        result.total_reason = self.scheduler.why_unclear(outcome) if is_unclear else None
        result.recommended = [plugin.name for plugin in self._confirmed(stack, estimate.interval)]

    def _confirmed(self, stack: list[PluginInfo], total: Interval) -> list[PluginInfo]:
        """Return what to recommend, now that the total of `stack` has been measured."""
        verdict = self.result.total_verdict
        if verdict is None or verdict == "changes_results":
            return []
        winners = self.state.winners(is_promising if verdict == "faster" else is_proven)
        if winners == stack and recommending.refutes(total, verdict):
            return self.state.winners(recommending.wins_by_memory)
        return winners
