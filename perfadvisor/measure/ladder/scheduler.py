"""Decides which rung comes next, which ones to leave out, and how much time each one gets."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from perfadvisor.measure.benchmark.ab_benchmark import BenchmarkResult
from perfadvisor.measure.budget import Budget, rounded_up
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.ladder import forecast, prospects
from perfadvisor.measure.ladder.forecast import TimeNeeded, share_of
from perfadvisor.measure.ladder.state import LadderState
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.stats import LARGE_GAIN
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Rung

#: How long the baseline is timed for, if no rung has been timed against it.
LONE_BASELINE_SECONDS = 3
#: Few benchmarks run for more than this many times their usual time, whatever the budget.
MAX_TIME_FACTOR = 3


@dataclass
class Scheduler:
    """Orders a ladder's waiting rungs, and shares the budget among their benchmarks."""

    state: LadderState
    runner: Runner
    discovery: Discovery
    budget: Budget
    named: Collection[str]
    may_reorder: bool
    later_benchmarks: int

    def __post_init__(self) -> None:
        self.is_script = self.runner.target.kind == "script"
        done = {rung.name for rung in self.state.result.rungs[1:]}
        self.waiting = [plugin for plugin in self.state.plugins if plugin.name not in done]

    def begin(self) -> None:
        """Record the size of the whole plan, from which a larger --budget is suggested later."""
        self.wanted, self.benchmark_count = self.seconds_wanted(), len(self.costs_ahead())

    def cost(self, plugin: PluginInfo) -> TimeNeeded:
        switches = self.runner.switch_plan([], [plugin]) is not None
        return forecast.rung(self.discovery, plugin, switches)

    def _will_be_timed(self, plugin: PluginInfo) -> bool:
        return not (self.discovery.needs_no_trial(plugin) or self.why_left_out(plugin))

    def costs_ahead(self, after: PluginInfo | None = None) -> list[TimeNeeded]:
        """Return the costs of the waiting rungs, of the total, and of the benchmarks after it.

        `after` is the rung that is about to be timed. Its own cost is not included.
        """
        waiting = list(filter(self._will_be_timed, self.waiting))
        to_time = [*waiting, *filter(None, [after])]
        timed_rungs = [rung for rung in self.state.result.rungs if rung.speedup]
        is_only_benchmark = (
            len(to_time) == 1 and not timed_rungs and not self.discovery.switches(to_time[0])
        )
        totals = self.later_benchmarks + bool((to_time or timed_rungs) and not is_only_benchmark)
        return [*map(self.cost, waiting), *[forecast.cross_process(self.discovery)] * totals]

    def seconds_left(self) -> float:
        """Return about how long the rest of the ladder will take."""
        expected = sum(cost.expected for cost in self.costs_ahead()) or LONE_BASELINE_SECONDS
        if not self.budget.strict:
            return expected
        # Benchmarks use all the time that the budget gives them, unless they are precise sooner.
        until_deadline = self.runner.timeouts.deadline - self.budget.began - self.budget.spent()
        minimum = min(until_deadline, self.seconds_for_a_verdict())
        return max(minimum, min(MAX_TIME_FACTOR * expected, self.budget.left()))

    def seconds_wanted(self) -> float:
        """Return the budget with which no benchmark would be cut short."""
        return self.budget.spent() + sum(cost.fixed + cost.allowed for cost in self.costs_ahead())

    def seconds_for_a_verdict(self) -> float:
        """Return the least time in which any waiting rung could get a verdict."""
        costs = map(self.cost, filter(self._will_be_timed, self.waiting))
        return min((cost.fixed + cost.least for cost in costs), default=0.0)

    def budget_for(
        self, cost: TimeNeeded, later: Sequence[TimeNeeded], plugin: PluginInfo | None = None
    ) -> Budget:
        """Return the budget for one benchmark, leaving time for the `later` ones."""
        if not self.budget.strict:
            budget = Budget(cost.allowed, strict=False)
            if plugin:
                budget.is_thorough = plugin.name in self.named
                max_share = prospects.most_saved(plugin, self._phases())
                budget.may_gain_much = max_share > -math.expm1(-LARGE_GAIN)
            return budget
        # A later benchmark that cannot fit at all gets no share.
        later = [other for other in later if other.fixed + other.least < self.budget.left()]
        return Budget(share_of(self.budget.left(), cost, later), strict=True)

    def no_time(self, plugin: PluginInfo) -> Rung:
        """Return the rung of an optimization for which no time was left."""
        # If the plan fitted the budget, it was too optimistic. Never suggest a budget that has just
        # failed.
        wanted = self.wanted if self.wanted > self.budget.seconds else 2 * self.budget.seconds
        reason = f"not measured: no time was left; {self.suggest(wanted)}"
        return Rung(name=plugin.name, verdict="unclear", choice=plugin.choice, reason=reason)

    def why_unclear(self, outcome: BenchmarkResult) -> str:
        """Explain an `unclear` verdict, and suggest a budget that gives every rung as much time."""
        more = self.benchmark_count * outcome.seconds_to_settle
        if not self.budget.strict:
            more += self.wanted - self.budget.spent()
        so_far = max(self.budget.seconds, self.budget.spent())
        advice = self.suggest(so_far + max(more, outcome.seconds_to_settle))
        return f"{outcome.estimate.why_unclear}; {advice}"

    def suggest(self, seconds: float) -> str:
        """Raise the result's one suggested budget to `seconds`. Return the advice for the rung."""
        result = self.state.result
        result.suggested_budget = max(result.suggested_budget or 0, rounded_up(seconds))
        return "it needs a larger --budget"

    def _phases(self) -> dict[str, float]:
        figures = self.state.drift.of(self.state.kept())
        return (figures and figures.phases_ms) or self.discovery.phases

    def why_left_out(self, plugin: PluginInfo) -> str | None:
        """Return why the plugin is not worth timing, or None if it should be timed."""
        is_required = any(
            plugin in prerequisites(other, self.state.plugins) for other in self.state.plugins
        )
        if plugin.name in self.named or not self.is_script or is_required:
            return None
        discovery, phases = self.discovery, self._phases()
        share, steps = prospects.likely_share(plugin, phases), self.state.result.total_steps
        return (
            prospects.too_slow(plugin, discovery)
            or prospects.too_short(plugin, phases)
            or prospects.cannot_pay_back(plugin, discovery, share, steps)
        )

    def next_plugin(self) -> PluginInfo:
        if not (self.may_reorder and self.is_script):
            return self.waiting[0]
        ready = [
            plugin
            for plugin in self.waiting
            if not any(other.is_among([*plugin.after, *plugin.requires]) for other in self.waiting)
        ]
        phases, discovery = self._phases(), self.discovery
        # An in-process benchmark gives the quickest first verdict. Compilers go last, or they would
        # compile again for each later rung. Rungs that would be left out wait too, since a short
        # phase may matter once the others have shrunk.
        is_first = not self.state.has_timed_a_rung
        return min(
            ready,
            key=lambda plugin: (
                not discovery.needs_no_trial(plugin),
                plugin.slow_start,
                bool(self.why_left_out(plugin)),
                is_first and not discovery.switches(plugin),
                -prospects.likely_gain(plugin, phases),
            ),
        )
