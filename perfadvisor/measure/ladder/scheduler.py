"""Which rung comes next, which is not worth its time, and how long each may take."""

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
from perfadvisor.measure.stats import LARGE
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Rung

LONE_BASELINE_SECONDS = 3
#: Few races go on for more than this many times their usual time, whatever the budget.
AMPLE = 3


@dataclass
class Scheduler:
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
        """Notes the whole plan, from which an `unclear` rung's advice is worked out."""
        self.wanted, self.races = self.seconds_wanted(), len(self.costs_ahead())

    def cost(self, plugin: PluginInfo) -> TimeNeeded:
        switches = self.runner.switch_plan([], [plugin]) is not None
        return forecast.rung(self.discovery, plugin, switches)

    def _will_be_timed(self, plugin: PluginInfo) -> bool:
        return not (self.discovery.needs_no_trial(plugin) or self.why_left_out(plugin))

    def costs_ahead(self, after: PluginInfo | None = None) -> list[TimeNeeded]:
        """Of the waiting rungs, the total, and what follows that. `after` is about to race."""
        waiting = list(filter(self._will_be_timed, self.waiting))
        racing = [*waiting, *filter(None, [after])]
        raced = [rung for rung in self.state.result.rungs if rung.speedup]
        is_only_benchmark = (
            len(racing) == 1 and not raced and not self.discovery.switches(racing[0])
        )
        totals = self.later_benchmarks + bool((racing or raced) and not is_only_benchmark)
        return [*map(self.cost, waiting), *[forecast.cross_process(self.discovery)] * totals]

    def seconds_left(self) -> float:
        expected = sum(cost.expected for cost in self.costs_ahead()) or LONE_BASELINE_SECONDS
        if not self.budget.strict:
            return expected
        # Races take what a budget gives them, unless they are precise sooner.
        room = self.runner.timeouts.deadline - self.budget.began - self.budget.spent()
        least = min(room, self.seconds_for_a_verdict())
        return max(least, min(AMPLE * expected, self.budget.left()))

    def seconds_wanted(self) -> float:
        """The budget under which nothing is cut short."""
        return self.budget.spent() + sum(c.fixed + c.allowed for c in self.costs_ahead())

    def seconds_for_a_verdict(self) -> float:
        costs = map(self.cost, filter(self._will_be_timed, self.waiting))
        return min((cost.fixed + cost.least for cost in costs), default=0.0)

    def budget_for(
        self, cost: TimeNeeded, later: Sequence[TimeNeeded], plugin: PluginInfo | None = None
    ) -> Budget:
        if not self.budget.strict:
            own = Budget(cost.allowed, strict=False)
            if plugin:
                own.is_thorough = plugin.name in self.named
                most = prospects.most_saved(plugin, self._phases())
                own.may_gain_much = most > -math.expm1(-LARGE)
            return own
        # What cannot be afforded at all claims no share.
        later = [each for each in later if each.fixed + each.least < self.budget.left()]
        return Budget(share_of(self.budget.left(), cost, later), strict=True)

    def no_time(self, plugin: PluginInfo) -> Rung:
        # The plan may have been too hopeful, and a budget that has just failed is no advice.
        wanted = self.wanted if self.wanted > self.budget.seconds else 2 * self.budget.seconds
        reason = f"not measured: no time was left; {self.suggest(wanted)}"
        return Rung(name=plugin.name, verdict="unclear", choice=plugin.choice, reason=reason)

    def why_unclear(self, outcome: BenchmarkResult) -> str:
        """With the --budget under which every race gets the time that this one needs."""
        more = self.races * outcome.seconds_to_settle
        if not self.budget.strict:
            more += self.wanted - self.budget.spent()
        so_far = max(self.budget.seconds, self.budget.spent())
        advice = self.suggest(so_far + max(more, outcome.seconds_to_settle))
        return f"{outcome.estimate.why_unclear}; {advice}"

    def suggest(self, seconds: float) -> str:
        """The result names one budget, the largest that any rung needs."""
        result = self.state.result
        result.suggested_budget = max(result.suggested_budget or 0, rounded_up(seconds))
        return "it needs a larger --budget"

    def _phases(self) -> dict[str, float]:
        figures = self.state.drift.of(self.state.kept())
        return (figures and figures.phases_ms) or self.discovery.phases

    def why_left_out(self, plugin: PluginInfo) -> str | None:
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
        free = [
            plugin
            for plugin in self.waiting
            if not any(other.is_among([*plugin.after, *plugin.requires]) for other in self.waiting)
        ]
        phases, discovery = self._phases(), self.discovery
        # The first verdict is quickest in one process. What compiles would do so again for each
        # later rung, and a short phase may yet matter once the others have shrunk.
        is_first = not self.state.has_timed_a_rung
        return min(
            free,
            key=lambda plugin: (
                not discovery.needs_no_trial(plugin),
                plugin.slow_start,
                bool(self.why_left_out(plugin)),
                is_first and not discovery.switches(plugin),
                -prospects.likely_gain(plugin, phases),
            ),
        )
